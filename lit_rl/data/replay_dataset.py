"""The dataset of minibatches from replay."""

from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Transitions, map_tensors, unstack, worth_gathering
from lit_rl.data.collector import Collector, Step
from lit_rl.data.datasets import Agent, ExperienceDataset
from lit_rl.data.replay import PrioritizedBuffer, ReplayBuffer
from lit_rl.errors import ConfigError

TD_ERRORS = "train/td_errors"


class ReplayDataset(ExperienceDataset):
    """After the warm-up, `gradient_steps` minibatches from replay for every `train_freq` steps of the environments."""

    def __init__(
        self,
        agent: Agent,
        buffer: ReplayBuffer,
        *,
        batch_size: int,
        learning_starts: int,
        train_freq: int,
        gradient_steps: int,
    ) -> None:
        super().__init__(agent)
        self.buffer, self.batch_size, self.learning_starts = buffer, batch_size, learning_starts
        self.period, self.gradient_steps = train_freq * buffer.num_envs, gradient_steps
        self.batches_due = 0
        self._gathered: deque[Transitions] = deque()  # the next few of a round
        self._positions = np.zeros((0, batch_size), np.int64)  # whose last rows are theirs
        self.prioritized = buffer if isinstance(buffer, PrioritizedBuffer) else None
        obs_bytes = buffer.stack.size * sum(leaf[0].nbytes for leaf in buffer.frames)
        # Priorities change with each update, so nothing can be drawn by them ahead of time.
        self._at_once = worth_gathering(2 * batch_size * obs_bytes) if self.prioritized is None else 1

    @property
    def large(self) -> bool:  # type: ignore[override]
        return self.buffer.size > self.buffer.copied

    def start(self, collector: Collector) -> None:
        self.buffer.start(collector.obs)

    def add(self, step: Step) -> None:
        self.buffer.add(step)
        round_over = self.own_steps % self.period == 0 or self.env_steps >= self.agent.total_steps
        if round_over and self.env_steps > self.learning_starts:
            self.batches_due = self.gradient_steps

    def ready(self) -> bool:
        return self.batches_due > 0

    def take(self) -> Transitions:
        count, self.batches_due = min(self.batches_due, self._at_once), self.batches_due - 1
        if not self._gathered:
            if self.prioritized is not None:
                self.prioritized.progress = self.agent.progress
            if count == 1:
                return self.buffer.sample(self.batch_size, self.agent.rng)
            self._gather(self.buffer.draw(count * self.batch_size, self.agent.rng))
        return self._gathered.popleft()

    def _gather(self, positions: np.ndarray) -> None:
        self._positions, batches = positions.reshape(-1, self.batch_size), self.buffer.gather(positions)
        self._gathered.extend(unstack(map_tensors(lambda each: each.unflatten(0, (-1, self.batch_size)), batches)))

    def use_device(self, device: torch.device | None) -> None:
        self.buffer.use_device(device)

    def learned(self, results: dict[str, Tensor]) -> None:
        if self.prioritized is not None:
            if TD_ERRORS not in results:
                raise ConfigError("prioritized_replay needs an algorithm whose loss comes from `self.td_loss`.")
            self.prioritized.set_errors(results.pop(TD_ERRORS).numpy(force=True))

    def hold_for(self, reader: Future[None] | None) -> None:
        self.buffer.reader = reader

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "batches_due": self.batches_due,
            "drawn": self._positions[len(self._positions) - len(self._gathered) :].copy(),
            "learning_starts": self.learning_starts,
            "replay": self.buffer.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.batches_due = state["batches_due"]
        self.buffer.set_state(state["replay"])
        self.buffer.discount[self.buffer.discount > 0] = self.agent.gamma  # which a resume may change
        self._gathered.clear()
        drawn = state.get("drawn", self._positions[:0])  # Some checkpoints of format 2 lack it.
        usable = drawn.size and drawn.shape[1] == self.batch_size and drawn.max() < len(self.buffer)
        if usable and self.prioritized is None:
            self._gather(drawn.flatten())
        if self.env_steps > state["learning_starts"]:  # A longer run's longer warm-up must not start it again.
            self.learning_starts = min(self.learning_starts, state["learning_starts"])
