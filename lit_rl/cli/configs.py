"""Finding config files, and reading their YAML."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_rl.errors import ConfigError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package. A checkout has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def bundled_names() -> list[str]:
    return sorted(f"{path.parent.name}/{path.stem}" for path in BUNDLED.glob("*/*.yaml"))


def find_config(name: str) -> Path:
    """A file, or else a bundled config such as `dqn/cartpole`."""
    bundled = name.removeprefix("configs/").removesuffix(".yaml")
    for path in (Path(name).expanduser(), BUNDLED / f"{bundled}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    hint = did_you_mean(bundled, bundled_names()) or f" The bundled ones are {', '.join(bundled_names())}."
    raise ConfigError(f"{name} is neither a config file nor a bundled config.{hint}")


EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+")

_NUMBER = re.compile(rf"(?:{EXPONENT.pattern}|0\d+)\Z")  # what YAML 1.1 reads otherwise


class _Loader(yaml.SafeLoader):
    """Reads values as people mean them. YAML 1.1 takes `1e5` for text, `0100` for octal, `01:00:00` for base 60."""

    def construct_exponent(self, node: yaml.ScalarNode) -> float:
        value = float(node.value.replace("_", ""))
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if _NUMBER.match(value):
                return "!exponent"
            if ":" in value or re.fullmatch(r"\d{4}-\d\d-\d\d", value):
                return self.DEFAULT_SCALAR_TAG
        return str(super().resolve(kind, value, implicit))


_Loader.add_constructor("!exponent", _Loader.construct_exponent)


def load_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


class Quoted(str):
    """Text such as '0189', which only its quotes keep from being a number, a switch or a mapping."""


class _QuoteKeeper(_Loader):
    def construct_text(self, node: yaml.ScalarNode) -> str:
        with suppress(yaml.YAMLError):
            if node.style and not isinstance(load_yaml(node.value), str):
                return Quoted(node.value)
        return str(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        items = super().construct_mapping(node, deep).items()
        return {str(key) if isinstance(key, Quoted) else key: value for key, value in items}


_QuoteKeeper.add_constructor(_Loader.DEFAULT_SCALAR_TAG, _QuoteKeeper.construct_text)


def load_with_quotes(text: str) -> Any:
    """For jsonargparse, which reads plain text as YAML once more wherever a setting may be of any type."""
    return yaml.load(text, _QuoteKeeper)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e5`, which `_Loader` would read as a number."""


_Dumper.add_implicit_resolver("!exponent", _NUMBER, list("-+.0123456789"))
_Dumper.add_representer(Quoted, lambda dumper, text: dumper.represent_str(str(text)))


def dump_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = load_yaml(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, OSError) as error:
        raise ConfigError(f"Cannot read {path}: {str(error).splitlines()[0]}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must hold settings such as `model:` and `trainer:`, but does not.")
    model = config.get("model")
    if isinstance(model, dict) and "class_path" in model:
        for key in model.keys() - {"class_path", "init_args", "dict_kwargs"}:
            raise ConfigError(f"{path}: model.{key} belongs under model.init_args.")
    for key in config.keys() & {"run_dir", "resume"}:
        raise ConfigError(f"{path}: {key} cannot be set in a config. Give it on the command line, as --{key}.")
    return config
