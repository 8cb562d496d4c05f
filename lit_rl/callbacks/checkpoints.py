"""The checkpoints of a run folder."""

import copy
import math
import shutil
import time
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_rl.core import settings
from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint, private_config
from lit_rl.core.saving.compatibility import has_changed, require_compatible
from lit_rl.core.trainer import loop
from lit_rl.core.trainer.checkpoint_io import CheckpointFiles
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.files import owning
from lit_rl.utils.specs import class_path

SAVES_PER_RUN = 10
SAVE_SECONDS = 270  # which leaves time to write within five minutes
TASK_SETTINGS = (*settings.TASK, "eval_env", "eval_env_kwargs", "eval_wrappers", "eval_max_steps")
TEST_SETTINGS = ("test_env_kwargs", "test_episodes", "eval_num_envs")


class RunCheckpoints(Checkpoint):
    """Keeps `checkpoints/last.ckpt` and `checkpoints/best.ckpt` in a run folder, and other processes out of it.

    The last is written at each tenth of `total_steps`, every five minutes, at the end, and when the run is interrupted
    or fails. The best holds the weights of the run's `BestScore`.
    """

    def __init__(self, run_dir: str | PathLike[str]) -> None:
        self.folder = Path(run_dir).expanduser().absolute()
        self.last, self.best = self.folder / checkpoint.LAST, self.folder / checkpoint.BEST
        self.best_model_path = self.last_model_path = ""  # as ModelCheckpoint has them
        self._held = ExitStack()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        files = trainer.strategy.checkpoint_io
        self._files = files if isinstance(files, CheckpointFiles) else None
        if not trainer.is_global_zero:
            return
        self._held.enter_context(owning(self.folder))
        if module.env_steps == 0 and trainer.ckpt_path is None and (self.last.exists() or self.best.exists()):
            raise ConfigError(
                f"{self.last.parent} belongs to another run. Resume that with ckpt_path, or pick a new folder."
            )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            private_config.keep(self.folder, class_path(type(module)), module.private_settings)
        self._first_evaluation = True
        self._started = module.env_steps, module.updates
        self._plan(module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        due = any(module.peers.gather(time.monotonic() >= self._due_time))
        if self._files and self._files.writing and self._files.writing.done():
            self._files.wait()  # so that a failed save is an error now
        if due or module.env_steps >= module.clock.pause_at:
            self._save_last(trainer, module, background=module.dataset.large)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not loop.just_evaluated(module):
            return
        if self._first_evaluation:
            self._first_evaluation = False
            module.reporter.compare_with(*loop.from_first_rank(trainer, self._rescore, module))
        if module.reporter.latest_is_best:
            trainer.save_checkpoint(self.best, weights_only=True)
        self.best_model_path = str(self.best)

    def save_finished(self, trainer: Trainer, module: Any) -> None:
        if (module.env_steps, module.updates) != self._started or trainer.ckpt_path is None:
            self._save_last(trainer, module)

    def save_interrupted(self, trainer: Trainer, module: RLModule) -> None:
        self._save_last(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._held.close()

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._held.close()

    def _rescore(self, module: RLModule) -> tuple[float, int]:
        """Evaluate the best checkpoint of an earlier fit again, since the environment's code may have changed."""
        if not self.best.exists():
            return -math.inf, 0
        kept = self.best.with_stem(f"best-before-{self._started[0]}")
        try:
            saved = checkpoint.read(self.best)
            require_compatible(module, saved)
        except ConfigError as error:
            log.warning("%s It is now %s.", error, self.best.rename(kept).name)
            return -math.inf, 0
        saved, score = copy.deepcopy(saved), module.score(saved["state_dict"])  # The copy lets go of the file.
        if has_changed(module, saved, TASK_SETTINGS):
            shutil.copyfile(self.best, kept)
            log.warning("%s was the best in another environment. A copy of it is kept as %s.", self.best, kept.name)
            saved["hyper_parameters"] = dict(module.hparams)
        saved["hyper_parameters"] |= {name: module.hparams[name] for name in TEST_SETTINGS}
        saved[checkpoint.KEY]["eval_return"] = score
        CheckpointFiles().save_checkpoint(saved, self.best)
        return score, saved[checkpoint.KEY]["env_steps"]

    def _save_last(self, trainer: Trainer, module: RLModule, background: bool = False) -> None:
        self._plan(module)
        self.last_model_path = str(self.last)
        if self._files is not None:
            self._files.wait()  # An earlier save may still be writing the same file.
        if self._files is not None and background:
            trainer.save_checkpoint(self.last, weights_only=False, storage_options="background")
            module.dataset.protect_during_save(self._files.writing)
        else:
            trainer.save_checkpoint(self.last, weights_only=False)

    def _plan(self, module: RLModule) -> None:
        tenths = module.env_steps * SAVES_PER_RUN // module.total_steps + 1
        # The end saves anyway.
        due = math.ceil(tenths * module.total_steps / SAVES_PER_RUN) if tenths < SAVES_PER_RUN else math.inf
        module.clock.pause_at, self._due_time = due, time.monotonic() + SAVE_SECONDS
