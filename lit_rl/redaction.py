"""Keeping passwords and keys out of everything that is saved or shown.

A secret is text under a name such as `api_key`, `token` or `password`, or a URL with a password in it. What is saved
holds `${LIT_RL_<NAME>}` in its place, which is read from that environment variable when it is needed.
"""

import copy
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lit_rl.errors import SECRET_NAME, ConfigError, scrub

_IS_SECRET = re.compile(rf"{SECRET_NAME}$", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{(LIT_RL_\w+)\}")


def hide(settings: Any) -> Any:
    def reference(name: str, text: str) -> str:
        secret = text and not _REFERENCE.fullmatch(text) and (_IS_SECRET.search(name) or scrub(text) != text)
        return "${LIT_RL_" + re.sub(r"\W", "_", name).upper() + "}" if secret else text

    return _map_text(reference, settings, "secret")


def reveal(settings: Any) -> Any:
    def look_up(name: str, text: str) -> str:
        if not (found := _REFERENCE.fullmatch(text)):
            return text
        if found[1] not in os.environ:
            raise ConfigError(f"{name} is a secret, which runs do not keep. Put it in the variable {found[1]}.")
        return os.environ[found[1]]

    return _map_text(look_up, settings, "secret")


def scrub_command(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return ["***" if option.startswith("-") and _IS_SECRET.search(option) else scrub(word) for option, word in pairs]


def _map_text(function: Callable[[str, str], str], value: Any, name: str) -> Any:
    """A copy, but whatever holds no text to change is passed on as the object that it is."""
    if isinstance(value, str):
        return function(name, value)
    if type(value) is int and "passw" in name.lower() and (text := function(name, str(value))) != str(value):
        return text
    if isinstance(value, Namespace):
        vars(changed := copy.copy(value)).update(_map_text(function, vars(value), name))
        return changed
    if isinstance(value, Mapping):
        items = {key: _map_text(function, item, str(key)) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if type(value) in (list, tuple):
        parts = [_map_text(function, item, name) for item in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value
