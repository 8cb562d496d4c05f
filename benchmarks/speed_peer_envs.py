"""The fastest form of each task that Stable-Baselines3 and SBX can take."""

from typing import Any

import gymnasium as gym
import numpy as np
from speed_workloads import Settings
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecMonitor


def make_envs(settings: Settings, seed: int) -> Any:
    task, count, stack = settings["env"], settings.get("num_envs", 1), settings.get("frame_stack")

    def make_env() -> Any:
        env: Any = gym.make(f"lit_rl:{task}" if task.startswith("lit_rl/") else task)
        if task == "Taxi-v4":
            env.action_masks = lambda: env.unwrapped.action_mask(env.unwrapped.s)
        return gym.wrappers.FrameStackObservation(env, stack) if stack else env

    if task == "CartPole-v1" and count >= 8:
        return VecMonitor(CartPoles(count, seed))
    if "ALE/" in task:  # as their Zoo does it
        arguments = {"env_kwargs": {"frameskip": 1}, "wrapper_kwargs": {"terminal_on_life_loss": False}}
        return VecFrameStack(make_atari_env(task, count, seed, **arguments), 4)
    apart = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    return make_vec_env(make_env, count, seed, **apart if settings.get("subprocesses") else {})


class CartPoles(VecEnv):
    """Gymnasium's vector CartPole. The peers need episodes to restart in the step that ends them, so this does that."""

    def __init__(self, count: int, seed: int) -> None:
        self.envs: Any = gym.make_vec("CartPole-v1", count)
        self.first_seed = seed
        super().__init__(count, self.envs.single_observation_space, self.envs.single_action_space)

    def reset(self) -> np.ndarray:
        return self.envs.reset(seed=self.first_seed)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[Any, ...]:
        envs, (obs, reward, terminated, truncated, _) = self.envs, self.envs.step(self.actions)
        over, infos = terminated | truncated, [dict[str, Any]() for _ in range(self.num_envs)]
        if len(rows := over.nonzero()[0]):
            for row in rows:
                infos[row] = {"terminal_observation": obs[row].copy(), "TimeLimit.truncated": not terminated[row]}
            obs[rows] = envs.state.T[rows] = envs.np_random.uniform(-0.05, 0.05, (len(rows), 4))
            envs.steps[rows], envs.prev_done[rows] = 0, False
        return obs, reward, over, infos

    def get_attr(self, name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    close = set_attr = env_method = None  # Training calls none of these.
