"""The other processes of a fit: none, ddp's ranks, or hogwild's workers. Nothing else needs to know which."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor

from lit_rl.core.update import ranks
from lit_rl.core.update.optimizers import replace_gradients
from lit_rl.data.episode_stats import means
from lit_rl.data.episode_tracker import Episode
from lit_rl.nn.normalizers import RunningMoments
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import Stream, seed_for, seed_globals

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

T = TypeVar("T")

# What one reading of the time counts for under ddp. It is read about once for each update or action.
SECONDS_PER_READING = 0.1 / 64


class Peers:
    """One process alone.

    Attributes:
        rank: This process's number. Rank 0 logs, evaluates and saves.
        size: How many processes go in lockstep, and so must all take part in each exchange, validation and save.
        replays: Whether a checkpoint's episodes are this process's to go on with.
        shared_of: The shared weights to step in place of each local parameter.
    """

    rank, size, replays = 0, 1, True
    shared_of: Mapping[Tensor, Tensor] = {}

    def __init__(self, module: "RLModule") -> None:
        self.module, self.clock = module, module.clock

    @property
    def takes_part(self) -> bool:
        """Whether this process joins in validation and in handling signals."""
        return True

    def join(self) -> None:
        """Called by all processes as training starts."""

    def leave(self) -> "Peers":
        """The peers that the module has after the fit."""
        return Peers(self.module)

    def timer(self) -> Callable[[], float]:
        """What tells the time, for ending Lightning steps."""
        return time.monotonic

    def gather(self, value: T) -> list[T]:
        """The value of each process that goes in lockstep."""
        return [value]

    def gather_on_first(self, value: T) -> list[T]:
        """The same on rank 0. Each of the others gets only its own."""
        return [value]

    def count_steps(self, own_steps: int, acting_ranks: int | None = None) -> None:
        """Advance the clock by a step of the environments, which by default all ranks took."""
        clock = self.clock
        clock.advance(own_steps, clock.env_steps, clock.env_steps + own_steps)

    def skip_step(self) -> None:
        """Called where other ranks have taken a step, and this one has not."""

    def end_step_early(self) -> None:
        """End the Lightning step before the environments step again, unless that would put ranks out of step."""
        if self.clock.deadline < np.inf:
            self.clock.deadline = -np.inf

    def share_episodes(self, episodes: list[Episode]) -> None:
        """Bring this process's finished episodes into the run's statistics."""
        self.module.record_episodes(episodes)

    def pool(self, metrics: dict[str, float]) -> dict[str, float]:
        """Called before each row of metrics. Gives rank 0's `metrics`."""
        return metrics

    def backward(self, loss: Tensor, parameters: list[Tensor]) -> None:
        self.module.manual_backward(loss, inputs=parameters)

    def average(self, gradients: list[Tensor]) -> list[Tensor]:
        return gradients

    def end_step(self) -> None:
        """Called at the end of each Lightning step."""

    def end_epoch(self, evaluate: Callable[[], None], last: bool) -> None:
        evaluate()

    def _explore_apart(self) -> None:
        """The processes start as copies of one."""
        module = self.module
        module.rng = np.random.default_rng(seed_for(module.run_seed, Stream.AGENT, module.env_steps, self.rank))


class DdpPeers(Peers):
    """Ranks in lockstep. Each decision comes from numbers that all share, so all reach each exchange together."""

    def __init__(self, module: "RLModule") -> None:
        super().__init__(module)
        self.rank, self.size = module.trainer.global_rank, module.trainer.world_size
        self._apart: bool = isinstance(module.peers, DdpPeers) and module.peers._apart  # since an earlier fit
        self._normalizers = [part for part in module.modules() if isinstance(part, RunningMoments)]
        self._buffers: list[Tensor] = []

    def join(self) -> None:
        module = self.module
        self.clock.own_steps = self.clock.env_steps // self.size
        for normalizer in self._normalizers:
            normalizer.gather = _gather_rows
        # Buffers that an update may change, such as a batch norm's statistics, are averaged with the gradients.
        saved = {name for name in module.state_dict() if not name.startswith("preprocess.")}
        self._buffers = [each for name, each in module.named_buffers() if name in saved and each.is_floating_point()]
        if not self._apart and module.trainer.ckpt_path is None and self.size > 1:
            module.run_seed = self.gather(module.run_seed)[0]
            self._explore_apart()
            seed_globals(int(module.rng.integers(2**32)), devices=True)
        self._apart = True

    def leave(self) -> Peers:
        for normalizer in self._normalizers:
            normalizer.gather = None
        return self  # A checkpoint that is saved after the fit still needs every rank's state.

    def timer(self) -> Callable[[], float]:
        return itertools.count(0.0, SECONDS_PER_READING).__next__

    def gather(self, value: T) -> list[T]:
        return ranks.gather(value)

    def gather_on_first(self, value: T) -> list[T]:
        return ranks.gather_on_first(value) if torch.distributed.is_initialized() else [value]

    def count_steps(self, own_steps: int, acting_ranks: int | None = None) -> None:
        clock, steps = self.clock, (acting_ranks or self.size) * self.module.num_envs
        clock.advance(own_steps, clock.env_steps, clock.env_steps + steps)

    def skip_step(self) -> None:
        for normalizer in self._normalizers:
            normalizer.update(np.zeros((0, *normalizer.mean.shape)))

    def end_step_early(self) -> None:
        pass

    def share_episodes(self, episodes: list[Episode]) -> None:
        self.module.reporter.outbox += episodes

    def pool(self, metrics: dict[str, float]) -> dict[str, float]:
        reporter = self.module.reporter
        outboxes, losses, every = zip(*self.gather((reporter.outbox, reporter.read_losses(), metrics)), strict=True)
        reporter.outbox, reporter.losses = [], means(list(losses))
        self.module.record_episodes([episode for outbox in outboxes for episode in outbox])
        return every[0]

    def backward(self, loss: Tensor, parameters: list[Tensor]) -> None:
        """Like `manual_backward`, without triggering DDP's gradient reducer."""
        module, precision = self.module, self.module.trainer.precision_plugin
        precision.backward(precision.pre_backward(loss, module), module, None, inputs=parameters)
        replace_gradients(parameters, self.average)
        precision.post_backward(loss, module)

    def average(self, gradients: list[Tensor]) -> list[Tensor]:
        return ranks.average(gradients, self._buffers)


def _gather_rows(batch: np.ndarray) -> np.ndarray:
    return np.concatenate(ranks.gather(batch))


class SharedModel(ABC):
    """What a strategy whose workers share one model offers during a fit.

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


class HogwildPeers(Peers):
    """Workers at their own pace. `env_steps` counts everyone's steps, and all episodes and updates go to worker 0."""

    def __init__(self, module: "RLModule") -> None:
        super().__init__(module)
        self.strategy: Any = module.trainer.strategy
        self.rank, self.replays = self.strategy.rank, self.strategy.rank == 0

    @property
    def takes_part(self) -> bool:
        return self.rank == 0

    def join(self) -> None:
        self.shared_of, self.strategy.on_message = self.strategy.shared_of, self._receive
        self._steps_before, self._updates_sent = self.clock.counts
        self._explore_apart()

    def count_steps(self, own_steps: int, acting_ranks: int | None = None) -> None:
        before = self._all_steps()
        self.strategy.tallies[self.rank] += own_steps
        self.clock.advance(own_steps, before, self._all_steps())

    def share_episodes(self, episodes: list[Episode]) -> None:
        if self.rank == 0:
            self.module.record_episodes(episodes)
        else:
            self.module.reporter.outbox += episodes

    def end_step(self) -> None:
        if self.rank > 0:
            reporter = self.module.reporter
            self.strategy.send((reporter.outbox, self.clock.updates - self._updates_sent))
            reporter.outbox, self._updates_sent = [], self.clock.updates

    def end_epoch(self, evaluate: Callable[[], None], last: bool) -> None:
        if self.rank == 0 and not last:
            evaluate()
            self.clock.env_steps = self._all_steps()  # The others have not waited, and may have ended the run.
            if not self.module.finished:
                self.clock.evaluated_at = self.clock.counts
                return
        if self.rank == 0:
            self.strategy.finish()  # so that the last evaluation is of the final weights
        evaluate()

    def _all_steps(self) -> int:
        return self._steps_before + sum(self.strategy.tallies.tolist())

    def _receive(self, message: tuple[list[Episode], int]) -> None:
        episodes, updates = message
        self.clock.env_steps, self.clock.updates = self._all_steps(), self.clock.updates + updates
        self.module.record_episodes(episodes)


def kind_of_peers(trainer: Trainer) -> type[Peers]:
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy):
        return DdpPeers
    if isinstance(strategy, SharedModel):
        return HogwildPeers
    if isinstance(strategy, SingleDeviceStrategy):
        return Peers
    raise ConfigError(f"{type(strategy).__name__} does not apply here. Set strategy to ddp or hogwild.")
