"""The checkpoints of a run folder."""

import math
import signal
import threading
import time
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_rl.core import checkpoint
from lit_rl.core.module import RLModule
from lit_rl.errors import ConfigError, NotFiniteError
from lit_rl.files import replacing

SAVES_PER_RUN = 10
SAVE_SECONDS = 300


class RunCheckpoints(Checkpoint):
    """Keeps `checkpoints/last.ckpt` and `checkpoints/best.ckpt` in a run folder.

    The last is written at each tenth of `total_steps`, every five minutes, at the end, and when the run is interrupted
    or fails. The best holds the weights with the highest `eval/return`, the latest of equals.
    """

    def __init__(self, run_dir: str | PathLike[str]) -> None:
        self.last, self.best = Path(run_dir, checkpoint.LAST), Path(run_dir, checkpoint.BEST)
        self._training = self._interrupted = False
        self._sigint_handler: Any = None

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if module.env_steps == 0 and trainer.ckpt_path is None and (self.last.exists() or self.best.exists()):
            raise ConfigError(
                f"{self.last.parent} belongs to another run. Resume that with ckpt_path, or pick a new folder."
            )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._training, self._interrupted = True, False
        self._mark(module)
        # From the file itself: after a crash it can be newer than the checkpoint that the run resumes from.
        self._best_return = (
            checkpoint.read(self.best)[checkpoint.KEY]["eval_return"] if self.best.exists() else -math.inf
        )
        if threading.current_thread() is threading.main_thread():
            self._sigint_handler = signal.signal(signal.SIGINT, self._defer_interrupt)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self._interrupted:
            self._save_last(trainer, module)
            raise KeyboardInterrupt
        if module.env_steps >= self._due_steps or time.monotonic() >= self._due_time:
            self._save_last(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if module.reporter.just_evaluated and module.reporter.latest["eval/return"] >= self._best_return:
            self._best_return = module.reporter.latest["eval/return"]
            with replacing(self.best) as path:
                trainer.save_checkpoint(path, weights_only=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._stop()
        self._save_last(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # A KeyboardInterrupt has saved already, or is the second, which may have landed in the middle of an update.
        if self._training and not isinstance(exception, KeyboardInterrupt):
            with suppress(NotFiniteError):
                self._save_last(trainer, module)
        self._stop()

    def _defer_interrupt(self, *_: Any) -> None:
        """Let the update finish, so that what is saved is whole. A second Ctrl-C stops at once."""
        if self._interrupted:
            raise KeyboardInterrupt
        self._interrupted = True

    def _stop(self) -> None:
        self._training = False
        if self._sigint_handler is not None:
            signal.signal(signal.SIGINT, self._sigint_handler)
            self._sigint_handler = None

    def _save_last(self, trainer: Trainer, module: RLModule) -> None:
        with replacing(self.last) as path:
            trainer.save_checkpoint(path, weights_only=False)
        self._mark(module)

    def _mark(self, module: RLModule) -> None:
        interval = math.ceil(module.total_steps / SAVES_PER_RUN)
        due_steps = (module.env_steps // interval + 1) * interval
        self._due_steps = due_steps if due_steps < module.total_steps else math.inf  # The end saves anyway.
        self._due_time = time.monotonic() + SAVE_SECONDS
