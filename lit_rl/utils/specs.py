"""Settings that name a class, and their plain form in configs and checkpoints."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, reveal

# An import path, `{"class_path": ..., "init_args": {...}}`, or from Python any callable that builds the object.
ClassSpec = str | dict[str, Any] | Callable[..., Any]

UNSAVED = "unsaved_object"


def import_class(name: str, path: str, base: type | tuple[type, ...]) -> type:
    """The class at an import path. It must be a subclass of `base`, because the path may come from any file."""
    if ".__main__" in path:  # Importing such a module runs a program.
        raise ConfigError(f"{name}: {path} is in a program, not in a library.")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{name}: cannot import {path} ({error}). Give a full path such as module.Class.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        usual = base[0] if isinstance(base, tuple) else base
        raise ConfigError(f"{name}: {path} is not a subclass of {usual.__module__}.{usual.__name__}.")
    return found


def resolve(name: str, spec: ClassSpec, base: type | tuple[type, ...]) -> Callable[..., Any]:
    """A callable that takes the first argument of the class that `spec` names, and builds an instance."""
    if isinstance(spec, base):
        raise ConfigError(f"{name} takes a class or a function that builds one, not a finished {type(spec).__name__}.")
    if callable(spec):
        return spec
    require_saved(name, spec)
    if isinstance(spec, str):
        spec = {"class_path": spec}
    if "class_path" not in spec:
        raise ConfigError(f"{name} needs a class_path beside its arguments, but has only {', '.join(spec)}.")
    cls = import_class(name, reveal(spec["class_path"]), base)
    # Arguments may also stand beside `class_path`.
    overrides = {key: value for key, value in spec.items() if key not in ("class_path", "init_args")}
    init_args = reveal((spec.get("init_args") or {}) | overrides)
    signature = inspect.signature(cls)
    for key, parameter in signature.parameters.items():  # YAML has no tuples, and some of Gymnasium's wrappers insist.
        if isinstance(init_args.get(key), list) and "tuple" in str(parameter.annotation).lower():
            init_args[key] = tuple(init_args[key])
    try:
        signature.bind(None, **init_args)
    except TypeError as error:
        raise ConfigError(f"{name}: the init_args do not fit {spec['class_path']}: {error}.") from error
    return partial(cls, **init_args)


def class_path(cls: type) -> str:
    """The path to import a class by. Bundled algorithms use their public name, which stays if the file moves."""
    module = "lit_rl" if cls.__module__.startswith("lit_rl.algorithms.") else cls.__module__
    return f"{module}.{cls.__qualname__}"


def to_plain(value: Any, classes: bool = True) -> Any:
    """A setting as plain values that `weights_only` loading accepts. Other objects become a marker with their name.

    Classes become class paths, but not among a class's arguments, where nothing would turn them back.
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {
            to_plain(key): to_plain(item, classes and not str(key).endswith(("init_args", "env_kwargs")))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [to_plain(item, classes) for item in value]
        # A named tuple is saved without its field names, and only those may show that it holds a secret.
        fields = dict(zip(getattr(value, "_fields", ()), items, strict=False))
        if hide(fields) is fields:
            return items if isinstance(value, list) else tuple(items)
    if classes and isinstance(value, type) and "<locals>" not in value.__qualname__:
        return {"class_path": class_path(value)}
    if classes and isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return to_plain(value.func) | to_plain({"init_args": value.keywords})
    return {UNSAVED: getattr(value, "__qualname__", type(value).__qualname__)}


def require_saved(name: str, value: Any) -> None:
    """Refuse a setting from a checkpoint if `to_plain` replaced any part of it by a marker."""
    if isinstance(value, dict):
        if UNSAVED in value:
            raise ConfigError(
                f"{name} held a Python object ({value[UNSAVED]}), which a checkpoint cannot store. "
                f"Pass {name} again when you load it."
            )
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            require_saved(name, item)
