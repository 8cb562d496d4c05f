"""How a run fits into Lightning's fit loop. The uses of its private names are in this file.

An epoch is the stretch between two evaluations. A Lightning step costs more than a small network's update, so one
step runs many updates. It ends whenever a callback or a limit could tell the difference.
"""

import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
    Timer,
)
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.core.team import SharedModel
from lit_rl.core.trainer.checkpoint_io import CheckpointFiles
from lit_rl.core.update.ranks import is_ddp, rank_count
from lit_rl.utils.errors import ConfigError, did_you_mean

log = logging.getLogger("lit_rl")

T = TypeVar("T")

# The longest that progress bars, `max_time` and signals are kept waiting. It never affects what is learned.
STEP_SECONDS = 0.1
# Ranks must end their steps together, so their clock counts how often it is read: about once for each update or action.
READINGS_PER_STEP = 64

EPISODE_METRICS = ("episode/return", "episode/length", "episode/return_mean_100")
METRICS = (*EPISODE_METRICS, "eval/return", "eval/return_std", "eval/length")

BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")

_NEEDLESS_WARNINGS = (
    "(You are using the|Found) `dataloader_iter`",
    "Using ModelCheckpoint with manual optimization",
    "You're resuming from a checkpoint that ended before the epoch ended",  # The module restores its own dataset.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # torch's, about Lightning's own code
)


def adapt(trainer: Trainer) -> None:
    """Prepare a Trainer for a run that `total_steps` ends, and silence the warnings that this file deals with."""
    _refuse_unsupported(trainer)
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = CheckpointFiles()
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if rank_count(trainer) > 1 and isinstance(cluster, SLURMEnvironment):
        cluster.auto_requeue = False  # Its signal handler would save wherever each rank happens to be.
    for stopper in _callbacks(trainer, EarlyStopping):
        if stopper.monitor in EPISODE_METRICS:
            stopper.strict = False  # An epoch may end before the first episode does.
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message, module="lightning")


def _refuse_unsupported(trainer: Trainer) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | SharedModel) and not is_ddp(trainer):
        raise ConfigError(f"{type(trainer.strategy).__name__} does not apply here. Set strategy to ddp or hogwild.")
    if trainer.precision not in ("32-true", "64-true", "16-mixed", "bf16-mixed"):
        raise ConfigError(f"precision must be 32, 64, bf16-mixed or 16-mixed, but is {trainer.precision}.")
    for watcher in (*_callbacks(trainer, EarlyStopping), *_callbacks(trainer, ModelCheckpoint)):
        if watcher.monitor not in (None, *METRICS) and (hint := did_you_mean(watcher.monitor, METRICS, cutoff=0.9)):
            raise ConfigError(f"{type(watcher).__name__} monitors {watcher.monitor}, which is not a metric.{hint}")
    if rank_count(trainer) > 1 and any(each.save_on_exception for each in _callbacks(trainer, ModelCheckpoint)):
        raise ConfigError(
            "Under ddp all ranks must save together, which save_on_exception does not ensure. Turn it off."
        )
    for finder in (*_callbacks(trainer, BatchSizeFinder), *_callbacks(trainer, LearningRateFinder)):
        raise ConfigError(
            f"{type(finder).__name__} does not apply here: it judges a setting by memory or by the loss, and neither "
            "says how well an agent learns. Compare the returns of whole runs."
        )
    # Lightning refuses the next two under manual optimization, with advice that does not fit here.
    if trainer.gradient_clip_val:
        raise ConfigError("Clip with the model's max_grad_norm or max_grad_value, not the Trainer's gradient_clip_val.")
    if trainer.accumulate_grad_batches != 1:
        raise ConfigError("The Trainer's accumulate_grad_batches does not apply here. Give the model a larger batch.")


def note_termination(trainer: Trainer, tell_lightning: bool, number: int, frame: Any) -> None:
    """Do what Lightning's handler would: set its flag, and call any handler that the user had before the fit."""
    trainer._signal_connector.received_sigterm |= tell_lightning
    if callable(handler := trainer._signal_connector._original_handlers.get(number)):
        handler(number, frame)


def stop_as_on_sigterm(trainer: Trainer, exit_code: int) -> NoReturn:
    trainer._signal_connector.received_sigterm = True
    raise SIGTERMException(exit_code)


def save_interrupted(trainer: Trainer) -> None:
    """Through the callbacks that have a `save_interrupted` method, or else as the first ModelCheckpoint's last."""
    if savers := [each for each in _callbacks(trainer, Callback) if hasattr(each, "save_interrupted")]:
        for saver in savers:
            saver.save_interrupted(trainer, trainer.lightning_module)
    elif (checkpoints := _callbacks(trainer, ModelCheckpoint)) and not cast(Any, trainer).fast_dev_run:
        first = checkpoints[0]
        settings, first.save_last, first.save_weights_only = (first.save_last, first.save_weights_only), True, False
        try:
            first._save_last_checkpoint(trainer, first._monitor_candidates(trainer))
        finally:
            first.save_last, first.save_weights_only = settings
        log.warning("The run is saved. To go on, give Trainer.fit ckpt_path=%r.", first.last_model_path)


def finish(trainer: Trainer) -> None:
    """End the fit even if `min_epochs` or `min_steps` is not met: no experience is left to meet them with."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None


def is_last_epoch(trainer: Trainer) -> bool:
    """At an epoch's end, whether one of the Trainer's limits will end the fit."""
    out_of_epochs = 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch + 1
    return trainer.should_stop or out_of_epochs or 0 <= trainer.max_steps <= trainer.global_step


def forks_or_spawns(trainer: Trainer) -> bool:
    """Whether ddp's ranks would be children of this process, which then takes no part."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def is_fitting(module: LightningModule) -> bool:
    return module._trainer is not None and module.trainer.state.fn == "fit"


def lightning_optimizers(trainer: Trainer) -> list[LightningOptimizer]:
    return trainer.strategy._lightning_optimizers


def step_counter(trainer: Trainer) -> Callable[[int], None]:
    """A function that adds to `trainer.global_step` the optimizer steps that Lightning did not see."""
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by


def user_hooks(trainer: Trainer, hooks: Iterable[str]) -> list[str]:
    """Those of the hooks that code with unknown needs implements, in a callback or in the module's class."""
    known = (LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer)
    owners = [(each, Callback) for each in _callbacks(trainer, Callback) if not isinstance(each, known)]
    return [
        f"{type(owner).__name__}.{hook}"
        for owner, base in [*owners, (trainer.lightning_module, LightningModule)]
        for hook in hooks
        if is_overridden(hook, owner, base) and not getattr(owner, hook).__module__.startswith("lit_rl.")
    ]


def _callbacks(trainer: Trainer, kind: type) -> list[Any]:
    return [callback for callback in cast(Any, trainer).callbacks if isinstance(callback, kind)]


class Pace:
    """Decides after each update whether the Lightning step must end."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.epoch_loop = trainer, trainer.fit_loop.epoch_loop
        counted = itertools.count(0.0, STEP_SECONDS / READINGS_PER_STEP).__next__
        self.clock: Callable[[], float] = counted if rank_count(trainer) > 1 else time.monotonic
        self.max_steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        # Lightning counts both batches and steps against a limit such as `fast_dev_run`'s, so they must be one.
        self.batches_limited = math.isfinite(trainer.num_training_batches)
        self.one_update = self.batches_limited or bool(user_hooks(trainer, BATCH_HOOKS))
        self.checkpoints: list[ModelCheckpoint] = _callbacks(trainer, ModelCheckpoint)
        self.save_periods = [each._every_n_train_steps for each in self.checkpoints if each._every_n_train_steps]
        self.log_period = cast(Any, trainer).log_every_n_steps if _callbacks(trainer, LearningRateMonitor) else 0

    def begin(self) -> None:
        self.deadline, self.first_step = self.clock() + STEP_SECONDS, self.epoch_loop.global_step

    def go_on(self) -> bool:
        if self.one_update or self.clock() > self.deadline:
            return False
        limited = self.max_steps < math.inf or self.save_periods
        if limited and (self.epoch_loop.global_step >= self.max_steps or any(map(self._passed, self.save_periods))):
            return False
        # The monitor logs at the start of every `log_every_n_steps`-th batch, so that batch must start a step.
        if self.log_period and (self.epoch_loop._batches_that_stepped + 2) % self.log_period == 0:
            return False
        self.epoch_loop._batches_that_stepped += 1
        return True

    def _passed(self, period: int) -> bool:
        return self.first_step // period < self.epoch_loop.global_step // period

    def save_skipped_checkpoints(self, *hook_arguments: Any) -> None:
        """ModelCheckpoint skips a multiple of `every_n_train_steps` that an update of several optimizer steps passes
        over, and `train_time_interval` under manual optimization."""
        trainer, automatic = self.trainer, cast(LightningModule, SimpleNamespace(automatic_optimization=True))
        for checkpoint in self.checkpoints:
            if checkpoint._train_time_interval is not None:
                checkpoint.on_train_batch_end(trainer, automatic, *hook_arguments)
            elif (period := checkpoint._every_n_train_steps) and self._passed(period):
                metrics = checkpoint._monitor_candidates(trainer)
                if checkpoint.monitor in (None, *metrics) and not checkpoint._should_skip_saving_checkpoint(trainer):
                    checkpoint._save_topk_checkpoint(trainer, metrics)
                    checkpoint._save_last_checkpoint(trainer, metrics)


class OnFailure(Callback):
    """Calls a function when a fit fails, which Lightning tells callbacks but not modules."""

    def __init__(self, function: Callable[[BaseException], None]) -> None:
        self.function = function

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.function(exception)


def fetched_in_full_precision(batches: Iterator[T], trainer: Trainer) -> Iterator[T]:
    """Lightning's precision covers the whole step, and so would reach environments that compute in torch."""
    return batches if trainer.precision == "32-true" else iter(partial(_fetch, batches, trainer), None)


def _fetch(batches: Iterator[T], trainer: Any) -> T:
    in_step = torch.get_default_dtype()
    torch.set_default_dtype(trainer.lightning_module.default_dtype)
    try:
        with torch.autocast(trainer.strategy.root_device.type, enabled=False):
            return next(batches)
    finally:
        torch.set_default_dtype(in_step)


@contextmanager
def first_on_failure(trainer: Any, function: Callable[[BaseException], None]) -> Iterator[None]:
    """Ahead of all callbacks. Lightning calls those that save last, after others that may hang or raise."""
    trainer.callbacks = [first := OnFailure(function), *trainer.callbacks]
    try:
        yield
    finally:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not first]
