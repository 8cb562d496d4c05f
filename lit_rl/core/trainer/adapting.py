"""Refusing the Trainer's settings that do not apply to RL, and changing those of its defaults that do not suit it."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lit_rl.core.peers import kind_of_peers
from lit_rl.core.trainer.checkpoint_io import CheckpointFiles
from lit_rl.core.trainer.loop import callbacks_of
from lit_rl.utils.errors import ConfigError, did_you_mean

EPISODE_METRICS = ("episode/return", "episode/length", "episode/return_mean_100")
METRICS = (*EPISODE_METRICS, "eval/return", "eval/return_std", "eval/length")


def adapt(trainer: Trainer) -> None:
    """Prepare a Trainer for a run that `total_steps` ends."""
    several_ranks = kind_of_peers(trainer).in_lockstep and trainer.num_devices * trainer.num_nodes > 1
    _refuse_unsupported(trainer, several_ranks)
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1
    if trainer.num_sanity_val_steps == 2:  # Lightning's default would play a whole evaluation with untrained weights.
        trainer.num_sanity_val_steps = 0
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = CheckpointFiles()
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if several_ranks and isinstance(cluster, SLURMEnvironment):
        cluster.auto_requeue = False  # Its signal handler would save wherever each rank happens to be.
    for stopper in callbacks_of(trainer, EarlyStopping):
        if stopper.monitor in EPISODE_METRICS:
            stopper.strict = False  # An epoch may end before the first episode does.


def _refuse_unsupported(trainer: Any, several_ranks: bool) -> None:
    if trainer.precision not in ("32-true", "64-true", "16-mixed", "bf16-mixed"):
        raise ConfigError(f"precision must be 32, 64, bf16-mixed or 16-mixed, but is {trainer.precision}.")
    for watcher in (*callbacks_of(trainer, EarlyStopping), *callbacks_of(trainer, ModelCheckpoint)):
        if watcher.monitor not in (None, *METRICS) and (hint := did_you_mean(watcher.monitor, METRICS, cutoff=0.9)):
            raise ConfigError(f"{type(watcher).__name__} monitors {watcher.monitor}, which is not a metric.{hint}")
        if watcher.monitor in ("eval/return", "episode/return", "episode/return_mean_100") and watcher.mode == "min":
            raise ConfigError(f"{type(watcher).__name__} would look for the lowest {watcher.monitor}. Set mode to max.")
    if several_ranks and any(each.save_on_exception for each in callbacks_of(trainer, ModelCheckpoint)):
        raise ConfigError(
            "Under ddp all ranks must save together, which save_on_exception does not ensure. Turn it off."
        )
    for finder in (*callbacks_of(trainer, BatchSizeFinder), *callbacks_of(trainer, LearningRateFinder)):
        raise ConfigError(
            f"{type(finder).__name__} does not apply here: it judges a setting by memory or by the loss, and neither "
            "says how well an agent learns. Compare the returns of whole runs."
        )
    # Lightning refuses the next two under manual optimization, with advice that does not fit here.
    if trainer.gradient_clip_val:
        raise ConfigError("Clip with the model's max_grad_norm or max_grad_value, not the Trainer's gradient_clip_val.")
    if trainer.accumulate_grad_batches != 1:
        raise ConfigError("The Trainer's accumulate_grad_batches does not apply here. Give the model a larger batch.")
    if trainer.limit_train_batches == 0:
        raise ConfigError("limit_train_batches is 0, so nothing would be learned. To only evaluate, call validate.")
    if trainer.val_check_interval != 1.0 or type(trainer.val_check_interval) is int:
        raise ConfigError("Set the steps between evaluations with the model's eval_interval, not val_check_interval.")
