"""Refusing spaces that have more categories than memory can hold."""

import math

import numpy as np
from gymnasium import spaces

from lit_rl.envs.spaces.nesting import show, walk
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.memory import memory_limit

BYTES_PER_WEIGHT = 16  # in float32, with its gradient and Adam's two averages
LEAST_WIDTH = 16  # A batch of one-hot vectors takes as much room as a layer of this width.


def require_room(name: str, space: spaces.Space, width: int) -> None:
    """Refuse the observation or action space if a layer of `width` weights for each of its categories cannot fit."""
    counts = {path: _categories(leaf, name == "action") for path, leaf in walk(space)}
    each, limit = BYTES_PER_WEIGHT * max(width, LEAST_WIDTH), memory_limit()
    if (total := sum(counts.values())) * each > limit:
        largest = max(counts, key=counts.__getitem__)
        raise ConfigError(
            f"The {name}{show(largest)} has {counts[largest]:,} categories. A layer with weights for each needs "
            f"{total * each / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f} GB, which is room for {limit // each:,}. "
            "Use a Box for a quantity, or split it into the small parts of a MultiDiscrete."
        )


def _categories(leaf: spaces.Space, bits_too: bool) -> int:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return sum(np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist())
    return 2 * math.prod(leaf.shape) if bits_too and isinstance(leaf, spaces.MultiBinary) else 0
