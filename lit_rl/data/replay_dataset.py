"""The dataset of minibatches from replay."""

from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Transitions, batches_at_once, map_tensors, unstack
from lit_rl.data.collector import Collector, Step
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.data.replay import ReplayBuffer
from lit_rl.data.samplers import Sampler


class ReplayDataset(ExperienceDataset):
    """After the warm-up, `gradient_steps` minibatches from replay for every `train_freq` steps of the environments."""

    sampler: Sampler
    buffer: ReplayBuffer

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm)
        self.sampler, self._capacity = algorithm.make_sampler(), algorithm.replay_capacity
        self.batches_due, self.learning_starts = 0, algorithm.learning_starts
        self._gathered: deque[Transitions] = deque()  # minibatches of this round that were read ahead
        self._positions = np.zeros((0, algorithm.batch_size), np.int64)  # Its last rows are those minibatches'.
        self.apply_settings()

    def apply_settings(self) -> None:
        super().apply_settings()
        algorithm, drawn = self.algorithm, self._drawn()
        if self._capacity != algorithm.replay_capacity:
            state = self.sampler.get_state()
            self.sampler, self._capacity = algorithm.make_sampler(), algorithm.replay_capacity
            self.sampler.set_state(state)
        self.buffer = self.sampler.buffer
        for reader in self.sampler.readers:
            reader.n_steps = algorithm.n_steps
        self.batch_size, self.period = algorithm.batch_size, algorithm.train_freq * algorithm.num_envs
        obs_bytes = self.buffer.stack.size * sum(leaf[0].nbytes for leaf in self.buffer.frames)
        self._at_once = 1 if self.sampler.adaptive else batches_at_once(2 * self.batch_size * obs_bytes)
        self._gather_again(drawn)

    def change_discounts(self, gamma: float) -> None:
        for reader in self.sampler.readers:
            reader.buffer.change_discounts(gamma)

    @property
    def large(self) -> bool:  # type: ignore[override]
        return self.buffer.size > self.buffer.copied_slots

    def start(self, collector: Collector) -> None:
        self.buffer.start(collector.obs)

    def add(self, step: Step) -> None:
        self.buffer.add(step)
        clock = self.clock
        round_over = clock.own_steps % self.period < clock.latest_own_steps or clock.env_steps >= clock.total_steps
        if round_over and clock.env_steps > self.learning_starts:
            self.batches_due = self.algorithm.gradient_steps

    def ready(self) -> bool:
        return self.batches_due > 0

    def take(self) -> Transitions:
        count, self.batches_due = min(self.batches_due, self._at_once), self.batches_due - 1
        if not self._gathered:
            if count == 1:
                return self.sampler.sample(self.batch_size, self.algorithm.rng)
            self._gather(self.sampler.draw(count * self.batch_size, self.algorithm.rng))
        return self._gathered.popleft()

    def _gather(self, positions: np.ndarray) -> None:
        self._positions, batches = positions.reshape(-1, self.batch_size), self.sampler.reader.read(positions)
        self._gathered.extend(unstack(map_tensors(lambda each: each.unflatten(0, (-1, self.batch_size)), batches)))

    def _drawn(self) -> np.ndarray | None:
        """The positions of the minibatches that have been gathered, but not yet taken."""
        return self._positions[-len(self._gathered) :].copy() if self._gathered else None

    def _gather_again(self, drawn: np.ndarray | None) -> None:
        self._gathered.clear()
        if drawn is None or not drawn.size or self.sampler.adaptive:
            return
        if drawn.shape[1] == self.batch_size and drawn.max() < len(self.buffer):
            self._gather(drawn.flatten())

    def on_fit_start(self, device: torch.device | None) -> None:
        self.buffer.use_device(device)

    def on_fit_end(self) -> None:
        self.buffer.use_device(None)

    def learned(self, results: dict[str, Tensor]) -> None:
        if self.sampler.adaptive:
            self.sampler.after_update(results)

    def protect_during_save(self, save: Future[None] | None) -> None:
        self.buffer.saving = save

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "batches_due": self.batches_due,
            "drawn": self._drawn(),
            "learning_starts": self.learning_starts,
            "replay": self.sampler.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.batches_due = state["batches_due"]
        self.sampler.set_state(state["replay"])
        self._gather_again(state["drawn"])
        if self.clock.env_steps > state["learning_starts"]:  # Raising total_steps must not restart the warm-up.
            self.learning_starts = min(self.learning_starts, state["learning_starts"])
