"""Actions as networks give them, and their translation into an environment's own."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from lit_rl.envs.spaces.observations import Arrays, all_finite


class Actions(ABC):
    """One kind of action space, seen from the network's side."""

    kind: ClassVar[str]
    space: Any
    shape: tuple[int, ...]  # of one action as a network gives it
    dtype: type
    choices: tuple[int, ...] = ()  # how many options each discrete part has
    continuous = 0  # how many real numbers there are
    features: np.ndarray | None = None  # a row for each action, where the environment describes them

    @property
    def size(self) -> int:
        """How many outputs a network needs."""
        return sum(self.choices) + self.continuous

    @staticmethod
    @abstractmethod
    def fits(space: spaces.Space) -> bool: ...

    def valid(self, actions: np.ndarray) -> bool:
        """False for the output of a network whose weights are not finite."""
        return all_finite(actions)

    @abstractmethod
    def to_env(self, actions: np.ndarray) -> Any:
        """A batch of a network's actions as a vector environment takes them."""

    @abstractmethod
    def from_env(self, actions: Any) -> np.ndarray:
        """The inverse of `to_env`."""

    def to_single(self, actions: np.ndarray) -> Any:
        """A batch of one action as a single environment takes it."""
        return first_of_batch(self.to_env(actions))

    def played(self, actions: Any, xp: Any = np) -> Any:
        """A batch as rows that hold the index of each discrete choice, and then the real numbers."""
        return actions.reshape(actions.shape[0], -1)

    def as_input(self, actions: Any, xp: Any = np) -> Arrays:
        """A batch as inputs for `observe_action`: the choices counted from 1, and the real numbers."""
        flat, parts = self.played(actions, xp), len(self.choices)
        leaves = xp.asarray(flat[:, :parts], np.int64) + 1, xp.asarray(flat[:, parts:], np.float32).clip(-1.0, 1.0)
        return tuple(leaf for leaf in leaves if leaf.shape[1])

    @abstractmethod
    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> np.ndarray:
        """Uniformly random actions, among those that `legal` allows."""


def first_of_batch(batch: np.ndarray) -> Any:
    return batch.item() if batch.ndim == 1 and batch.dtype.kind != "f" else batch[0, ...]


class DiscreteActions(Actions):
    """Networks give indices from 0, whatever the space's `start` is."""

    kind = "Discrete"

    def __init__(self, space: spaces.Discrete) -> None:
        self.space, self.choices, self.shape, self.dtype = space, (int(space.n),), (), np.int64
        self._values = np.arange(space.start, int(space.start) + self.size, dtype=space.dtype)

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Discrete)

    def valid(self, actions: np.ndarray) -> bool:
        return max(actions.tolist()) < len(self._values)  # Sampling from NaN probabilities runs off the end.

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self._values[actions]

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.int64) - int(self.space.start)

    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> np.ndarray:
        if legal is None:
            return rng.integers(self.size, size=count)
        return (rng.random(legal.shape) + legal).argmax(1)


class BoxActions(Actions):
    """Flat vectors in which -1 and 1 stand for the space's bounds. A dimension that lacks a bound is not scaled."""

    kind = "floating-point Box"

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.continuous, self.shape, self.dtype = space, space.low.size, (space.low.size,), np.float32
        self.low, self.high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        bounded = _bounded(space).ravel()
        low, high = np.where(bounded, self.low, -1.0), np.where(bounded, self.high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)

    def to_env(self, actions: Any, xp: Any = np) -> Any:
        """`xp` is the array library. Export passes one for tensors."""
        centre, radius, low, high = map(xp.asarray, (self.centre, self.radius, self.low, self.high))
        clipped = xp.minimum(xp.maximum(centre + radius * actions, low), high)
        return xp.asarray(clipped, self.space.dtype).reshape(actions.shape[0], *self.space.shape)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        flat = actions.reshape(len(actions), -1).clip(self.low, self.high)
        return ((flat - self.centre) / np.where(self.radius > 0, self.radius, 1.0)).astype(np.float32)

    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> np.ndarray:
        return rng.uniform(-1.0, 1.0, (count, self.continuous)).astype(self.dtype)


class BoundedBoxActions(BoxActions):
    """For policies whose outputs lie between -1 and 1."""

    kind = "floating-point Box (with finite bounds)"

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and BoxActions.fits(space) and bool(_bounded(space).all())


def _bounded(space: spaces.Box) -> np.ndarray:
    # Many environments write "no bound" as the largest float.
    return np.maximum(-space.low, space.high) < np.finfo(np.float32).max
