"""The IterableDataset that acts in the environments and streams batches to learn from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from lit_rl.data.batches import Batch
from lit_rl.data.clock import Clock
from lit_rl.data.collector import Collector, Step
from lit_rl.data.environments import TrainingEnvironments
from lit_rl.utils.errors import ConfigError


class ExperienceDataset(IterableDataset[Batch | None], ABC):
    """Acts until a batch is ready, yields it, and so on. Nothing is fetched ahead, so acting uses the latest weights.

    Iteration ends at the clock's `stop_at`. In a fit it yields None if the clock must pause while no batch is ready.

    Attributes:
        algorithm: The `RLModule` that acts and learns. Its settings are read when they are used, since they may change.
        batch_size: The steps in each batch, or 1 where that cannot be known ahead.
        large: Whether `get_state` returns views of a large buffer instead of copies.
        gamma: The discount with which the steps that it holds were stored.
    """

    large, batch_size = False, 1

    def __init__(self, algorithm: Any) -> None:
        self.algorithm, self.gamma = algorithm, algorithm.gamma
        self.clock: Clock = algorithm.clock
        self.envs: TrainingEnvironments = algorithm.envs

    def __iter__(self) -> Iterator[Batch | None]:
        if get_worker_info() is not None:
            raise ConfigError("The dataset acts with the model's latest weights, so a DataLoader needs num_workers=0.")
        clock = self.clock
        while True:
            while not self.ready():
                if clock.env_steps >= clock.stop_at:
                    return
                self.act()
                if clock.must_pause():
                    break
            yield self.take() if self.ready() else None

    def act(self) -> None:
        """Take one step of the environments. The first call resets or restores them instead."""
        envs = self.envs
        if (collector := envs.running) is not None:
            envs.action = self.algorithm.explore(collector.obs, collector.memory)
            step: Step | bool = collector.step(envs.action)
            envs.action = None
        else:
            collector, peers = self.open(), self.algorithm.peers
            step = envs.start(self.algorithm.training_seed(), lambda own: all(peers.gather(own)), peers.replays)
        if isinstance(step, Step):
            self.count(len(step.reward) - len(step.idle))
            self.add(step)
            self.algorithm.observe(step)
        elif not step:
            self.start(collector)

    @property
    def waiting(self) -> bool:
        """Whether the environments have yet to answer, so that no update is under way."""
        return self.envs.waiting

    def open(self) -> Collector:
        return self.envs.open(partial(self.algorithm.new_collector, self.algorithm.num_envs))

    def count(self, own_steps: int) -> None:
        self.algorithm.peers.count_steps(own_steps)

    def apply_settings(self) -> None:
        """Called between updates when the algorithm's settings may have changed."""
        if self.gamma != self.algorithm.gamma and self.clock.env_steps:
            if not self.gamma:
                raise ConfigError("gamma cannot rise from 0, since the steps so far do not say where episodes ended.")
            self.change_discounts(self.algorithm.gamma)
        self.gamma = self.algorithm.gamma
        if self.envs.collector is not None:
            self.envs.collector.set_gamma(self.gamma)

    # What a subclass fills in

    @abstractmethod
    def start(self, collector: Collector) -> None:
        """Called when every environment begins a new episode."""

    @abstractmethod
    def add(self, step: Step) -> None: ...

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def take(self) -> Batch: ...

    def on_fit_start(self, device: torch.device | None) -> None:
        """Called by all ranks together, once weights are loaded. Frames may be kept on `device`, if one is given."""

    def on_fit_end(self) -> None:
        """Free any memory on the device."""

    def learned(self, results: dict[str, Tensor]) -> None:
        """Called with the metrics of the update on the latest batch. It may remove entries that only it needs."""

    def change_discounts(self, gamma: float) -> None:
        """Give the steps that are held a new gamma."""

    def protect_during_save(self, save: Future[None] | None) -> None:
        """Do not overwrite the views that the latest `get_state` returned until this background save is done."""

    # Not named `state_dict`, or Lightning would put the replay into weights-only checkpoints too.
    def get_state(self) -> dict[str, Any]:
        return {"gamma": self.gamma}

    def set_state(self, state: dict[str, Any]) -> None:
        self.gamma = state["gamma"]
