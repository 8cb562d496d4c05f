"""How a run fits into Lightning's fit loop. The uses of its private names are in this file.

An epoch is the stretch between two evaluations. A Lightning step costs more than a small network's update, so one
step runs many updates. It ends whenever a callback or a limit could tell the difference.
"""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.core.checkpoint_io import CheckpointFiles
from lit_rl.core.ranks import is_ddp, rank_count
from lit_rl.core.team import SharedModel
from lit_rl.errors import ConfigError, did_you_mean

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
    # Lightning refuses the next two under manual optimization, with advice that does not fit here.
    if trainer.gradient_clip_val:
        raise ConfigError("Clip with the model's max_grad_norm or max_grad_value, not the Trainer's gradient_clip_val.")
    if trainer.accumulate_grad_batches != 1:
        raise ConfigError("The Trainer's accumulate_grad_batches does not apply here. Give the model a larger batch.")


def heed_sigterm(trainer: Trainer) -> None:
    """Lightning itself does so only between batches, and a scheduler does not wait for a long evaluation."""
    if trainer.received_sigterm:
        raise SIGTERMException


def stop_as_on_sigterm(trainer: Trainer) -> NoReturn:
    trainer._signal_connector.received_sigterm = True
    raise SIGTERMException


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
        self.deadline = self.clock() + STEP_SECONDS

    def go_on(self) -> bool:
        if self.one_update or self.clock() > self.deadline:
            return False
        if self.max_steps < math.inf or self.save_periods:
            global_step = self.epoch_loop.global_step
            if global_step >= self.max_steps or any(global_step % period == 0 for period in self.save_periods):
                return False
        # The monitor logs at the start of every `log_every_n_steps`-th batch, so that batch must start a step.
        if self.log_period and (self.epoch_loop._batches_that_stepped + 2) % self.log_period == 0:
            return False
        self.epoch_loop._batches_that_stepped += 1
        return True

    def save_timed_checkpoints(self, *hook_arguments: Any) -> None:
        """ModelCheckpoint skips `train_time_interval` under manual optimization, so ask it again as if automatic."""
        automatic = cast(LightningModule, SimpleNamespace(automatic_optimization=True))
        for checkpoint in self.checkpoints:
            if checkpoint._train_time_interval is not None:
                checkpoint.on_train_batch_end(self.trainer, automatic, *hook_arguments)


class OnFailure(Callback):
    """Calls a function when a fit fails, which Lightning tells callbacks but not modules."""

    def __init__(self, function: Callable[[BaseException], None]) -> None:
        self.function = function

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.function(exception)


@contextmanager
def first_on_failure(trainer: Any, function: Callable[[BaseException], None]) -> Iterator[None]:
    """Ahead of all callbacks. Lightning calls those that save last, after others that may hang or raise."""
    trainer.callbacks = [first := OnFailure(function), *trainer.callbacks]
    try:
        yield
    finally:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not first]
