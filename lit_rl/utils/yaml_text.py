"""Reads and writes YAML as people write configs, with limits on size. PyYAML is configured through subclasses."""

import re
from bisect import bisect
from typing import Any

import yaml

from lit_rl.utils.errors import ConfigError

MAX_VALUES, MAX_DEPTH = 100_000, 32
_CHARACTERS_PER_VALUE = 64  # Long text counts as many values, since aliases can multiply it.
_TAG = "tag:yaml.org,2002:"

# YAML 1.1 takes `1e5`, `-.5` and `None` for text, `0100` for octal, `01:00:00` for base 60 and `2027-01-01` for a date.
EXPONENT = r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+"
_UNQUOTED = {
    f"{_TAG}null": r"~|null|Null|NULL|None|",
    f"{_TAG}bool": r"[Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF",
    f"{_TAG}int": r"[-+]?(0|[1-9][\d_]*|0x[\da-fA-F][\da-fA-F_]*|0b[01][01_]*)",
    f"{_TAG}float": r"[-+]?(\d[\d_]*\.[\d_]*|\.\d[\d_]*|\.inf|\.Inf|\.INF)|\.nan|\.NaN|\.NAN",
    f"{_TAG}merge": "<<",
    "!number": rf"{EXPONENT}|[-+]?0\d+",
}
_PLAIN_TAGS = {*_UNQUOTED, *(_TAG + name for name in ("str", "seq", "map", "python/tuple"))}

# The options that are read as YAML: a list or a mapping, even an unclosed one, quoted text, or a tagged value.
_YAML_OPTION = r"""\[.*\]|\{\s*\}|\{(?=.*(:\s|['"]:)).*\}|[\[{][^\]}]*|'.*'|".*"|!!\w.*"""


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `_Loader` or YAML 1.1 would read as something else."""


def _number(loader: Any, node: Any) -> float:
    value = int(node.value) if node.value.isdigit() else float(node.value.replace("_", ""))
    return int(value) if abs(value) < 2**53 and value == int(value) else value


def _tuple(loader: Any, node: Any) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node))


def _text(dumper: Any, text: str) -> Any:
    """Outside double quotes, PyYAML would turn the character U+0085 into a space."""
    return dumper.represent_scalar(f"{_TAG}str", str(text), '"' if "\x85" in text else None)


for _tag, _pattern in _UNQUOTED.items():
    for _cls in (_Loader, _Dumper):
        _cls.add_implicit_resolver(_tag, re.compile(rf"({_pattern})\Z", re.ASCII), None)
_Loader.add_constructor("!number", _number)
_Loader.add_constructor(f"{_TAG}python/tuple", _tuple)
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence(f"{_TAG}python/tuple", items))
_Dumper.add_representer(str, _text)
_Dumper.add_multi_representer(str, _text)


def dump_yaml(config: Any) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def load_yaml(text: str, source: str = "The text", max_values: int = MAX_VALUES) -> Any:
    try:
        _check(text, max_values)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise ConfigError(f"{source}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:  # such as `!!float fast`
        raise ConfigError(f"{source} holds a value that cannot be read: {str(error).splitlines()[0]}") from None


def load_option(word: str, option: str, max_values: int = MAX_VALUES) -> Any:
    """Read an option's value. Unlike in YAML, `#fff`, `a: b` and `{epoch}-{step}` are text."""
    if re.fullmatch(_YAML_OPTION, word.strip(), re.DOTALL):
        return load_yaml(word, f"{option}, read as YAML", max_values)
    is_text = word in ("", "<<") or not re.fullmatch("|".join(_UNQUOTED.values()), word, re.ASCII)
    return word if is_text else load_yaml(word, option)


def anchor_holders(text: str) -> set[str]:
    """The top-level keys under which anchors are defined, if the document uses any alias."""
    marked: list[Any] = [event for event in yaml.parse(text, _Loader) if getattr(event, "anchor", None)]
    anchors = [event.start_mark.index for event in marked if not isinstance(event, yaml.AliasEvent)]
    root: Any = yaml.compose(text, _Loader)
    keys = [key for key, _ in root.value] if len(anchors) < len(marked) else []
    return {keys[bisect(keys, at, key=lambda key: key.start_mark.index) - 1].value for at in anchors if keys}


def _check(text: str, max_values: int) -> None:
    """Refuse what is too large, too deep, ambiguous or not plain, before any value is built."""

    def require(fine: bool, problem: str, place: Any) -> None:
        if not fine:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)

    def limit(count: int, depth: int, place: Any) -> None:
        require(count <= max_values, f"there are over {max_values:,} values, with aliases written out", place)
        require(depth <= MAX_DEPTH, f"values nest over {MAX_DEPTH} deep, or an alias refers to itself", place)

    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):  # Depth comes first, since `compose` recurses.
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        limit(count // 2, depth, event)
    count, todo = 0, [(root, 0)] if (root := yaml.compose(text, _Loader)) else []
    while todo:
        node, depth = todo.pop()
        tag = node.tag.replace(_TAG, "!!")
        require(node.tag in _PLAIN_TAGS, f"the tag {tag} is not supported. Write the plain value", node)
        parts = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            first: dict[str, yaml.Node] = {}
            for key, value in parts:
                require(isinstance(key, yaml.ScalarNode), "a key must be a single value", key)
                is_first = first.setdefault(key.value, value) is value
                require(is_first or key.value == "<<", f"{key.value} is set twice", key)
            parts = [part for pair in parts for part in pair]
        limit(count := count + (len(parts) or len(node.value) // _CHARACTERS_PER_VALUE), depth, node)
        todo += [(part, depth + 1) for part in parts]
