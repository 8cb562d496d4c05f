"""What a W&B run needs beyond Lightning's WandbLogger."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks.summary import summarize


class WandbRun(Callback):
    """Plots metrics against `env_steps`, fills in the summary, finishes the run, and keeps its id in checkpoints.

    Args:
        logger: The Trainer's W&B logger.
        config: More for the run's config, which already has the model's settings.
    """

    worker_zero_only = True

    def __init__(self, logger: WandbLogger, config: Mapping[str, Any] | None = None) -> None:
        self.logger, self.config = logger, dict(config or {})
        self._run: Any = None
        self._id: str | None = None
        self._training = False

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._run = self.logger.experiment
        self._id = self._run.id
        self._run.define_metric("env_steps")
        self._run.define_metric("*", step_metric="env_steps", step_sync=True, overwrite=True)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._training = True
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
            run.finish(exit_code=exit_code)
