"""Metrics that show how an actor-critic is learning.

Computing them in each update would slow a small network's by a tenth. So a loss only returns their inputs, with
`deferred`, and those of the latest update are reduced to a number when a row of metrics is written. All real steps of
a batch have the same weight.
"""

from typing import Any

import torch
from torch import Tensor


def explained_variance(advantage: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """1 - Var(return - value) / Var(return), or 0 if the returns do not vary. `value` may have further rows."""
    returns = advantage + value[: len(advantage)]
    error_variance, variance = torch.stack([advantage, returns])[:, weight == weight.max()].var(1, correction=0)
    return (1 - error_variance / variance).nan_to_num(0.0, 0.0, 0.0)


def clip_fraction(ratio: Tensor, clipped_ratio: Tensor, weight: Tensor) -> Tensor:
    return (ratio != clipped_ratio)[weight == weight.max()].float().mean()


# The keys of each function's three inputs among an update's metrics.
INPUTS = {each: [f"train/{each.__name__}:{at}" for at in range(3)] for each in (explained_variance, clip_fraction)}
INPUT_KEYS = {key for keys in INPUTS.values() for key in keys}


def deferred(function: Any, *inputs: Tensor) -> dict[str, Tensor]:
    """What a loss returns to have `function(*inputs)` logged under the function's name."""
    return {key.removeprefix("train/"): tensor for key, tensor in zip(INPUTS[function], inputs, strict=True)}
