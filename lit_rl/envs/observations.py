"""Observations as a flat tuple of arrays, however the space nests them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from lit_rl.errors import ConfigError

# One array for each leaf of the observation space, each with the batch first.
Arrays = tuple[np.ndarray, ...]
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class ObservationLayout:
    """Takes the observations of one space apart into its leaves, and puts leaves together again."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        found = list(_walk(space, ()))
        self.paths = [path for path, _ in found]
        self.leaves = [leaf for _, leaf in found]

    def split(self, obs: Any) -> Arrays:
        """The leaves of one observation or of a batch, as new arrays in the space's own dtypes."""
        arrays = []
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            part = obs
            for key in path:
                part = part[key]
            arrays.append(np.array(part, dtype=leaf.dtype, order="C"))
        return tuple(arrays)

    def stack(self, observations: Sequence[Any]) -> Arrays:
        """A batch made of single observations."""
        if isinstance(observations, np.ndarray) and observations.dtype != object:
            return self.split(observations)
        return tuple(np.array(column) for column in zip(*map(self.split, observations), strict=True))

    def nest(self, leaves: Sequence[Any], make_dict: Any = dict, make_tuple: Any = tuple) -> Any:
        """Arrange one value for each leaf as the space arranges its leaves."""
        remaining = iter(leaves)

        def fill(space: spaces.Space) -> Any:
            if isinstance(space, spaces.Dict):
                return make_dict([(key, fill(part)) for key, part in space.items()])
            return make_tuple([fill(part) for part in space]) if isinstance(space, spaces.Tuple) else next(remaining)

        return fill(self.space)


def _walk(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Leaf]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, (*path, key))
    elif isinstance(space, Leaf):
        yield path, space
    else:
        raise ConfigError(
            f"The observation{''.join(f'[{key!r}]' for key in path)} is a {type(space).__name__} space, but must be "
            "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those. Convert or drop it in a wrapper."
        )


class FrameStack:
    """The latest `size` frames of each environment, oldest first. An episode's first frame fills the whole stack.

    Stacks are [N, size, ...], but a size of 1 adds no axis.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def start(self, frames: Arrays) -> Arrays:
        return frames if self.size == 1 else tuple(np.repeat(frame[:, None], self.size, axis=1) for frame in frames)

    def push(self, stacks: Arrays, frames: Arrays) -> Arrays:
        if self.size == 1:
            return frames
        return tuple(np.concatenate([s[:, 1:], f[:, None]], axis=1) for s, f in zip(stacks, frames, strict=True))

    def newest(self, stacks: Arrays) -> Arrays:
        return stacks if self.size == 1 else tuple(stack[:, -1] for stack in stacks)


def select(arrays: Arrays, index: Any) -> Arrays:
    return tuple(array[index] for array in arrays)


def assign(arrays: Arrays, index: Any, values: Arrays) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[index] = value


def all_finite(array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return True
    # On a handful of numbers, Python's sum takes a quarter of the time of a numpy reduction.
    return math.isfinite(sum(array.ravel().tolist())) if array.size <= 32 else bool(np.isfinite(array).all())
