"""What a W&B run needs beyond Lightning's WandbLogger."""

import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks.summary import summarize
from lit_rl.core.saving import checkpoint
from lit_rl.core.trainer import wandb_logger
from lit_rl.utils.redaction import hide
from lit_rl.utils.specs import to_plain


def is_copy(folder: Path, state: Mapping[str, Any]) -> bool:
    """Whether a run folder is a copy of the one in which a WandbRun saved `state`, and not that folder, even moved."""
    was, now = state.get("folder"), _identify(folder)
    if was is None or was["path"] == now["path"]:
        return False
    return was["inode"] != now["inode"] if was["device"] == now["device"] else os.path.exists(was["path"])


def _identify(folder: Path) -> dict[str, Any]:
    status = folder.stat()
    return {"path": str(folder.resolve()), "device": status.st_dev, "inode": status.st_ino}


class WandbRun(Callback):
    """Plots metrics against `env_steps`, fills in the summary, finishes the run, and keeps its id in checkpoints.

    Args:
        logger: The Trainer's W&B logger.
        config: More for the run's config, which already has the model's settings. What may be a secret is withheld.
        run_dir: A run folder. If the logger has `log_model` set, its policy becomes an artifact as the run ends, and
            with `all` so does `last.ckpt`, replay included.
        public_config: The text of the artifact's `config.yaml`. The run folder's own is private.
    """

    worker_zero_only = True

    def __init__(
        self,
        logger: WandbLogger,
        config: Mapping[str, Any] | None = None,
        run_dir: str | PathLike[str] | None = None,
        public_config: str | None = None,
    ) -> None:
        self.logger, self.config, self.public_config = logger, hide(to_plain(config or {})), public_config
        self.run_dir = None if run_dir is None else Path(run_dir).absolute()
        self._run: Any = None
        self._state: dict[str, Any] = {"id": None}
        self._training, self._log_model = False, wandb_logger.log_model(logger)
        self._finished: tuple[str, int] | None = None  # the id and the rows of the run that an earlier stage ended

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        if self._finished is not None:
            wandb_logger.reopen(self.logger, self._finished[0])
            wandb_logger.set_log_model(self.logger, self._log_model)
        self._run = wandb_logger.start(self.logger)
        if self._finished is not None:
            self._skip_to(self._finished[1])
        self._run.define_metric("env_steps")
        self._run.define_metric("*", step_metric="env_steps", step_sync=True, overwrite=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._training, run = trainer.is_global_zero, self._run
        if not self._training or run.disabled:  # Checkpoints go on naming the run that this one would continue.
            return
        run.config.update({"algorithm": type(module).__name__, **self.config}, allow_val_change=True)
        rows = self._state.get("rows", 0) if self._state["id"] == run.id else 0
        if branch := run.settings.fork_from or run.settings.resume_from:
            rows = int(branch.value) + 1
        self._skip_to(rows)
        self._state = {"id": run.id, "project": run.project, "entity": run.entity, "name": run.name}
        if self.run_dir is not None and self.run_dir.is_dir():
            self._state["folder"] = _identify(self.run_dir)

    def _skip_to(self, rows: int) -> None:
        """Offline, W&B does not know how many rows the run has."""
        if rows > self._rows() and self._run.settings.mode != "shared":
            self._run.log({}, step=rows, commit=False)

    def _rows(self) -> int:
        return self._run._local_step  # `step` would ask W&B's process, which a signal may have ended.

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self._run is not None:
            self.logger.finalize("success")  # It uploads ModelCheckpoint's files, and Lightning calls it after this.
        self._finish(module, exit_code=0)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._finish(module, exit_code=1)

    def state_dict(self) -> dict[str, Any]:
        if self._run is not None and self._training and not self._run.disabled:
            self._state["rows"] = self._rows()
        return dict(self._state)

    def _finish(self, module: Any, exit_code: int) -> None:
        self.state_dict()  # for checkpoints that are still to come
        if self._run is not None:
            self._finished = None if self._run.disabled else (self._run.id, self._rows())
            run, self._run, training, self._training = self._run, None, self._training, False
            if training:
                run.summary.update(summarize(module))
                self._upload(run, module.env_steps)
            run.finish(exit_code=exit_code)
            wandb_logger.set_log_model(self.logger, False)  # A finished run would refuse checkpoints with an error.

    def _upload(self, run: Any, env_steps: int) -> None:
        import wandb

        wanted = self._log_model
        if not wanted or self.run_dir is None:
            return
        saved = [name for name in (checkpoint.BEST, checkpoint.LAST) if (self.run_dir / name).is_file()]
        # Laid out as a run folder, so that a download goes straight to `load_policy` or `--resume`.
        artifact = wandb.Artifact(f"model-{run.id}", type="model", metadata={"env_steps": env_steps})
        for name in saved if wanted == "all" else saved[:1]:
            artifact.add_file(str(self.run_dir / name), name.as_posix())
        if self.public_config is not None:
            with artifact.new_file(checkpoint.CONFIG, "w", encoding="utf-8") as file:
                file.write(self.public_config)
        run.log_artifact(artifact)
