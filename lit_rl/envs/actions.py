"""Actions as networks give them, and their translation into an environment's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from lit_rl.envs.observations import all_finite
from lit_rl.errors import ConfigError


class Actions(ABC):
    """One kind of action space, seen from the network's side."""

    kind: ClassVar[str]
    size: int  # how many outputs a network needs
    shape: tuple[int, ...]  # of one action as a network gives it
    dtype: type
    features: np.ndarray | None = None  # a row for each action, where the environment describes them

    @staticmethod
    @abstractmethod
    def fits(space: spaces.Space) -> bool: ...

    def valid(self, actions: np.ndarray) -> bool:
        """False for what a network gives once its weights are not finite."""
        return all_finite(actions)

    @abstractmethod
    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """A batch of a network's actions as members of the environment's space."""

    @abstractmethod
    def random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Uniformly random actions."""


class DiscreteActions(Actions):
    """Indices from 0, wherever the space starts."""

    kind = "Discrete"

    def __init__(self, space: spaces.Discrete) -> None:
        self.size, self.shape, self.dtype = int(space.n), (), np.int64
        self.members = np.arange(space.start, int(space.start) + self.size, dtype=space.dtype)

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Discrete)

    def valid(self, actions: np.ndarray) -> bool:
        return max(actions.tolist()) < self.size  # Sampling from NaN probabilities runs off the end.

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.members[actions]

    def random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.integers(self.size, size=count)


class BoxActions(Actions):
    """Flat vectors in which -1 and 1 stand for the space's bounds. A dimension that lacks a bound is not scaled."""

    kind = "floating-point Box"

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.size, self.shape, self.dtype = space.low.size, (space.low.size,), np.float32
        self.low, self.high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        bounded = _bounded(space).ravel()
        low, high = np.where(bounded, self.low, -1.0), np.where(bounded, self.high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        clipped = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        return clipped.astype(self.space.dtype).reshape(len(actions), *self.space.shape)

    def random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.uniform(-1.0, 1.0, (count, self.size)).astype(self.dtype)


class BoundedBoxActions(BoxActions):
    """For policies whose outputs lie between -1 and 1."""

    kind = "floating-point Box (with finite bounds)"

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and BoxActions.fits(space) and bool(_bounded(space).all())


def _bounded(space: spaces.Box) -> np.ndarray:
    # Many environments write "no bound" as the largest float.
    return np.maximum(-space.low, space.high) < np.finfo(np.float32).max


_ADVICE: dict[type[Actions], str] = {
    DiscreteActions: "Use DQN, A2C or REINFORCE.",
    BoundedBoxActions: "Use DDPG, A2C or REINFORCE.",
    BoxActions: "Give the space finite bounds, or use A2C or REINFORCE.",
}


def actions_for(space: spaces.Space, algorithm: str, supported: Sequence[type[Actions]]) -> Actions:
    """The first of an algorithm's kinds of action that fits `space`."""
    for kind in supported:
        if kind.fits(space):
            return kind(space)  # type: ignore[call-arg]
    wrap = "Convert them in a wrapper, such as gymnasium.wrappers.TransformAction."
    advice = next((advice for kind, advice in _ADVICE.items() if kind.fits(space)), wrap)
    kinds = " or ".join(kind.kind for kind in supported)
    raise ConfigError(f"{algorithm} needs {kinds} actions, but this environment has {space}. {advice}")
