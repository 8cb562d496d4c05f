"""Keeping passwords and keys out of everything that is saved.

A setting that is withheld leaves `${LIT_RL_<NAME>}` in its place, which is read from that environment variable when it
is needed. Sure secrets are withheld from every file, and doubtful settings from all but a run's private config.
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

_UNNAMED = ("model", "init_args", "env_kwargs", "dict_kwargs")  # so that a variable's name is short
_CLASS_KEYS = ("class_path", "_class_path", "_instantiator", "unsaved_object")
_ARGUMENT = r"(?=.{1,15}$|.*_)(?:[a-z\d]{0,15}_)*[a-z\d]{0,15}"
_CLASS_SETTINGS = re.compile(r"env|encoder|optimizer|wrappers\.\d+|trainer\.strategy")

Path = tuple[str, ...]


def hide(settings: Any) -> Any:
    """Settings as loggers, checkpoints and artifacts may have them: only what is plainly harmless."""
    return _withhold(settings, (Secrecy.DOUBTFUL, Secrecy.SECRET))


def hide_secrets(settings: Any) -> Any:
    """Settings as `config.yaml` may have them: all but the sure secrets."""
    return _withhold(settings, (Secrecy.SECRET,))


def reveal(settings: Any) -> Any:
    """With the value of each `${LIT_RL_...}`, wherever in a text it stands."""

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
    """Settings that `hide` gave, with what it withheld taken from the same place in `private`, if that has it."""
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
    """Around the start of a W&B run, which records the command line. ddp needs the real one to start its ranks."""
    command, sys.argv = sys.argv, [*sys.argv[:1], *scrub_command(sys.argv[1:])]
    try:
        yield
    finally:
        sys.argv = command


def map_text(function: Callable[[Path, str], Any], value: Any, path: Path = ()) -> Any:
    """A copy, but whatever holds no text to change is passed on as the object that it is."""
    if isinstance(value, str):
        return function(path, value)
    return _map_parts(lambda key, item: map_text(function, item, _extend(path, key, item)), value)


def _withhold(value: Any, levels: tuple[Secrecy, ...], path: Path = (), names: Path = (), own: bool = True) -> Any:
    """`names` are those in `path` and any that a list gives. `own` is false among another class's arguments."""
    if (level := _judge(value, path, names, own)) in levels:
        if isinstance(value, str) and level is Secrecy.SECRET:
            SECRETS_SEEN.add(value)
        elif isinstance(value, str) and not own and not secrecy.is_path(value):  # Messages should name a file.
            DOUBTS_SEEN.add(value)
        # A password of digits is text that YAML has read as a number.
        form = "" if isinstance(value, str) or level is Secrecy.SECRET else ":json"
        return "${" + re.sub(r"\W", "_", "_".join(["LIT_RL", *path])).upper() + form + "}"

    def part(key: Any, item: Any) -> Any:
        given = _name_in_list(value, key) if type(value) in (list, tuple) else _extend((), key, item)
        foreign = key == "env_kwargs" or (key == "init_args" and bool(path))
        return _withhold(item, levels, _extend(path, key, item), (*names, *given), own and not foreign)

    return _map_parts(part, value)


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
    return Secrecy.HARMLESS


def _name_in_list(items: Sequence[Any], index: int) -> Path:
    """The item before, if it names this one: an option, the first of a pair, or a header's name."""
    before = items[index - 1] if index else None
    if not isinstance(before, str) or str(items[index]).startswith("--") or not secrecy.is_name(before):
        return ()
    return (before,) if len(items) == 2 or not (before.isalpha() and before.islower()) else ()


def _extend(path: Path, key: Any, item: Any) -> Path:
    return path if key in _UNNAMED and isinstance(item, Mapping | Namespace) else (*path, str(key))


def _map_parts(function: Callable[[Any, Any], Any], value: Any) -> Any:
    if isinstance(value, Namespace):
        vars(changed := copy.copy(value)).update(_map_parts(function, vars(value)))
        return changed
    if isinstance(value, Mapping):
        items = {key: function(key, item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if type(value) in (list, tuple):
        parts = [function(index, item) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value
