"""The settings that hold arguments for the user's own code, and so have no types to check.

They go round jsonargparse, which turns an option's value into text and back, and builds any class that it finds.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lit_rl.utils.errors import ConfigError

FREE_FORM = re.compile(r"model\.((?:env_kwargs|wrappers|encoder|optimizer)(?:\+|\..+)?)")

Edit = tuple[str, Any]  # a key such as `env_kwargs.size` or `wrappers+`, and its value


def apply_edits(edits: Sequence[Edit], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each setting that the edits touch."""
    settings: dict[str, Any] = {}
    for key, value in edits:
        name, *keys = key.removesuffix("+").split(".")
        if not all(keys) or (key.endswith("+") and key != "wrappers+"):
            raise ConfigError(f"There is no option model.{key}. Give the whole value, without + or an empty name.")
        old: Any = settings.get(name, defaults.get(name))
        if name == "env_kwargs":
            settings[name] = _arguments(name, _with(old, keys, value))
        elif name != "wrappers":
            value = defaults.get(name) if value is None and name == "optimizer" and not keys else value
            settings[name] = None if value is None and not keys else _spec(name, old, keys, value)
        elif keys:  # An argument is for the last wrapper.
            settings[name] = [*old[:-1], _spec(name, old[-1] if old else None, keys, value)]
        elif isinstance(value, list | tuple | None) or key.endswith("+"):
            new = value if isinstance(value, list | tuple) else [] if value is None else [value]
            settings[name] = [*(old if key.endswith("+") else []), *(_spec(name, None, [], each) for each in new)]
        else:
            raise ConfigError(f"model.wrappers must be a list in brackets, as in [a,b], but is {value}.")
    return settings


def _with(old: Any, keys: list[str], value: Any) -> Any:
    """A copy of nested mappings with one value set. Aliases share their objects, so nothing is changed in place."""
    if not keys:
        return value
    old = old if isinstance(old, dict) else {}
    key = next((key for key in old if str(key) == keys[0]), keys[0])  # It may be a number.
    return old | {key: _with(old.get(key), keys[1:], value)}


def _arguments(name: str, value: Any) -> Any:
    if value is not None and not isinstance(value, dict):
        raise ConfigError(f"model.{name} must be a mapping, as in {{a: 1}}, but is {value}.")
    for key in value or ():
        if not isinstance(key, str) or ":" in key:
            raise ConfigError(
                f"model.{name}: {key} is not a name. Quote on, off, yes or no, and put a space after `:`."
            )
    return value


def _spec(name: str, old: Any, keys: list[str], value: Any) -> Any:
    """A class with its arguments: `value` itself, or `old` with the argument at `keys` set."""
    if keys:
        old = old if isinstance(old, dict) else {"class_path": old}
        beside = {key: item for key, item in old.items() if key not in ("class_path", "init_args")}
        old = {"class_path": old.get("class_path"), "init_args": (old.get("init_args") or {}) | beside}
        value = _with(old, keys if keys[0] in old else ["init_args", *keys], value)
    if isinstance(value, dict) and isinstance(_arguments(name, value).get("class_path"), str):
        _arguments(f"{name}.init_args", value.get("init_args"))
    elif not isinstance(value, str):
        raise ConfigError(f"model.{name} needs a class_path, such as module.Class, before or beside its arguments.")
    return value
