"""Batched environments and games whose right answers are known."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from pettingzoo import ParallelEnv
from probes import UNIT

MODES = list(AutoresetMode)


def batched(env, mode, *args, **kwargs):
    """A function of `num_envs` that steps single environments in one of Gymnasium's modes."""
    return lambda num_envs: SyncVectorEnv([partial(env, *args, **kwargs)] * num_envs, autoreset_mode=mode)


class Walkers(VectorEnv):
    """A simulator in torch that reuses its tensors. Each point steps left or right until it passes 1."""

    single_observation_space, single_action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def __init__(self, num_envs, mode="SameStep", stride=0.3, api_key=""):
        self.num_envs, self.stride, self.api_key = num_envs, stride, api_key
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.state, self.generator = torch.zeros(num_envs, 2), torch.Generator()
        self.position, self.time = self.state[:, 0], self.state[:, 1]

    def _start(self, rows):
        self.position[rows], self.time[rows] = torch.rand(int(rows.sum()), generator=self.generator), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.generator.manual_seed(seed)
        self.over = torch.zeros(self.num_envs, dtype=torch.bool)
        self._start(torch.as_tensor(options["reset_mask"]) if options else ~self.over)
        return self.state, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        mode, waiting = self.metadata["autoreset_mode"], self.over
        self.position += self.stride * (2 * actions - 1)
        self.time += 1
        terminated, truncated = (self.position > 1) & ~waiting, (self.time >= 5) & ~waiting
        over, info = terminated | truncated, {"is_success": terminated}
        if mode is AutoresetMode.NEXT_STEP:
            self._start(waiting)
            self.over = over
        elif mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = self.state.clone()
            self._start(over)
        return self.state, terminated.float()[:, None], terminated, truncated, info


class Relay(ParallelEnv):
    """Agent k plays for k + 1 steps, sees how many are left, and is paid 1 for each. It may only play k % 2."""

    metadata, possible_agents = {}, [0, 1, 2]

    def observation_space(self, agent):
        return spaces.Box(0, 3, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _seen(self):
        infos = {k: {"action_mask": np.eye(2, dtype=np.int8)[k % 2], "lap": k} for k in self.agents}
        return {k: np.float32([k + 1 - self.t]) for k in self.agents}, infos

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self._seen()

    def step(self, actions):
        assert actions == {k: k % 2 for k in self.agents}
        self.t += 1
        (obs, infos), over = self._seen(), {k: self.t > k for k in self.agents}
        self.agents = [k for k in self.agents if not over[k]]
        return obs, dict.fromkeys(over, 1.0), over, dict.fromkeys(over, False), infos


class Chain(gym.Env):
    """Shows 0, then 1, then 0 again, and pays 1 and then 4. Some episodes start at 1, so copies fall out of step."""

    observation_space, steps = UNIT, 0

    def __init__(self, action_space, terminate):
        self.action_space, self.terminate = action_space, terminate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.random() < 0.3)
        return np.float32([self.at]), {}

    def step(self, action):
        Chain.steps += 1
        over, self.at = self.at == 1, 1 - self.at
        return np.float32([self.at]), 4.0 if over else 1.0, over and self.terminate, over and not self.terminate, {}
