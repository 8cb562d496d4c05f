"""Datasets of rollouts: the latest steps of each environment, learned from once."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Rollout
from lit_rl.data.collector import Step
from lit_rl.data.datasets import Agent, EpisodeDataset, ExperienceDataset, padded
from lit_rl.envs.observations import Arrays, select


class Critic(Agent, Protocol):
    num_envs: int
    memory_size: int

    def value_of(self, obs: Arrays, memory: np.ndarray) -> np.ndarray: ...


class RolloutDataset(ExperienceDataset):
    """`n_steps` steps of every environment, whatever episodes they belong to."""

    agent: Critic

    def __init__(self, agent: Critic, n_steps: int) -> None:
        super().__init__(agent)
        self.n_steps = n_steps
        self._steps: list[Step] = []

    def start(self, obs: Arrays) -> None:
        assert self.collector is not None
        self._steps, self._memory = [], self.collector.memory.copy()
        self._cut_value = np.zeros((self.n_steps, len(obs[0])), np.float32)
        self._continues = np.ones((self.n_steps + 1, len(obs[0])), np.float32)

    def add(self, step: Step) -> None:
        if len(step.ended):
            self._continues[len(self._steps) + 1, step.ended] = 0.0
            for index in step.discount[step.ended].nonzero()[0]:  # episodes that a time limit cut
                row, env = slice(index, index + 1), step.ended[index]
                value = self.agent.value_of(select(step.final_obs, row), step.final_memory[row])
                self._cut_value[len(self._steps), env] = step.discount[env] * value.item()
        self._steps.append(step)

    def ready(self) -> bool:
        return len(self._steps) == self.n_steps

    def workload(self) -> tuple[int, int]:
        size = self.n_steps * self.agent.num_envs
        return self.agent.total_steps // size, size

    def take(self) -> Rollout:
        obs, action, reward, discount, next_obs, *_ = zip(*self._steps, strict=True)
        rollout = Rollout(
            obs=tuple(_stack(leaf) for leaf in zip(*obs, next_obs[-1], strict=True)),
            action=_stack(action),
            reward=self.agent.scale_reward(_stack(reward, np.float32)) + torch.from_numpy(self._cut_value),
            discount=torch.from_numpy(np.array(discount, np.float32) * self._continues[1:]),
            weight=torch.full(self._cut_value.shape, 1 / self._cut_value.size),
            memory=torch.from_numpy(self._memory),
            continues=torch.from_numpy(self._continues),
        )
        self.start(next_obs[-1])
        return rollout


class EpisodeRolloutDataset(EpisodeDataset):
    """Rollouts that are each one whole episode, followed by its final observation and padding."""

    agent: Critic

    def take(self) -> Rollout:
        episodes, steps, mask = self.next_episodes()

        def pad(series: Any, length: int = len(steps)) -> Tensor:
            return padded(series, torch.arange(length)).transpose(0, 1).contiguous()

        with_final = (
            [torch.cat([o, f[None]]) for o, f in zip(e["obs"], e["final_obs"], strict=True)] for e in episodes
        )
        return Rollout(
            obs=tuple(pad(leaf, len(steps) + 1) for leaf in zip(*with_final, strict=True)),
            action=pad(e["action"] for e in episodes),
            reward=pad(self.agent.scale_reward(e["reward"]) for e in episodes),
            discount=pad(e["discount"] for e in episodes),
            weight=mask.T.contiguous() / len(episodes),
            memory=torch.zeros(len(episodes), self.agent.memory_size),
            continues=torch.ones(len(steps) + 1, len(episodes)),
        )


def _stack(arrays: Any, dtype: type | None = None) -> Tensor:
    return torch.from_numpy(np.array(arrays, dtype))
