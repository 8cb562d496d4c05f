"""Running one `Trainer.fit` in the caller and in the other hogwild workers."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LearningRateMonitor, ModelSummary, ProgressBar, Timer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.core.trainer.launching import Launcher, checkpoint_to_fit_from
from lit_rl.graph.processor import limit_threads
from lit_rl.strategies.processes import Workers
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import get_globals, set_globals

# These write, show or decide for the whole run, so only worker 0 has them, as it has any with `worker_zero_only`.
_WORKER_ZERO_CALLBACKS = (Checkpoint, EarlyStopping, LearningRateMonitor, ModelSummary, ProgressBar, Timer)


class Launched(Protocol):
    """What the launcher needs of its strategy."""

    workers: Workers | None

    @property
    def world_size(self) -> int: ...
    def choose_start_method(self) -> str: ...
    def attach(self, cells: torch.Tensor) -> None: ...
    def release(self) -> None: ...


class HogwildLauncher(Launcher):
    """Lightning's own launcher would run worker 0 in a child too, and the caller would lose its counters and state.

    `link` runs in every worker, ahead of all other callbacks.
    """

    def __init__(self, strategy: Launched, link: Callback) -> None:
        self.strategy, self.link = strategy, link

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit":
            return function(*args, **kwargs)
        if trainer.num_nodes > 1:
            raise ConfigError("Hogwild workers share memory, so they must be on one machine. Set num_nodes to 1.")
        *model_and_data, ckpt_path, weights_only = args
        # Only worker 0 has the callbacks that know what "last" and "best" stand for.
        ckpt_path = checkpoint_to_fit_from(trainer, ckpt_path)
        fit = partial(function, *model_and_data, ckpt_path, weights_only)

        strategy, link, workers = self.strategy, self.link, Workers(stopping=lambda: trainer.received_sigterm)
        start_method = strategy.choose_start_method()
        cells = torch.zeros(1 + 2 * strategy.world_size, dtype=torch.int64).share_memory_()
        strategy.attach(cells)
        trainer.callbacks.insert(0, link)
        with limit_threads(1):
            try:
                with _as_worker(trainer):
                    work = partial(_work, trainer, fit, get_globals())
                    workers.start(strategy.world_size, start_method, work, cells)
                strategy.workers = workers
                return fit()
            except Exception:
                workers.check()  # Whatever was interrupted by a worker's failure may have wrapped it.
                raise
            finally:
                strategy.workers = workers
                strategy.release()
                trainer.callbacks.remove(link)

    def kill(self, signum: Any) -> None:
        """Lightning's call on SIGTERM. The workers are stopped as the fit unwinds."""


@contextmanager
def _as_worker(trainer: Any) -> Iterator[None]:
    """The Trainer as the other workers get it."""
    callbacks, loggers = trainer.callbacks, trainer.loggers
    trainer.callbacks = [
        callback
        for callback in callbacks
        if not isinstance(callback, _WORKER_ZERO_CALLBACKS) and not getattr(callback, "worker_zero_only", False)
    ]
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        yield
    finally:
        trainer.callbacks, trainer.loggers = callbacks, loggers


def _work(
    trainer: Any, fit: Callable[[], Any], random_state: Any, rank: int, connection: Connection, cells: torch.Tensor
) -> None:
    torch.set_num_threads(1)  # A forked process would hang in torch's thread pool.
    os.environ["LOCAL_RANK"] = str(rank)
    rank_zero_only.rank = trainer.strategy.rank = rank  # type: ignore[attr-defined]
    logging.getLogger("lit_rl").setLevel(logging.ERROR)  # Worker 0 says the same things.
    trainer.strategy.connection = connection
    trainer.strategy.attach(cells)
    set_globals({name: state for name, state in random_state.items() if name != "cuda"})
    fit()
