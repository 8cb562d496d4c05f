"""Small adapters over Lightning's loops and their private names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer, WeightAveraging
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.utils.errors import log

BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


def callbacks_of(trainer: Trainer, kind: type) -> list[Any]:
    return [callback for callback in cast(Any, trainer).callbacks if isinstance(callback, kind)]


@contextmanager
def overridden(instance: Any, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one of the Trainer's parts, for which Lightning offers no hook."""
    setattr(instance, method, replacement)
    try:
        yield
    finally:
        delattr(instance, method)


def save_interrupted(trainer: Trainer) -> None:
    """Through the callbacks that have a `save_interrupted` method, or else as the first ModelCheckpoint's last."""
    if savers := [each for each in callbacks_of(trainer, Callback) if hasattr(each, "save_interrupted")]:
        for saver in savers:
            saver.save_interrupted(trainer, trainer.lightning_module)
    elif (checkpoints := callbacks_of(trainer, ModelCheckpoint)) and not cast(Any, trainer).fast_dev_run:
        first = checkpoints[0]
        settings, first.save_last, first.save_weights_only = (first.save_last, first.save_weights_only), True, False
        try:
            first._save_last_checkpoint(trainer, first._monitor_candidates(trainer))
        finally:
            first.save_last, first.save_weights_only = settings
        log.warning("The run is saved. To go on, give Trainer.fit ckpt_path=%r.", first.last_model_path)


def forget_last_save(trainer: Trainer) -> None:
    """Let each ModelCheckpoint save at this epoch's end, even if it has saved at this `global_step` already."""
    for saver in callbacks_of(trainer, ModelCheckpoint):
        if saver.every_n_epochs:
            saver._last_global_step_saved = -1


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


def just_evaluated(module: Any) -> bool:
    """In `on_validation_end`, whether a fit has just scored the weights that the module has."""
    return is_fitting(module) and not module.trainer.sanity_checking and module.reporter.just_evaluated


def from_first_rank[T](trainer: Trainer, function: Callable[..., T], *args: Any) -> T:
    return trainer.strategy.broadcast(function(*args) if trainer.is_global_zero else cast(T, None))


def average_weights(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Put averaged weights into a weights-only checkpoint, which Lightning does not show to callbacks."""
    for averager in callbacks_of(trainer, WeightAveraging):
        if averager._average_model is not None:
            averager.on_save_checkpoint(trainer, trainer.lightning_module, averaged := dict(checkpoint))
            checkpoint["state_dict"] = averaged["state_dict"]


def lightning_optimizers(trainer: Trainer) -> list[LightningOptimizer]:
    return trainer.strategy._lightning_optimizers


def step_counter(trainer: Trainer) -> Callable[[int], None]:
    """A function that adds to `trainer.global_step` the optimizer steps that Lightning did not see."""
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by


def user_hooks(trainer: Trainer, hooks: Iterable[str]) -> list[str]:
    """Those of the hooks that code with unknown needs implements, in a callback or in the module's class."""
    known = (LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer)
    owners = [(each, Callback) for each in callbacks_of(trainer, Callback) if not isinstance(each, known)]
    return [
        f"{type(owner).__name__}.{hook}"
        for owner, base in [*owners, (trainer.lightning_module, LightningModule)]
        for hook in hooks
        if is_overridden(hook, owner, base) and not getattr(owner, hook).__module__.startswith("lit_rl.")
    ]


def fetched_in_full_precision[T](batches: Iterator[T], trainer: Trainer, dtype: torch.dtype) -> Iterator[T]:
    """Lightning's precision covers the whole step, and so would reach environments that compute in torch."""
    return batches if trainer.precision == "32-true" else iter(partial(_fetch, batches, trainer, dtype), None)


def _fetch[T](batches: Iterator[T], trainer: Trainer, dtype: torch.dtype) -> T:
    in_step = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.autocast(trainer.strategy.root_device.type, enabled=False):
            return next(batches)
    finally:
        torch.set_default_dtype(in_step)
