"""Keeps passwords and keys out of everything that is saved.

A withheld value is replaced by the placeholder `${LIT_RL_<NAME>}`, which names the environment variable that can supply
it. Secrets are withheld from every file. Doubtful values are kept only in files that only their owner can read.
"""

import copy
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lit_rl.utils import secrecy
from lit_rl.utils.errors import DOUBTS_SEEN, SECRETS_SEEN, ConfigError
from lit_rl.utils.secrecy import REFERENCE, Secrecy

_UNNAMED = ("model", "init_args", "env_kwargs", "dict_kwargs")  # These are left out of a variable's name.
_CLASS_KEYS = ("class_path", "_class_path", "_instantiator", "unsaved_object")
_ARGUMENT = r"(?=.{1,15}$|.*_)(?:[a-z\d]{0,15}_)*[a-z\d]{0,15}"
_CLASS_SETTINGS = re.compile(r"(eval_)?(env|wrappers\.\d+)|encoder|optimizer|trainer\.strategy")

Path = tuple[str, ...]


def hide(settings: Any) -> Any:
    """The settings without doubtful and secret values, for loggers, checkpoints and artifacts."""
    return withhold(settings, Secrecy.DOUBTFUL, Secrecy.SECRET)[0]


def hide_secrets(settings: Any) -> Any:
    """The settings without secret values, for private files such as `config.yaml`."""
    return withhold(settings, Secrecy.SECRET)[0]


def withhold(settings: Any, *levels: Secrecy) -> tuple[Any, dict[str, Any]]:
    """The settings with placeholders for the values of those levels, and the value of each placeholder's variable."""
    values: dict[str, Any] = {}
    taken: list[tuple[str, str]] = []
    map_text(lambda _, text: taken.extend(REFERENCE.findall(text)), settings)

    def visit(value: Any, path: Path, names: Path, own: bool) -> Any:
        """`names` also has those that list items give each other. `own` is false inside another class's arguments."""

        def visit_part(key: Any, item: Any) -> Any:
            name = _name_in_list(value, key) if type(value) in (list, tuple) else _extend((), key, item)
            foreign = str(key).endswith("env_kwargs") or (key == "init_args" and bool(path))
            return visit(item, _extend(path, key, item), (*names, *name), own and not foreign)

        if (level := _judge(value, path, names, own)) not in levels:
            return _map_parts(visit_part, value)
        if level is Secrecy.SECRET:
            SECRETS_SEEN.add(str(value))
        elif any(map(secrecy.is_suspect, names)) or not (own or secrecy.is_path(str(value))):
            DOUBTS_SEEN.add(str(value))  # Messages still name a file, or a mistyped setting of lit_rl's own.
        variable = re.sub(r"\W", "_", "_".join(["LIT_RL", *path])).upper()
        while variable in dict(taken) or values.setdefault(variable, value) != value:  # as for `a.b` and `a_b`
            variable += "_"
        # A secret number is a password of digits that YAML has read as a number.
        return f"${{{variable}{'' if isinstance(value, str) or level is Secrecy.SECRET else ':json'}}}"

    return visit(settings, (), (), True), values


def reveal(settings: Any) -> Any:
    """The settings with each `${LIT_RL_...}` replaced by the value of that environment variable."""

    def expand(path: Path, text: str) -> Any:
        def look_up(found: re.Match[str]) -> str:
            if found[1] not in os.environ:
                name = ".".join(path) or "A setting"
                raise ConfigError(f"{name} needs a value that is not kept here. Put it in the variable {found[1]}.")
            if not os.path.exists(value := os.environ[found[1]]):  # Messages about a file should name it.
                SECRETS_SEEN.add(value)
            return value

        whole = REFERENCE.fullmatch(text)
        try:
            return json.loads(look_up(whole)) if whole and whole[2] else REFERENCE.sub(look_up, text)
        except json.JSONDecodeError:
            raise ConfigError(f"The variable in {text} must hold a number or other JSON.") from None

    return map_text(expand, settings)


def restore(hidden: Any, private: Any) -> Any:
    """Undo `hide`: replace each placeholder by the value at the same place in `private`, if there is one."""
    if isinstance(hidden, str):
        return private if private is not None and REFERENCE.fullmatch(hidden) else hidden
    if isinstance(hidden, Mapping) and isinstance(private, Mapping):
        return {key: restore(item, private.get(key)) for key, item in hidden.items()}
    if type(hidden) in (list, tuple) and isinstance(private, list | tuple) and len(hidden) == len(private):
        return type(hidden)(map(restore, hidden, private))
    return hidden


def scrub_command(words: Sequence[str]) -> list[str]:
    """A command line with only its options' names and the values that are plainly harmless."""

    def shown(option: str, word: str) -> str:
        named = re.fullmatch(r"([\w.+-]+)=([^=].*)", word, re.DOTALL) if word.startswith("--") or not option else None
        if named and secrecy.is_name(named[1].strip("+")):
            return f"{named[1]}={shown(named[1], named[2])}"
        if secrecy.is_suspect(option) and not word.startswith("--"):
            return "***"
        if re.fullmatch(r"--[\w.-]+\+?", word) and secrecy.is_name(word.strip("+")):
            return word
        path = tuple(part for part in option.lstrip("-").split(".") if part not in _UNNAMED)
        glued = re.match(r"-[a-zA-Z].", word)  # as in -pVALUE
        value = int(word) if re.fullmatch(r"[0-9]{1,20}", word) else word
        level = _judge(value, path, path, own="env_kwargs" not in option)
        return word if not glued and level is Secrecy.HARMLESS else "***"

    options = [word if word.startswith("-") and "=" not in word else "" for word in words]
    return list(map(shown, ["", *options], words))


@contextmanager
def command_scrubbed() -> Iterator[None]:
    """Scrub `sys.argv` while W&B starts and records it. Afterwards ddp needs the real one to launch its ranks."""
    command, sys.argv = sys.argv, [*sys.argv[:1], *scrub_command(sys.argv[1:])]
    try:
        yield
    finally:
        sys.argv = command


def map_text(function: Callable[[Path, str], Any], value: Any, path: Path = ()) -> Any:
    """Apply a function to each string in nested settings. Containers that do not change are not copied."""
    if isinstance(value, str):
        return function(path, value)
    return _map_parts(lambda key, item: map_text(function, item, _extend(path, key, item)), value)


def _judge(value: Any, path: Path, names: Path, own: bool) -> Secrecy:
    if isinstance(value, str):
        names_a_class = "".join(path[-1:]) in _CLASS_KEYS or (own and _CLASS_SETTINGS.fullmatch(".".join(path)))
        return Secrecy.HARMLESS if names_a_class and secrecy.is_import_path(value) else secrecy.judge_text(names, value)
    if type(value) is int:
        return secrecy.judge_number(names, value)
    if isinstance(value, Mapping) and names:  # The secret may be a key, as in a table of accounts by their tokens.
        keys = [key for key in value if isinstance(key, str) and not re.fullmatch(_ARGUMENT, key)]
        if not all(secrecy.is_name(key) or secrecy.is_plain(key) for key in keys):
            return Secrecy.DOUBTFUL
    if type(value) in (list, tuple) and secrecy.may_be_recovery_phrase(value):
        return Secrecy.DOUBTFUL
    return Secrecy.HARMLESS


def _name_in_list(items: Sequence[Any], index: int) -> Path:
    """The previous item, if it may be the name of this one, as an option, a header or the first of a pair is."""
    before = items[index - 1] if index else None
    if not isinstance(before, str) or str(items[index]).startswith("--") or not secrecy.is_name(before):
        return ()
    if len(items) == 2 or not (before.isalpha() and before.islower()) or before.startswith("passw"):
        return (before,)
    # Any other word in a longer list may be just a word, so it can only make the next item doubtful.
    return (f"after_{before}_word",) if secrecy.is_suspect(before) and not secrecy.is_word_list(items) else ()


def _extend(path: Path, key: Any, item: Any) -> Path:
    return path if key in _UNNAMED and isinstance(item, Mapping | Namespace) else (*path, str(key))


def _map_parts(function: Callable[[Any, Any], Any], value: Any) -> Any:
    if isinstance(value, Namespace):
        vars(changed := copy.copy(value)).update(_map_parts(function, vars(value)))
        return changed
    if isinstance(value, Mapping):
        items = {key: function(key, value[key]) for key in sorted(value, key=str)}  # Placeholders ignore the order.
        return value if all(items[key] is item for key, item in value.items()) else {key: items[key] for key in value}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        fields = _map_parts(function, named := value._asdict())
        return value if fields is named else type(value)(**fields)
    if type(value) in (list, tuple):
        parts = [function(index, item) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value
