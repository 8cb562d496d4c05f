"""How many updates go into one Lightning step.

A Lightning step costs more than a small network's update, so one step runs many updates. It ends whenever a callback
or a limit could tell the difference.
"""

import math
from types import SimpleNamespace
from typing import Any, cast

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint

from lit_rl.core.trainer.loop import BATCH_HOOKS, callbacks_of, user_hooks
from lit_rl.data.clock import Clock

# The longest that progress bars, `max_time` and signals are kept waiting. It never affects what is learned.
STEP_SECONDS = 0.1


class StepLimiter:
    """Decides after each update whether the Lightning step must end."""

    def __init__(self, trainer: Any, clock: Clock) -> None:
        self.trainer, self.clock, self.epoch_loop = trainer, clock, trainer.fit_loop.epoch_loop
        self.max_steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        # Lightning counts both batches and steps against a limit such as `fast_dev_run`'s, so they must be one.
        self.batches_limited = math.isfinite(trainer.num_training_batches)
        self.one_update = self.batches_limited or bool(user_hooks(trainer, (*BATCH_HOOKS, "training_step")))
        self.checkpoints: list[ModelCheckpoint] = callbacks_of(trainer, ModelCheckpoint)
        self.save_periods = [each._every_n_train_steps for each in self.checkpoints if each._every_n_train_steps]
        self.monitors_rates = bool(callbacks_of(trainer, LearningRateMonitor))
        self.first_step = trainer.global_step

    def begin(self) -> None:
        self.clock.deadline = math.inf if self.batches_limited else self.clock.now() + STEP_SECONDS
        self.first_step = self.epoch_loop.global_step
        # Of every `log_every_n_steps`-th batch, `self.log` needs the end, and LearningRateMonitor the start.
        self.log_offsets = [1] * bool(self.trainer._results) + [2] * self.monitors_rates

    def go_on(self) -> bool:
        epoch_loop = self.epoch_loop
        if self.one_update or self.clock.must_pause():
            return False
        limited = self.max_steps < math.inf or self.save_periods
        if limited and (epoch_loop.global_step >= self.max_steps or any(map(self._passed, self.save_periods))):
            return False
        for offset in self.log_offsets:
            if (period := self.trainer.log_every_n_steps) and (epoch_loop._batches_that_stepped + offset) % period == 0:
                return False
        epoch_loop._batches_that_stepped += 1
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
