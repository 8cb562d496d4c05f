"""Checks of single settings. Each returns the value in its proper type, or raises an error that names the setting."""

import sys
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

from lit_rl.utils.errors import ConfigError

# A larger value is surely a typo, and would fill the memory or never finish.
LIMITS = {
    "frame_stack": 1_000,
    "lstm_size": 8_192,
    "n_epochs": 10_000,
    **dict.fromkeys(["num_envs", "eval_num_envs"], 100_000),
    **dict.fromkeys(["gradient_steps", "episodes_per_update", "eval_episodes", "test_episodes", "episodes"], 1_000_000),
    "n_steps": 10_000_000,
}
LARGEST_COUNT = 10**15
MOST_LAYERS, WIDEST_LAYER, MOST_WEIGHTS = 100, 100_000, 250_000_000


def _require(ok: bool, name: str, value: Any, wanted: str) -> None:
    if not ok:
        raise ConfigError(f"{name} must be {wanted}, but is {value!r:.200}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= sys.float_info.max  # type: ignore[operator]


def count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """A whole number, which may be written as a float such as `1e5`. The default maximum is that of `LIMITS`."""
    ok = _is_number(value) and value == int(value) and value >= minimum
    _require(ok, name, value, f"a whole number of at least {minimum}")
    maximum = maximum or LIMITS.get(name.removeprefix("--"), LARGEST_COUNT)
    _require(value <= maximum, name, value, f"at most {maximum:,}")
    return int(value)


def counts(name: str, values: Any) -> list[int]:
    """The widths of a network's layers."""
    is_list = isinstance(values, Collection) and not isinstance(values, str | Mapping)
    _require(is_list and len(values) <= MOST_LAYERS, name, values, f"a list of up to {MOST_LAYERS} whole numbers")
    widths = [count(f"Each of {name}", value, maximum=WIDEST_LAYER) for value in values]
    weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    _require(weights <= MOST_WEIGHTS, name, values, f"layers of at most {MOST_WEIGHTS:,} weights in all")
    return widths


def switch(name: str, value: Any) -> bool:
    """A bool. Text is refused, because "false" would count as true."""
    _require(value in (True, False), name, value, "true or false")
    return bool(value)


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


def one_of[T](name: str, value: T, options: Collection[Any]) -> T:
    _require(value in list(options), name, value, "one of " + ", ".join(map(str, options)))
    return value


def optional[T](check: Callable[[str, Any], T], name: str, value: Any) -> T | None:
    return None if value is None else check(name, value)
