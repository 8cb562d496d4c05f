"""The IterableDataset that acts in the environments and streams what there is to learn from."""

import copy
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_rl.data.batches import Batch
from lit_rl.data.collector import Collector, Step
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.packing import Packed, pack
from lit_rl.utils.seeds import globals_kept

log = logging.getLogger("lit_rl")

# Takes this rank's value, and gives that of every rank that learns in lockstep with it.
Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    return [value]


class Agent(Protocol):
    """What a dataset needs from the module that learns from it."""

    rng: np.random.Generator
    gamma: float
    total_steps: int
    num_envs: int
    memory_size: int

    @property
    def progress(self) -> float: ...
    def make_collector(self) -> Collector: ...
    def training_seed(self) -> np.random.SeedSequence: ...
    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray: ...
    def observe(self, step: Step | None) -> None: ...
    def scale_reward(self, reward: Tensor) -> Tensor: ...


class ExperienceDataset(IterableDataset[Batch | None], ABC):
    """Acts until a batch is ready, yields it, and so on. Nothing is fetched ahead, so acting uses the latest weights.

    Attributes:
        env_steps: Steps taken so far, over all environments and workers.
        count_steps: Where other workers act at their own pace, takes this one's new steps and gives `env_steps`.
        ranks: How many processes learn in lockstep. `acting_ranks` of them take the next step.
        stop_at: Iteration ends at this many `env_steps`, and goes on from there when it is raised.
        patience: After this many seconds by `clock` without a batch, `None` is yielded, so that the consumer can
            attend to other things in a long warm-up or episode.
        pause_at: `None` is also yielded at this many `env_steps`, unless `patience` is infinite.
        batch_size: The steps in each batch, or 1 where that cannot be known ahead.
        large: Whether `get_state` gives views of much memory, and not copies.
        owns_episodes: Whether saved episodes are this process's to go on with, and not another worker's.
    """

    large, batch_size = False, 1

    def __init__(self, agent: Agent) -> None:
        self.agent, self.stop_at = agent, agent.total_steps
        self.env_steps = self.own_steps = 0
        self.gamma = agent.gamma  # that of the steps that are held
        self.count_steps: Callable[[int], int] | None = None
        self.ranks = self.acting_ranks = 1
        self.gather: Gather = alone
        self.clock: Callable[[], float] = time.monotonic
        self._passed = (0, 0)  # `env_steps` after this worker's last two steps
        self.patience, self.pause_at, self.owns_episodes = math.inf, math.inf, True
        self.collector: Collector | None = None
        self._unstarted: Collector | None = None  # built, but neither reset nor restored
        self._suspended: dict[str, Any] | None = None  # the collector's state while there is no collector
        self._action: np.ndarray | None = None  # chosen, but not yet seen through

    def join(self, ranks: int, gather: Gather) -> None:
        """Called by all ranks together as a fit starts."""
        self.ranks = self.acting_ranks = ranks
        self.gather, self.own_steps = gather, self.env_steps // ranks

    def __iter__(self) -> Iterator[Batch | None]:
        while True:
            deadline = self.clock() + self.patience
            while not self.ready():
                if self.env_steps >= self.stop_at:
                    return
                self._act()
                if self.clock() > deadline or (self.env_steps >= self.pause_at and self.patience < math.inf):
                    break
            yield self.take() if self.ready() else None

    def _act(self) -> None:
        if (collector := self.collector) is None:
            return self._open()
        self._action = self.agent.explore(collector.obs, collector.memory)
        self._count(collector.step(self._action))

    def _count(self, step: Step) -> None:
        self._action = None
        self._advance(len(step.reward))
        self.add(step)
        self.agent.observe(step)

    def _advance(self, own_steps: int) -> None:
        self.own_steps += own_steps
        if self.count_steps is None:
            self.env_steps += self.acting_ranks * self.agent.num_envs
        else:
            self.env_steps = self.count_steps(own_steps)
        self._passed = (self._passed[1], self.env_steps)

    def _open(self) -> None:
        """Bring the environments to where they were, or else to the start of new episodes."""
        self.open()
        collector, self._unstarted = self._unstarted, None
        assert collector is not None
        collector.set_gamma(self.gamma)
        with globals_kept():
            exact = self._suspended is not None and self._restore(collector, copy.deepcopy(self._suspended))
        step = None
        if exact and self._action is not None:
            try:
                step = collector.step(self._action)
            except Exception:  # as when the run stopped, and would at every resume
                exact = False
        if not all(self.gather(exact)):  # A rank that began its rollout anew alone would fall out of step.
            if self._suspended is not None:
                log.warning("The environments could not be restored exactly, so they start new episodes.")
            collector.reset(self.agent.training_seed())
            self._action = None
            self.start(collector)
        self.collector, self._suspended = collector, None
        if step is not None:
            self._count(step)

    def _restore(self, collector: Collector, state: dict[str, Any]) -> bool:
        try:
            return collector.restore(state, self.in_step, self.owns_episodes)
        except Exception as error:  # Replay may lead an environment that differs where its actions are not allowed.
            log.debug("Restoring the environments failed: %r", error)
            return False

    @property
    def in_step(self) -> bool:
        """Whether the environments have been given an action and have not yet answered."""
        return self._action is not None

    @property
    def waiting(self) -> bool:
        """Whether the environments have yet to answer a step, or their first reset."""
        return self.in_step or self.collector is None

    def take_up_settings(self) -> None:
        """Called when the agent's settings may have changed: between updates, and after `set_state`."""
        if self.gamma != self.agent.gamma:
            if self.env_steps and not self.gamma:
                raise ConfigError("gamma cannot rise from 0, since the steps so far do not say where episodes ended.")
            if self.env_steps:
                self.change_discounts(self.agent.gamma)
            self.gamma = self.agent.gamma
        if self.collector is not None:
            self.collector.set_gamma(self.gamma)

    def change_discounts(self, gamma: float) -> None:
        """Bring the steps that are held from `self.gamma` to a new one."""

    def open(self) -> None:
        """Build the environments now, and not at the first step."""
        if self._unstarted is None and self.collector is None:
            with globals_kept():  # An unbroken run would draw nothing here.
                self._unstarted = self.agent.make_collector()

    def use_device(self, device: torch.device | None) -> None:
        """Where the batches of this fit will go, or None once it is over."""

    def hold_for(self, reader: Future[None] | None) -> None:
        """Leave what the latest `get_state` gave views of as it is, until `reader` is done."""

    def suspend(self) -> None:
        """Let go of the collector, whose environments are about to close."""
        self._unstarted = None
        if self.collector is not None:
            self._suspended, self.collector = self.collector.get_state(), None

    def just_passed(self, interval: int) -> bool:
        """Whether the latest step of the environments took `env_steps` to or past a multiple of `interval`."""
        return self._passed[0] // interval < self._passed[1] // interval

    def learned(self, results: dict[str, Tensor]) -> None:
        """Called with the metrics of the update on the latest batch. It may take out what is meant for it."""

    @abstractmethod
    def start(self, collector: Collector) -> None:
        """Every environment begins a new episode."""

    @abstractmethod
    def add(self, step: Step) -> None: ...

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def take(self) -> Batch: ...

    # Not named `state_dict`, or Lightning would put the replay into weights-only checkpoints too.
    def get_state(self) -> dict[str, Any]:
        collector: Any = self._suspended if self.collector is None else self.collector.get_state()
        try:
            collector = Packed(pack(collector))
        except TypeError as error:
            log.warning("The environments are left out of this checkpoint, because of their state_dict: %s.", error)
            collector = {}
        return {"env_steps": self.env_steps, "gamma": self.gamma, "collector": collector, "action": self._action}

    def set_state(self, state: dict[str, Any]) -> None:
        self.env_steps = self.own_steps = state["env_steps"]
        self._passed = (self.env_steps, self.env_steps)
        self.collector, self.gamma = None, state["gamma"]
        self._suspended, self._action = copy.deepcopy((state["collector"], state["action"]))
