"""Schedules over a run's progress, which goes from 0 to 1."""

import math
from collections.abc import Callable


def linear(start: float, end: float, progress: float, duration: float = 1.0) -> float:
    """Go from `start` to `end` in the first `duration` of the run, and stay there."""
    return end if progress >= duration else start + (end - start) * progress / duration


# Factors on the learning rate.
LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: linear(1.0, 0.0, progress),
    "cosine": lambda progress: (1 + math.cos(linear(0.0, math.pi, progress))) / 2,
}
