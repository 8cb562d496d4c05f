"""Environments that step one after another in this process."""

from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate


class InProcessEnvs(SyncVectorEnv):
    """Gymnasium's class with a shorter `step`, for members that reset within the step and give well-formed arrays.

    Its own takes longer than a step of a small environment does.
    """

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if type(self._observations) is not np.ndarray:
            return super().step(actions)
        observations: Any = self._observations
        infos: dict[str, Any] = {}
        count = self.num_envs
        rewards, terminated, truncated = np.empty(count), np.zeros(count, bool), np.zeros(count, bool)
        each = actions if type(actions) is np.ndarray else list(iterate(self.action_space, actions))
        for index, env in enumerate(self.envs):
            obs, rewards[index], terminal, cut, info = env.step(each[index])
            if terminal or cut:
                terminated[index], truncated[index] = terminal, cut
                infos = self._add_info(infos, {"final_obs": obs, "final_info": info}, index)
                obs, info = env.reset()
            if info:
                infos = self._add_info(infos, info, index)
            observations[index] = obs
        return observations, rewards, terminated, truncated, infos
