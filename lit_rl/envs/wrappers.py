"""Wrappers that the bundled configs use."""

from collections.abc import Sequence

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation


class KeepElements(TransformObservation):
    """Shows only some elements of a Box observation, by their indices on its first axis."""

    def __init__(self, env: gym.Env, indices: Sequence[int]) -> None:
        space, kept = env.observation_space, list(indices)
        assert isinstance(space, spaces.Box)
        shown = spaces.Box(space.low[kept], space.high[kept], dtype=space.dtype.type)
        super().__init__(env, lambda obs: obs[kept], shown)


class CropRows(KeepElements):
    """Shows only the rows of an image from `start` up to `stop`."""

    def __init__(self, env: gym.Env, start: int, stop: int) -> None:
        super().__init__(env, range(start, stop))
