"""Keeping passwords and keys out of everything that is saved.

A secret is text under a name such as `api_key`, `token` or `password`, or a URL with a password in it. What is saved
holds `${LIT_RL_<NAME>}` in its place, which is read from that environment variable when it is needed.
"""

import copy
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lit_rl.errors import SECRET_NAME, SECRETS_SEEN, ConfigError, scrub

_IS_SECRET = re.compile(rf"{SECRET_NAME}$", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{(LIT_RL_\w+)\}")
_UNNAMED = ("model", "init_args", "env_kwargs", "dict_kwargs")  # so that a variable's name is short

Path = tuple[str, ...]


def hide(settings: Any) -> Any:
    """Settings as loggers, checkpoints and artifacts may have them."""
    return hide_secrets(settings)


def hide_secrets(settings: Any) -> Any:
    """Settings as `config.yaml` may have them."""

    def reference(path: Path, text: str) -> str:
        named = any(map(_IS_SECRET.search, path))
        if not text or _REFERENCE.fullmatch(text) or not (named or scrub(text) != text):
            return text
        SECRETS_SEEN.add(text)
        return "${" + re.sub(r"\W", "_", "_".join(["LIT_RL", *path])).upper() + "}"

    return map_text(reference, settings)


def reveal(settings: Any) -> Any:
    def look_up(path: Path, text: str) -> str:
        if not (found := _REFERENCE.fullmatch(text)):
            return text
        if found[1] not in os.environ:
            raise ConfigError(
                f"{'.'.join(path)} is a secret, which runs do not keep. Put it in the variable {found[1]}."
            )
        SECRETS_SEEN.add(secret := os.environ[found[1]])
        return secret

    return map_text(look_up, settings)


def scrub_command(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return ["***" if option.startswith("-") and _IS_SECRET.search(option) else scrub(word) for option, word in pairs]


def map_text(function: Callable[[Path, str], str], value: Any, path: Path = ()) -> Any:
    """A copy, but whatever holds no text to change is passed on as the object that it is."""

    def part(key: Any, item: Any) -> Any:
        return map_text(function, item, path if key in _UNNAMED else (*path, str(key)))

    if isinstance(value, str):
        return function(path, value)
    if type(value) is int and "passw" in "".join(path[-1:]).lower() and (text := function(path, str(value)))[0] == "$":
        return text  # a password of digits, which YAML reads as a number
    if isinstance(value, Namespace):
        vars(changed := copy.copy(value)).update(map_text(function, vars(value), path))
        return changed
    if isinstance(value, Mapping):
        items = {key: part(key, item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if type(value) in (list, tuple):
        parts = [part(index, item) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value
