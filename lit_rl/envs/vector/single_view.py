"""A batched environment that has no single form, for whatever needs one: probing, playing and filming."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from lit_rl.envs.spaces.masks import MASK
from lit_rl.envs.vector.arrays import as_batch, device_of, on_device, rows_of, to_numpy
from lit_rl.envs.vector.batched import with_method_masks
from lit_rl.utils.errors import ConfigError


class SingleView(gym.Env):
    """The first copy of a vector environment, which can be stepped if it is the only one."""

    def __init__(self, envs: VectorEnv) -> None:
        self.envs, self.metadata, self.render_mode = envs, envs.metadata, envs.render_mode
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        for name in ("action_features", "saved_kwargs", "set_evaluation"):
            if hasattr(envs.unwrapped, name):
                setattr(self, name, getattr(envs.unwrapped, name))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.envs.reset(seed=seed, options=options)
        self._device = device_of(obs)
        return self._first(obs), self._mask(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.envs.num_envs > 1:
            raise ConfigError("An environment of several agents can be evaluated, but not yet shown or filmed.")
        batch = as_batch(self.action_space, [action])
        obs, *results, info = self.envs.step(on_device(batch, self._device))
        reward, terminated, truncated = (np.asarray(to_numpy(each)).item() for each in results)
        return self._first(obs), float(reward), bool(terminated), bool(truncated), self._mask(info)

    def render(self) -> Any:
        frames = self.envs.render()
        return None if frames is None else to_numpy(frames[0])

    def close(self) -> None:
        self.envs.close()

    def _mask(self, info: dict[str, Any]) -> dict[str, Any]:
        masks = with_method_masks(self.envs, info).get(MASK)
        return {} if masks is None else {MASK: self._first(masks)}

    @staticmethod
    def _first(batch: Any) -> Any:
        try:
            return rows_of(to_numpy(batch), 0)
        except IndexError, TypeError:
            raise ConfigError(f"A vector environment must give a row for each copy, but gave {batch!r:.200}.") from None
