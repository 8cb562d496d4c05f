"""Merges options and configs into one value for each setting."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lit_rl.utils.errors import ConfigError
from lit_rl.utils.yaml_text import MAX_DEPTH

# These hold arguments for the user's own code, so they have no types to check. They bypass jsonargparse, which would
# reinterpret their text and build any class that it finds in them.
FREE_FORM = re.compile(r"model\.((eval_|test_)?env_kwargs|(eval_)?wrappers|encoder|optimizer)\b")
_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")

Edit = tuple[str, Any]  # A key such as `model.env_kwargs.size` or `trainer.callbacks+`, and its value.


def as_list(value: Any) -> list[Any]:
    """A setting that may be one item, a list of items, or a switch, as a list."""
    return [] if isinstance(value, bool | None) else list(value) if isinstance(value, list | tuple) else [value]


def setting_name(key: str) -> str:
    """The setting that a key changes: `model.env_kwargs` for `model.env_kwargs.size`."""
    return ".".join(key.removesuffix("+").split(".")[:2])


def apply_edits(edits: Sequence[Edit], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each setting that the edits touch, after applying them in order."""
    settings: dict[str, Any] = {}
    for key, value in edits:
        name, keys, current = setting_name(key), key.removesuffix("+").split(".")[2:], {**defaults, **settings}
        old = current.get(name)
        if name == "model.eval_wrappers" and old is None:
            old = current.get("model.wrappers")
        if len(keys) > MAX_DEPTH:
            raise ConfigError(f"{key[:60]}... nests over {MAX_DEPTH} deep.")
        if not all(keys) or (key.endswith("+") and FREE_FORM.match(name) and not key.endswith("wrappers+")):
            raise ConfigError(f"There is no option {key}. Give the whole value, without + or an empty name.")
        if keys:
            value = _with(old, keys, value) if name.endswith("env_kwargs") else _with_argument(old, keys, value)
        elif key.endswith("+"):
            value = as_list(old) + as_list(value)
        elif value is None and name in ("model.wrappers", "model.optimizer"):
            value = defaults.get(name)
        elif not FREE_FORM.match(name):
            value = _overlaid(old, value)
        settings[name] = _checked(name, value) if FREE_FORM.match(name) and value is not None else value
    return settings


def as_spec(value: Any) -> dict[str, Any]:
    """A class name, or a mapping that may have arguments beside `class_path`, with all arguments in `init_args`."""
    spec = value if isinstance(value, dict) else {"class_path": value}
    beside = {key: item for key, item in spec.items() if key not in _SPEC_KEYS}
    parts = {key: spec[key] for key in _SPEC_KEYS if spec.get(key) is not None}
    return parts | {"init_args": _mapping("init_args", parts.get("init_args", {})) | beside}


def _with(old: Any, keys: list[str], value: Any) -> Any:
    """A copy of nested mappings with one value set. YAML aliases share objects, so nothing is changed in place."""
    if not keys:
        return value
    old = old if isinstance(old, dict) else {}
    key = next((key for key in old if str(key) == keys[0]), keys[0])  # The existing key may be a number.
    return old | {key: _with(old.get(key), keys[1:], value)}


def _with_argument(old: Any, keys: list[str], value: Any) -> Any:
    """Set an argument of a class, or of the last class in a list, or else a key of a plain mapping."""
    if isinstance(old, list | tuple):
        return [*old[:-1], _with_argument(old[-1] if old else None, keys, value)]
    if not _names_a_class(old):
        return _with(old, keys, value)
    return _with(as_spec(old), keys if keys[0] in _SPEC_KEYS else ["init_args", *keys], value)


def _overlaid(old: Any, new: Any) -> Any:
    """As in LightningCLI, a class such as the logger keeps its earlier arguments unless another class replaces it."""
    has_arguments = isinstance(old, dict) or (isinstance(new, dict) and "init_args" in new)
    if not (has_arguments and _names_a_class(old) and isinstance(new, dict | str)):
        return new
    old, spec = as_spec(old), as_spec(new)
    if not f".{old['class_path']}".endswith("." + str(spec.get("class_path", old["class_path"])).rpartition(".")[2]):
        return new
    return old | spec | {"init_args": old["init_args"] | spec["init_args"]}


def _names_a_class(value: Any) -> bool:
    return isinstance(value.get("class_path") if isinstance(value, dict) else value, str)


def _checked(name: str, value: Any) -> Any:
    """A free-form setting, if it has the right shape."""
    if name.endswith("env_kwargs"):
        return _mapping(name, value)
    if name.endswith("wrappers") and not isinstance(value, list | tuple):
        raise ConfigError(f"{name} must be a list in brackets, as in [a,b], but is {value}.")
    for spec in value if name.endswith("wrappers") else [value]:
        if isinstance(spec, dict):
            _mapping(f"{name}.init_args", _mapping(name, spec).get("init_args") or {})
        if not _names_a_class(spec):
            raise ConfigError(f"{name} needs a class_path, such as module.Class, before or beside its arguments.")
    return list(value) if name.endswith("wrappers") else value


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a mapping, as in {{a: 1}}, but is {value}.")
    for key in value:
        if not isinstance(key, str) or ":" in key:
            raise ConfigError(f"{name}: {key} is not a name. Quote on, off, yes or no, and put a space after `:`.")
    return value
