"""Gymnasium's interface for goals: a Dict observation that holds them, and methods that score them."""

import copy
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.envs.persistent_state import layers
from lit_rl.envs.spaces.observations import ObservationLayout
from lit_rl.utils.errors import ConfigError

GOALS = ("achieved_goal", "desired_goal")
REWARD, TERMINATED = "compute_reward", "compute_terminated"


def goal_leaves(layout: ObservationLayout) -> tuple[int, int]:
    """The indices of the achieved and of the desired goal among an observation's leaves."""
    paths = [path for path, _ in layout.parts]
    if not all((name,) in paths for name in GOALS):
        raise ConfigError(f"her needs a Dict observation with the arrays {' and '.join(GOALS)}, not {layout.space}.")
    achieved, desired = (paths.index((name,)) for name in GOALS)
    first, second = layout.leaves[achieved], layout.leaves[desired]
    if (type(first), first.shape) != (type(second), second.shape):
        raise ConfigError(f"her needs {' and '.join(GOALS)} of one kind and shape, but they are {first} and {second}.")
    return achieved, desired


def goal_methods(env: Any) -> set[str]:
    """Those that the environment offers. A `compute_reward` does not count inside a wrapper that would mislead it."""
    found = {TERMINATED} if any(hasattr(layer, TERMINATED) for layer in layers(env)) else set()
    for layer in layers(env):
        if hasattr(layer, REWARD):
            return found | {REWARD}
        if isinstance(layer, gym.RewardWrapper | gym.vector.VectorRewardWrapper) or _changes_goals(layer):
            break
    return found


def _changes_goals(layer: Any) -> bool:
    if not isinstance(layer, gym.ObservationWrapper) or not isinstance(layer.env.observation_space, gym.spaces.Dict):
        return False
    (space := copy.deepcopy(layer.env.observation_space)).seed(0)
    with suppress(Exception):  # The wrapper may need a real observation, or the environment may have no goals.
        inner = space.sample()
        outer = layer.observation(copy.deepcopy(inner))
        return not all(np.allclose(np.ravel(inner[name]), np.ravel(outer[name])) for name in GOALS)
    return False
