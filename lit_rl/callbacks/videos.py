"""Videos of a policy as it learns."""

from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks.checkpoints import RunCheckpoints
from lit_rl.callbacks.metrics_file import MetricsFile
from lit_rl.deploy.playback import film, filming_env
from lit_rl.deploy.policy import Policy
from lit_rl.utils import checks
from lit_rl.utils.seeds import globals_kept


class EvaluationVideos(Callback):
    """Films evaluation episodes to `<env_steps>.mp4`, and sends them to W&B as `eval/video`. Needs the `video` extra.

    Args:
        folder: Where the files go. By default `videos` in the run folder, or else in the Trainer's `log_dir`.
        episodes: How many each video shows.
        every: Film at one in so many evaluations, and at the last.
    """

    worker_zero_only = True

    def __init__(self, folder: str | PathLike[str] | None = None, episodes: int = 1, every: int = 1) -> None:
        self.folder = folder and Path(folder).absolute()  # An environment may change the working folder.
        self.episodes, self.every = checks.count("episodes", episodes), checks.count("every", every)
        self._filmed_at = -1

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        runs = [each.folder for each in trainer.checkpoint_callbacks if isinstance(each, RunCheckpoints)]
        runs += [each.path.parent for each in trainer.loggers if isinstance(each, MetricsFile)]
        log_dir = trainer.log_dir or "."  # which all ranks must ask for together
        self._folder = Path(self.folder or Path(runs[0] if runs else log_dir, "videos"))
        with globals_kept():
            filming_env(module).close()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if (trainer.current_epoch + 1) % self.every == 0:
            self._film(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._film(trainer, module)

    def _film(self, trainer: Trainer, module: Any) -> None:
        if not trainer.is_global_zero or module.env_steps == self._filmed_at:
            return
        self._filmed_at = module.env_steps
        path = self._folder / f"{module.env_steps:09}.mp4"
        film(Policy(module), path, module.evaluation_seed(), self.episodes)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                import wandb

                with globals_kept():
                    video = wandb.Video(str(path), format="mp4")
                    logger.experiment.log({"eval/video": video, "env_steps": module.env_steps})
