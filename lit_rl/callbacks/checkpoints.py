"""The checkpoints of a run folder."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_rl.core import checkpoint, loop
from lit_rl.core.checkpoint_io import CheckpointFiles
from lit_rl.core.module import RLModule
from lit_rl.core.ranks import rank_count
from lit_rl.errors import ConfigError, NotFiniteError, SaveError
from lit_rl.files import owning

log = logging.getLogger("lit_rl")

SAVES_PER_RUN = 10
SAVE_SECONDS = 270  # which leaves time to write within five minutes
TASK_SETTINGS = ("env", "env_kwargs", "wrappers", "eval_max_steps")


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        if signal.getsignal(number) is handler or number == signal.SIGINT:  # Lightning may have put SIGTERM's back.
            signal.signal(number, before)


class RunCheckpoints(Checkpoint):
    """Keeps `checkpoints/last.ckpt` and `checkpoints/best.ckpt` in a run folder, and other processes out of it.

    The last is written at each tenth of `total_steps`, every five minutes, at the end, and when the run is interrupted
    or fails. The best holds the weights with the highest `eval/return`, the latest of equals.

    Under ddp all ranks save together, so a signal to any of them is noted until they next meet, and a failure saves
    nothing.
    """

    def __init__(self, run_dir: str | PathLike[str]) -> None:
        self.folder = Path(run_dir)
        self.last, self.best = self.folder / checkpoint.LAST, self.folder / checkpoint.BEST
        self._training, self._signal = False, 0
        self._held = ExitStack()
        self._failed_save: SaveError | None = None

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        self._held.enter_context(owning(self.folder))
        if module.env_steps == 0 and trainer.ckpt_path is None and (self.last.exists() or self.best.exists()):
            raise ConfigError(
                f"{self.last.parent} belongs to another run. Resume that with ckpt_path, or pick a new folder."
            )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._training, self._signal = True, 0
        files = trainer.strategy.checkpoint_io
        self._files = files if isinstance(files, CheckpointFiles) else None
        self._best_return = trainer.strategy.broadcast(self._read_best(module) if trainer.is_global_zero else 0.0)
        self._plan(module)
        alone = rank_count(trainer) == 1
        if alone:
            self._held.enter_context(loop.first_on_failure(trainer, partial(self._rescue, trainer, module)))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT,) if alone else (signal.SIGINT, signal.SIGTERM):
                self._held.enter_context(_handling(number, lambda number, _: self._note(number, module, alone)))

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        signals, due = zip(*module.dataset.gather((self._signal, time.monotonic() >= self._due_time)), strict=True)
        if any(signals):
            self._save_last(trainer, module)
            self._training = False
            if signal.SIGTERM in signals:
                loop.stop_as_on_sigterm(trainer)
            raise KeyboardInterrupt
        if self._files and self._files.writing and self._files.writing.done():
            self._files.wait()  # so that a failed save is an error now
        if module.env_steps >= module.dataset.pause_at or any(due):
            self._save_last(trainer, module, background=module.dataset.large)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if module.reporter.just_evaluated and module.reporter.latest["eval/return"] >= self._best_return:
            self._best_return = module.reporter.latest["eval/return"]
            trainer.save_checkpoint(self.best, weights_only=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._training = False
        self._save_last(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._held.close()
        error, self._failed_save = self._failed_save, None
        if error is not None:
            raise error

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._held.close()

    def _rescue(self, trainer: Trainer, module: RLModule, exception: BaseException) -> None:
        # A second Ctrl-C may have landed in the middle of an update.
        whole = not isinstance(exception, KeyboardInterrupt) or module.waiting_on_envs
        training, self._training = self._training, False
        try:
            if training and whole and not isinstance(exception, SaveError):
                self._save_last(trainer, module)
        except NotFiniteError:
            pass
        except SaveError as error:
            self._failed_save = error  # raised once the other callbacks have tidied up

    def _note(self, number: int, module: RLModule, alone: bool) -> None:
        """Let the update finish, so that what is saved is whole. A second Ctrl-C stops at once."""
        again, self._signal = self._signal == number == signal.SIGINT, number
        if again or (alone and module.evaluating):
            raise KeyboardInterrupt

    def _read_best(self, module: RLModule) -> float:
        """From the file itself: after a crash it can be newer than the checkpoint that the run resumes from."""
        if not self.best.exists():
            return -math.inf
        try:
            saved = checkpoint.read(self.best)
            if all(saved["hyper_parameters"].get(name) == module.hparams.get(name) for name in TASK_SETTINGS):
                return saved[checkpoint.KEY]["eval_return"]
            reason = "was scored on another environment"
        except ConfigError:
            reason = "cannot be read"
        kept = self.best.rename(self.best.with_stem(f"best-before-{module.env_steps}"))
        log.warning("%s %s, so it is now %s.", self.best, reason, kept.name)
        return -math.inf

    def _save_last(self, trainer: Trainer, module: RLModule, background: bool = False) -> None:
        self._plan(module)
        if self._files is not None:
            self._files.wait()  # An earlier save may still be writing the same file.
        if self._files is not None and background:
            trainer.save_checkpoint(self.last, weights_only=False, storage_options="background")
            module.dataset.hold_for(self._files.writing)
        else:
            trainer.save_checkpoint(self.last, weights_only=False)

    def _plan(self, module: RLModule) -> None:
        tenths = module.env_steps * SAVES_PER_RUN // module.total_steps + 1
        # The end saves anyway.
        due = math.ceil(tenths * module.total_steps / SAVES_PER_RUN) if tenths < SAVES_PER_RUN else math.inf
        module.dataset.pause_at, self._due_time = due, time.monotonic() + SAVE_SECONDS
