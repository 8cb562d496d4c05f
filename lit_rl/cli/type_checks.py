"""Checks settings against their types with jsonargparse, and says in one sentence which one is wrong."""

import inspect
import os
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import jsonargparse
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import Logger

from lit_rl.cli.arguments import MAX_TYPED_VALUES, Text, keep_text
from lit_rl.cli.edits import as_list, as_spec
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.specs import import_class
from lit_rl.utils.yaml_text import dump_yaml, load_option, load_yaml

CLASS_SETTINGS = {"trainer.logger": Logger, "trainer.callbacks": Callback}
PARSER_KWARGS: dict[str, Any] = {"prog": "lit-rl train", "parser_mode": "lit_rl", "exit_on_error": False}
_LIST = "a list in brackets, as in [a,b]"
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_TYPE_NAMES |= {"dict": "a mapping", "timedelta": "a duration", "Callable": "a function"}


def _load(text: str) -> Any:
    load = load_option if text.startswith("{") else load_yaml  # `{epoch}` is a file name template, not a mapping.
    return keep_text(load(text, "A config", 10 * MAX_TYPED_VALUES))


jsonargparse.set_loader("lit_rl", _load, exceptions=(ConfigError,))
jsonargparse.set_dumper("lit_rl", dump_yaml)
jsonargparse.typing.register_type(Text, serializer=Text)
# Another logger inherits the default one's `save_dir`, and jsonargparse would warn that its version 5 ends that.
os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")


class Parser(LightningArgumentParser):
    """A `partial` parser checks types, but lets required settings be missing."""

    partial = False

    def validate(self, *args: Any, **kwargs: Any) -> None:
        if not self.partial:
            super().validate(*args, **kwargs)


def explain(owner: str, cls: type, arguments: dict[str, Any]) -> None:
    """Raise an error that names the argument that a class cannot take, if one can be found.

    jsonargparse's errors have no fields, and list every type that it tried. So it is given one argument at a time.
    """
    parser = Parser(**PARSER_KWARGS)
    parser.partial, known = True, parser.add_class_arguments(cls, fail_untyped=False)
    parameters = {key: each for base in cls.__mro__[-2::-1] for key, each in inspect.signature(base).parameters.items()}
    for key, value in arguments.items():
        name = f"{owner}.{key}"
        if key not in known:
            raise ConfigError(f"There is no option {name}.")
        if name in CLASS_SETTINGS or (isinstance(value, dict) and "class_path" in value):
            for spec in map(as_spec, as_list(value)):
                explain(name, _find_class(parser, name, spec.get("class_path")), spec["init_args"])
        elif key in parameters and not _parsed(parser, key, value):
            wanted = " or ".join(dict.fromkeys(_describe(parameters[key].annotation)))
            if _LIST in wanted and isinstance(value, Text) and value.startswith("["):
                raise ConfigError(f"{name} must be a list, but quotes make {value} text. Drop them.")
            raise ConfigError(f"{name} must be {wanted}, but is {value!s:.200}.")
    for key in known:
        if key in parameters and parameters[key].default is inspect.Parameter.empty and arguments.get(key) is None:
            raise ConfigError(f"{owner}.{key} must be set.")


def _find_class(parser: Parser, name: str, path: Any) -> type:
    """The class that a setting names. jsonargparse also finds subclasses by their bare name."""
    key = name.rpartition(".")[2]
    if path is None:
        raise ConfigError(f"{name} needs a class_path, such as module.Class, before or beside its arguments.")
    if found := _parsed(parser, key, {"class_path": path}):
        path = as_list(found[key])[0]["class_path"]
    if "." not in str(path):
        raise ConfigError(f"{name}: no class is called {path}. Give its full path, such as module.Class.")
    return import_class(name, str(path), CLASS_SETTINGS.get(name, object))


def _parsed(parser: Parser, key: str, value: Any) -> Any:
    try:
        return parser.parse_object({key: value}, defaults=False)
    except jsonargparse.ArgumentError:
        return None


def _describe(hint: Any) -> list[str]:
    """What a type allows, in words."""
    origin = get_origin(hint) or hint
    if origin in (Union, UnionType):
        return [words for each in get_args(hint) if each is not NoneType for words in _describe(each)]
    if origin is Literal:
        return [", ".join(map(str, get_args(hint)))]
    name = getattr(origin, "__name__", str(origin))
    if name in ("list", "Sequence"):
        items = [words for each in get_args(hint) for words in _describe(each)]
        return [_LIST + f", each {' or '.join(items)}" * bool(items)]
    return [_TYPE_NAMES.get(name, name)]
