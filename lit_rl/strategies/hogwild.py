"""Hogwild (Niu et al. 2011): processes that update one shared model without locks."""

import logging
import math
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    LearningRateMonitor,
    ModelSummary,
    ProgressBar,
    Timer,
)
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.core import loop
from lit_rl.core.learner import limit_threads
from lit_rl.core.team import SharedModel
from lit_rl.errors import ConfigError
from lit_rl.strategies import processes
from lit_rl.strategies.shared_model import SharedStep, share

T = TypeVar("T")

# These write, show or decide for the whole run, so only worker 0 has them, as it has any with `worker_zero_only`.
_WORKER_ZERO_CALLBACKS = (Checkpoint, EarlyStopping, LearningRateMonitor, ModelSummary, ProgressBar, Timer)


class HogwildStrategy(ParallelStrategy, SharedModel):
    """Runs `devices` workers, each with a local copy of any LightningModule.

    A worker computes gradients on its copy, steps the shared weights through an optimizer whose state is shared too,
    and pulls the result. The calling process is worker 0: it alone logs, validates and saves, and its model ends up
    with the trained weights.

    Args:
        start_method: By default `fork` on Linux, unless a GPU is in use, and otherwise `spawn`.
        local_device: Where the local copies live, such as `cuda:0`. The shared model stays on the CPU.
    """

    strategy_name = "hogwild"
    is_distributed = True  # so that Lightning deals a map-style dataset out to the workers

    def __init__(self, start_method: Literal["fork", "spawn"] | None = None, local_device: str | None = None) -> None:
        super().__init__()
        self.start_method, self.local_device = start_method, local_device
        self.rank = 0
        self.workers: processes.Workers | None = None  # in worker 0
        self.connection: Connection | None = None  # in the others
        self._steps: list[SharedStep] = []

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("hogwild", cls, description="Workers update one model without locks", override=True)
        strategy_registry.register("hogwild_spawn", cls, start_method="spawn", override=True)

    # What Lightning asks of a strategy. Workers run at their own pace, so nothing here waits for another.

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return torch.device(self.local_device or self.parallel_devices[self.rank])

    @property
    def global_rank(self) -> int:
        return self.rank

    @property
    def local_rank(self) -> int:
        return self.rank

    @property
    def world_size(self) -> int:
        return len(self.parallel_devices or [None])

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        training = self.lightning_module.trainer.training  # Worker 0 validates on all the data.
        return {"num_replicas": self.world_size if training else 1, "rank": self.rank}

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        pass

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj

    def reduce(self, tensor: T, *args: Any, **kwargs: Any) -> T:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def _configure_launcher(self) -> None:
        self._launcher = _HogwildLauncher(self)

    # A fit

    def attach(self, cells: torch.Tensor) -> None:
        """Take up the shared integers: the stop flag, and then a tally for each worker."""
        self._stop, self.tallies = cells.numpy()[:1], cells.numpy()[1:]

    def stop(self) -> None:
        self._stop[0] = 1

    def share_model(self, trainer: Trainer) -> None:
        """Called once a checkpoint has been restored, so worker 0's weights and optimizer state are the ones shared."""
        if self.connection is None:
            assert self.workers is not None
            shares = [share(optimizer) for optimizer in trainer.optimizers]
            self.workers.broadcast(shares)
        else:
            shares = processes.receive(self.connection)
            _reseed(self.rank)  # again, since a checkpoint may have brought worker 0's random state
        self._steps = [SharedStep(*pair) for pair in zip(trainer.optimizers, shares, strict=True)]
        self.shared_of = {local: shared for step in self._steps for local, shared in step.shared_of.items()}

    def send(self, message: Any) -> None:
        assert self.connection is not None
        processes.send(self.connection, message)

    def poll(self, trainer: Trainer) -> None:
        if self.workers is not None and not trainer.received_sigterm:  # which the other workers may have got too
            self._deliver()
            self.workers.check()
        if self._stop[0]:
            loop.finish(trainer)

    def finish(self, stop: bool = True) -> None:
        if stop:
            self.stop()
        if self.workers is not None:
            self.workers.join()
            self._deliver()
            for step in self._steps:
                step.pull()

    def release(self) -> None:
        for step in self._steps:
            step.remove()
        self._steps, self.shared_of, self.workers, self.on_message = [], {}, None, None

    def _deliver(self) -> None:
        while self.workers is not None and self.workers.inbox:
            message = self.workers.inbox.popleft()
            if self.on_message is not None:
                self.on_message(message)


class _Link(Callback):
    """Calls the strategy at those points of a fit for which strategies have no hook, ahead of all other callbacks."""

    def __init__(self, strategy: HogwildStrategy) -> None:
        self.strategy = strategy

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.strategy.share_model(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.strategy.poll(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A worker that has merely reached its own limits lets the others reach theirs, unless their data never ends.
        endless = self.strategy.is_global_zero and math.isinf(trainer.num_training_batches) and trainer.max_steps < 0
        self.strategy.finish(stop=trainer.should_stop or endless)


class _HogwildLauncher(_Launcher):
    def __init__(self, strategy: HogwildStrategy) -> None:
        self.strategy = strategy

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit":
            return function(*args, **kwargs)
        if trainer.num_nodes > 1:
            raise ConfigError("Hogwild workers share memory, so they must be on one machine. Set num_nodes to 1.")
        strategy, fit, link = self.strategy, partial(function, *args, **kwargs), _Link(self.strategy)
        cells = torch.zeros(1 + strategy.world_size, dtype=torch.int64).share_memory_()
        can_fork = sys.platform == "linux" and strategy.root_device.type == "cpu" and not torch.cuda.is_initialized()
        start_method = strategy.start_method or ("fork" if can_fork else "spawn")
        strategy.attach(cells)
        trainer.callbacks.insert(0, link)
        with limit_threads(1), closing(processes.Workers()) as workers:
            try:
                with _as_worker(trainer):
                    workers.start(strategy.world_size, start_method, partial(_work, trainer, fit), cells)
                strategy.workers = workers
                return fit()
            except Exception:
                workers.check()  # Whatever was interrupted by a worker's failure may have wrapped it.
                raise
            finally:
                strategy.stop()
                strategy.release()
                trainer.callbacks.remove(link)

    def kill(self, signum: Any) -> None:
        """Lightning's call on SIGTERM. The workers are stopped as the fit unwinds."""


@contextmanager
def _as_worker(trainer: Any) -> Iterator[None]:
    """The Trainer as the other workers get it."""
    callbacks, loggers, val_batches = trainer.callbacks, trainer.loggers, trainer.limit_val_batches
    trainer.callbacks = [
        callback
        for callback in callbacks
        if not isinstance(callback, _WORKER_ZERO_CALLBACKS) and not getattr(callback, "worker_zero_only", False)
    ]
    trainer.loggers, trainer.limit_val_batches = [], 0
    try:
        yield
    finally:
        trainer.callbacks, trainer.loggers, trainer.limit_val_batches = callbacks, loggers, val_batches


def _work(trainer: Any, fit: Callable[[], Any], rank: int, connection: Connection, cells: torch.Tensor) -> None:
    torch.set_num_threads(1)  # A forked process would hang in torch's thread pool.
    os.environ["LOCAL_RANK"] = str(rank)
    rank_zero_only.rank = trainer.strategy.rank = rank  # type: ignore[attr-defined]
    logging.getLogger("lit_rl").setLevel(logging.ERROR)  # Worker 0 says the same things.
    trainer.strategy.connection = connection
    trainer.strategy.attach(cells)
    _reseed(rank)
    fit()


def _reseed(rank: int) -> None:
    (seed,) = np.random.SeedSequence([int(torch.randint(2**62, ())), rank]).generate_state(1).tolist()
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
