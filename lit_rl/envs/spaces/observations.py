"""Observations as a flat tuple of arrays, however the space nests them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from lit_rl.envs.spaces.nesting import Path, nest, part_at, show, walk
from lit_rl.utils.errors import ConfigError

# One array for each leaf of the observation space, each with the batch first. An action mask follows as one more.
Arrays = tuple[np.ndarray, ...]
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
FLOAT32_MAX = float(np.finfo(np.float32).max)


class ObservationLayout:
    """Takes the observations of one space apart into its leaves, and puts leaves together again.

    Attributes:
        seen: The space of the networks' inputs, which may include the last action.
        leaves: The leaves of that space.
        mask_size: The length of the action mask that travels with each observation, or 0 if none does.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.seen, self.mask_size = space, space, 0
        self.parts = list(walk(space))
        self.leaves: list[Leaf] = [leaf for _, leaf in self.parts]
        self.sees_action = False
        self._nested = isinstance(space, spaces.Dict | spaces.Tuple)
        for path, leaf in self.parts:
            if not isinstance(leaf, Leaf):
                raise ConfigError(
                    f"The observation{show(path)} is a {type(leaf).__name__} space, but must be Box, Discrete, "
                    "MultiDiscrete, MultiBinary, or a Dict or Tuple of those. Convert or drop it in a wrapper, such as "
                    "gymnasium.wrappers.FilterObservation."
                )

    def add_last_action(self, choices: Sequence[int], continuous: int) -> None:
        """Add the last action to the inputs. Each choice has one more category, for the start of an episode."""
        added: list[Leaf] = [spaces.MultiDiscrete(np.add(choices, 1))] if choices else []
        added += [spaces.Box(-1.0, 1.0, (continuous,))] if continuous else []
        self.seen, self.leaves = spaces.Tuple([self.space, *added]), self.leaves + added
        self.sees_action = True

    def no_action(self, count: int) -> Arrays:
        """The last action at the start of an episode, as zeros. Empty if the networks do not see the last action."""
        return tuple(np.zeros((count, *(leaf.shape or ())), leaf.dtype) for leaf in self.leaves[len(self.parts) :])

    def allocate(self, count: int) -> Arrays:
        """Zeroed arrays for `count` observations."""
        arrays = [np.zeros((count, *(leaf.shape or ())), leaf.dtype) for leaf in self.leaves]
        return (*arrays, np.zeros((count, self.mask_size), bool)) if self.mask_size else tuple(arrays)

    def split(self, obs: Any) -> Arrays:
        """The leaves of one observation or of a batch, as new arrays in the space's own dtypes."""
        return tuple([np.array(part_at(obs, path), dtype=leaf.dtype, order="C") for path, leaf in self.parts])

    def stack(self, observations: Sequence[Any]) -> Arrays:
        """A batch made of single observations."""
        if isinstance(observations, np.ndarray) and observations.dtype != object:
            return self.split(observations)
        return tuple(np.array(column) for column in zip(*map(self.split, observations), strict=True))

    def conform(self, obs: Any, check_categories: bool = True) -> Any:
        """A copy of one observation in exactly the space's dtypes and shapes, or an error if it does not fit."""
        if not self._nested:
            return _conform(obs, (), self.leaves[0], check_categories)
        return nest(self.space, [_conform(obs, path, leaf, check_categories) for path, leaf in self.parts])


def _conform(obs: Any, path: Path, leaf: Any, check_categories: bool) -> np.ndarray:
    try:
        given = np.asarray(part_at(obs, path))
        array = given.astype(leaf.dtype)
        # A cast to integers must lose nothing: an image of fractions would turn black.
        fits = given.dtype != object and (given.dtype == leaf.dtype or leaf.dtype.kind == "f" or (array == given).all())
        if array.shape != leaf.shape:
            fits = fits and array.squeeze().shape == tuple(size for size in leaf.shape if size != 1)
            array = array.reshape(leaf.shape)
        if fits and check_categories and type(leaf) is spaces.Discrete:
            fits = 0 <= int(array) - int(leaf.start) < leaf.n
        elif fits and check_categories and type(leaf) is spaces.MultiDiscrete:
            fits = ((array >= leaf.start) & (array - leaf.start < leaf.nvec)).all()
        if fits:
            return array
    except LookupError, TypeError, ValueError:
        pass
    raise ConfigError(f"The observation{show(path)} must fit {leaf}, but is {_describe(obs, path)}.")


def _describe(obs: Any, path: Path) -> str:
    try:
        part = part_at(obs, path)
    except LookupError, TypeError:
        return f"missing from this {type(obs).__name__}"
    if isinstance(part, np.ndarray):
        return f"{np.array2string(part.ravel(), threshold=8)}, of shape {part.shape} and dtype {part.dtype}"
    return f"{part!r:.200}"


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
    """Whether all values are finite, also once they are cast to float32 for networks and replay."""
    if array.dtype.kind != "f":
        return True
    # On a handful of numbers, Python's sum takes a quarter of the time of a numpy reduction.
    return (abs(sum(array.ravel().tolist())) if array.size <= 32 else float(np.abs(array).max())) < FLOAT32_MAX
