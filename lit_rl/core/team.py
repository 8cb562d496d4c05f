"""A run's counters and episodes, joined up across the workers of a strategy that shares one model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from lit_rl.core.trainer.reporting import Reporter
from lit_rl.data.collector import Episode
from lit_rl.data.datasets import ExperienceDataset

M = TypeVar("M", bound=nn.Module)


def keep_local(network: M) -> M:
    """Mark a network that no optimizer steps as each worker's own, so that it holds still while it is evaluated."""
    vars(network)["worker_local"] = True
    return network


class SharedModel(ABC):
    """What such a strategy offers a module during a fit.

    Attributes:
        rank: This worker's number.
        shared_of: The shared weights that belong to each local parameter.
        tallies: One integer for each worker, in shared memory. A worker writes only its own, so no lock is needed.
        on_message: Called in worker 0 with what the others `send`.
    """

    rank: int
    shared_of: Mapping[Tensor, Tensor] = {}
    tallies: np.ndarray
    on_message: Callable[[Any], None] | None = None

    @abstractmethod
    def send(self, message: Any) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Stop all workers. Worker 0 waits for the others, hears their last messages and pulls the final weights."""


class Team:
    """Makes `env_steps` count every worker's steps, and brings all episodes and updates to worker 0."""

    def __init__(
        self,
        strategy: SharedModel,
        dataset: ExperienceDataset,
        reporter: Reporter,
        record: Callable[[list[Episode]], None],
    ) -> None:
        self.strategy, self.dataset, self.reporter, self.record = strategy, dataset, reporter, record
        self._steps_before, self._updates_sent = dataset.env_steps, reporter.updates
        self._passed = (0, 0)  # `env_steps` just before and just after this worker's latest step was counted
        strategy.on_message, dataset.count_steps = self._receive, self.count_steps

    def count_steps(self, steps: int) -> int:
        """Add to this worker's steps, and return everyone's."""
        tallies = self.strategy.tallies
        before = self._steps_before + sum(tallies.tolist())
        tallies[self.strategy.rank] += steps
        self._passed = before, self._steps_before + sum(tallies.tolist())
        return self._passed[1]

    def just_passed(self, interval: int) -> bool:
        """Whether it was this worker's latest step that took `env_steps` to or past a multiple of `interval`.

        No multiple is missed. Two workers claim the same one only if they count their steps at the same instant.
        """
        return self._passed[0] // interval < self._passed[1] // interval

    def catch_up(self) -> None:
        self.dataset.env_steps = self.count_steps(0)

    def flush(self) -> None:
        if self.strategy.rank > 0:
            self.strategy.send((self.reporter.outbox, self.reporter.updates - self._updates_sent))
            self.reporter.outbox, self._updates_sent = [], self.reporter.updates

    def _receive(self, message: tuple[list[Episode], int]) -> None:
        episodes, updates = message
        self.catch_up()
        self.reporter.updates += updates
        self.record(episodes)
