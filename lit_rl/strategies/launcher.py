"""Starting `Trainer.fit` in the other hogwild workers."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LearningRateMonitor, ModelSummary, ProgressBar, Timer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.strategies.processes import MainWorker, Worker
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.seeds import get_globals, set_globals

# These write, show or decide for the whole run, so they run only in worker 0.
_WORKER_ZERO_CALLBACKS = (Checkpoint, EarlyStopping, LearningRateMonitor, ModelSummary, ProgressBar, Timer)


def choose_start_method(wanted: str | None, local_device: str | None) -> str:
    try:
        on_cpu = torch.empty(0, device=local_device or "cpu").is_cpu
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"local_device must be a device of this machine, but is {local_device}: {reason}") from None
    if wanted == "fork" and not on_cpu:
        raise ConfigError(f"A forked worker cannot use {local_device}. Set start_method to spawn.")
    can_fork = sys.platform == "linux" and on_cpu and not torch.cuda.is_initialized() and not _autograd_has_threads()
    return wanted or ("fork" if can_fork else "spawn")


def _autograd_has_threads() -> bool:
    """On a machine with a GPU it starts them at its first backward pass, and then refuses to run in a fork."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has ended.
            if name.read_text().startswith("pt_autograd"):
                return True
    return False


def start_workers(main: MainWorker, start_method: str, trainer: Any, fit: Callable[[], None]) -> None:
    """Each worker runs `fit` with a copy of the Trainer that lacks worker 0's loggers and callbacks."""
    callbacks, loggers = trainer.callbacks, trainer.loggers
    trainer.callbacks = [
        callback
        for callback in callbacks
        if not isinstance(callback, _WORKER_ZERO_CALLBACKS) and not getattr(callback, "worker_zero_only", False)
    ]
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        main.start(start_method, partial(_work, trainer, fit, get_globals()))
    finally:
        trainer.callbacks, trainer.loggers = callbacks, loggers


def _work(trainer: Any, fit: Callable[[], None], random_state: dict[str, Any], worker: Worker) -> None:
    torch.set_num_threads(1)  # A forked process would hang in torch's thread pool.
    os.environ["LOCAL_RANK"] = str(worker.rank)
    rank_zero_only.rank = worker.rank  # type: ignore[attr-defined]
    log.setLevel(logging.ERROR)  # Worker 0 logs the same messages.
    trainer.strategy.worker = worker
    set_globals({name: state for name, state in random_state.items() if name != "cuda"})
    fit()
