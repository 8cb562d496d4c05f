"""Checks of single settings. Each returns the value in its proper type, or raises an error that names the setting."""

import math
from collections.abc import Callable, Collection
from numbers import Real
from typing import Any, TypeVar

from lit_rl.errors import ConfigError

T = TypeVar("T")


def _require(ok: bool, name: str, value: Any, wanted: str) -> None:
    if not ok:
        raise ConfigError(f"{name} must be {wanted}, but is {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number, which may be written as a float such as `1e5`."""
    ok = _is_number(value) and value == int(value) and value >= minimum
    _require(ok, name, value, f"a whole number of at least {minimum}")
    return int(value)


def counts(name: str, values: Any) -> list[int]:
    _require(isinstance(values, Collection), name, values, "a list of whole numbers")
    return [count(f"Each of {name}", value) for value in values]


def finite(name: str, value: Any) -> float:
    _require(_is_number(value), name, value, "a finite number")
    return float(value)


def positive(name: str, value: Any) -> float:
    _require(_is_number(value) and value > 0, name, value, "a number above 0")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    _require(_is_number(value) and value >= 0, name, value, "a number of at least 0")
    return float(value)


def fraction(name: str, value: Any) -> float:
    _require(_is_number(value) and 0 <= value <= 1, name, value, "between 0 and 1")
    return float(value)


def rate(name: str, value: Any) -> float:
    _require(_is_number(value) and 0 < value <= 1, name, value, "above 0 and at most 1")
    return float(value)


def one_of(name: str, value: T, options: Collection[Any]) -> T:
    _require(value in options, name, value, "one of " + ", ".join(map(str, options)))
    return value


def optional(check: Callable[[str, Any], T], name: str, value: Any) -> T | None:
    return None if value is None else check(name, value)
