"""What the checkpoint callback of a stock Trainer does in RL."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rl.core.saving import checkpoint
from lit_rl.core.saving.compatibility import require_compatible
from lit_rl.core.trainer import loop
from lit_rl.utils.errors import ConfigError


def default_checkpoint(trainer: Any) -> ModelCheckpoint | None:
    """The callback that Lightning added by itself. Only the start of a Trainer's first stage can tell."""
    if getattr(trainer._callback_connector, "_pending_litmodels_tip", False) and not trainer.fast_dev_run:
        for callback in loop.callbacks_of(trainer, ModelCheckpoint)[-1:]:
            if type(callback) is ModelCheckpoint and callback.monitor is None:
                return callback
    return None


def keep_best_and_last(callback: ModelCheckpoint) -> None:
    """Change the callback's class in place, since the user may already hold `trainer.checkpoint_callback`."""
    callback.__class__, callback.save_last = BestAndLast, True


class BestAndLast(ModelCheckpoint):
    """`best_model_path` has the policy of the `BestScore`, and `last_model_path` has the latest epoch.

    `monitor` would keep the first of equals, and would save the last checkpoint only along with a new best.
    """

    @property
    def state_key(self) -> str:
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._first_evaluation = True
        if trainer.ckpt_path is None and not module.env_steps:
            self.best_model_path = ""

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if loop.just_evaluated(module):
            if self._first_evaluation:
                self._first_evaluation = False
                if self.best_model_path == self.last_model_path:  # which stood in while nothing was evaluated
                    self.best_model_path = ""
                module.reporter.compare_with(*loop.from_first_rank(trainer, self._rescore, module))
            if module.reporter.latest_is_best:
                self._save_none_monitor_checkpoint(trainer, self._monitor_candidates(trainer))
            self.best_model_score = torch.tensor(module.reporter.best.score, dtype=torch.float64)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
        if not (module.reporter.best and self.best_model_path):
            self.best_model_path = self.last_model_path

    def _rescore(self, module: Any) -> tuple[float, int]:
        """Evaluate the best checkpoint of an earlier fit again, since the environment may have changed."""
        with suppress(ConfigError):  # There is none, or it no longer fits.
            saved = checkpoint.read(Path(self.best_model_path))
            require_compatible(module, saved)
            return module.score(saved["state_dict"]), saved[checkpoint.KEY]["env_steps"]
        return -math.inf, 0
