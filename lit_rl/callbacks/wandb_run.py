"""What a W&B run needs beyond Lightning's WandbLogger."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks.summary import summarize
from lit_rl.core import checkpoint


class WandbRun(Callback):
    """Plots metrics against `env_steps`, fills in the summary, finishes the run, and keeps its id in checkpoints.

    Args:
        logger: The Trainer's W&B logger.
        config: More for the run's config, which already has the model's settings.
        run_dir: A run folder. If the logger has `log_model` set, its policy becomes an artifact as the run ends, and
            with `all` so does `last.ckpt`, replay included.
    """

    worker_zero_only = True

    def __init__(
        self, logger: WandbLogger, config: Mapping[str, Any] | None = None, run_dir: str | PathLike[str] | None = None
    ) -> None:
        self.logger, self.config, self.run_dir = logger, dict(config or {}), run_dir
        self._run: Any = None
        self._id: str | None = None
        self._training = False

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        self._run = self.logger.experiment
        self._id = self._run.id
        self._run.define_metric("env_steps")
        self._run.define_metric("*", step_metric="env_steps", step_sync=True, overwrite=True)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._training = trainer.is_global_zero
        if self._training:
            self._run.config.update({"algorithm": type(module).__name__, **self.config}, allow_val_change=True)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._finish(module, exit_code=0)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._finish(module, exit_code=1)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def _finish(self, module: Any, exit_code: int) -> None:
        run, self._run = self._run, None
        if run is not None:
            if self._training:
                run.summary.update(summarize(module))
                self._upload(run, module.env_steps)
            run.finish(exit_code=exit_code)

    def _upload(self, run: Any, env_steps: int) -> None:
        import wandb

        wanted = self.logger._log_model
        if not wanted or self.run_dir is None:
            return
        saved = [name for name in (checkpoint.BEST, checkpoint.LAST) if Path(self.run_dir, name).is_file()]
        # Laid out as a run folder, so that a download goes straight to `load_policy` or `--resume`.
        artifact = wandb.Artifact(f"model-{run.id}", type="model", metadata={"env_steps": env_steps})
        for name in [*(saved if wanted == "all" else saved[:1]), Path(checkpoint.CONFIG)]:
            if Path(self.run_dir, name).is_file():
                artifact.add_file(str(Path(self.run_dir, name)), name.as_posix())
        run.log_artifact(artifact)
