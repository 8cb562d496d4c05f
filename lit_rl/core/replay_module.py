"""The base of algorithms that learn from a replay buffer."""

from abc import abstractmethod
from typing import Any

import numpy as np

from lit_rl import checks
from lit_rl.core.module import RLModule
from lit_rl.data.datasets import ReplayDataset
from lit_rl.data.replay import ReplayBuffer
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.observations import Arrays
from lit_rl.errors import ConfigError


class ReplayModule(RLModule):
    """An off-policy algorithm. It acts at random in the warm-up, and then as `behave` says.

    Args:
        batch_size: Transitions in each minibatch.
        buffer_size: Transitions that replay holds. By default the whole run, up to a million.
        learning_starts: Environment steps of warm-up. A tenth of `total_steps` by default, up to 1,000.
        train_freq: Steps of each environment between rounds of updates.
        gradient_steps: Updates in each round. `num_envs` by default, and -1 means one for each new transition.
    """

    dataset: ReplayDataset

    def __init__(
        self,
        env: EnvSpec,
        *,
        batch_size: int = 64,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        train_freq: int = 1,
        gradient_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, **kwargs)
        self.batch_size = checks.count("batch_size", batch_size)
        self.buffer_size = checks.optional(checks.count, "buffer_size", buffer_size) or 1_000_000
        warm_up = min(self.total_steps // 10, 1_000) if learning_starts is None else learning_starts
        self.learning_starts = checks.count("learning_starts", warm_up, minimum=0)
        self.train_freq = checks.count("train_freq", train_freq)
        gradient_steps = self.train_freq * self.num_envs if gradient_steps == -1 else gradient_steps
        self.gradient_steps = checks.optional(checks.count, "gradient_steps", gradient_steps) or self.num_envs

        if self.batch_size > self.buffer_size:
            raise ConfigError(f"batch_size ({self.batch_size:,}) must not exceed buffer_size ({self.buffer_size:,}).")
        if self.learning_starts >= self.total_steps:
            raise ConfigError(
                f"Nothing would be learned: learning_starts ({self.learning_starts:,}) must be below total_steps "
                f"({self.total_steps:,})."
            )

    @abstractmethod
    def behave(self, obs: Arrays) -> np.ndarray:
        """The exploring action for each training environment, after the warm-up."""

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        dataset = self.dataset
        if dataset.env_steps < dataset.learning_starts:
            return self.actions.random(self.rng, self.num_envs)
        return self.behave(obs)

    def make_dataset(self) -> ReplayDataset:
        capacity = min(self.buffer_size, self.total_steps)
        try:
            buffer = ReplayBuffer(capacity, self.num_envs, self.layout, self.actions, self.frames)
        except MemoryError as error:
            raise ConfigError(
                f"A replay of {capacity:,} does not fit in memory: {error}. Lower buffer_size."
            ) from error
        return ReplayDataset(
            self,
            buffer,
            batch_size=self.batch_size,
            learning_starts=self.learning_starts,
            train_freq=self.train_freq,
            gradient_steps=self.gradient_steps,
        )
