"""Environments that step one after another in this process."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate


class InProcessEnvs(SyncVectorEnv):
    """SyncVectorEnv with a faster `step`, since Gymnasium's takes longer than a small environment's step does.

    Args:
        builders: Each makes one `SubEnv`.
        in_use: The environments are entered here while they are open, by the id of the unwrapped environment.
    """

    def __init__(self, builders: Sequence[Callable[[], gym.Env]], in_use: MutableMapping[int, gym.Env]) -> None:
        def open_env(build: Callable[[], gym.Env]) -> gym.Env:
            env = build()
            in_use[id(env.unwrapped)] = env
            opened.callback(in_use.pop, id(env.unwrapped), None)
            opened.callback(env.close)
            return env

        with ExitStack() as opened:  # If one fails to open or to close, the others are still closed.
            openers = [partial(open_env, build) for build in builders]
            super().__init__(openers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
            self._opened = opened.pop_all()

    def close_extras(self, **kwargs: Any) -> None:
        self._opened.close()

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
