"""What the `info` of an episode's last step adds to the metrics."""

from numbers import Real
from typing import Any

import numpy as np

from lit_rl.envs.hooks import SUMMARY


def clean_summary(info: dict[str, Any]) -> dict[str, Any]:
    """Only the summary, with one type for all numbers, since a vector environment takes the type of the first."""
    items = info.get(SUMMARY, {}).items()
    summary = {name: float(value) if isinstance(value, Real | np.bool_) else str(value) for name, value in items}
    return {SUMMARY: summary} if summary else {}
