"""Videos of a policy as it learns."""

from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_rl import checks
from lit_rl.core.playback import film, filming_env
from lit_rl.core.policy import Policy
from lit_rl.seeds import globals_kept


class EvaluationVideos(Callback):
    """Films evaluation episodes to `<env_steps>.mp4`, and sends them to W&B as `eval/video`. Needs the `video` extra.

    Args:
        folder: Where the files go. `videos` in the run folder by default.
        episodes: How many each video shows.
        every: Film at one in so many evaluations, and at the last.
    """

    worker_zero_only = True

    def __init__(self, folder: str | PathLike[str] | None = None, episodes: int = 1, every: int = 1) -> None:
        self.folder = folder
        self.episodes, self.every = checks.count("episodes", episodes), checks.count("every", every)
        self._filmed_at = -1

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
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
        path = Path(self.folder or Path(trainer.default_root_dir, "videos"), f"{module.env_steps:09}.mp4")
        film(Policy(module), path, module.evaluation_seed(), self.episodes)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                import wandb

                with globals_kept():
                    video = wandb.Video(str(path), format="mp4")
                    logger.experiment.log({"eval/video": video, "env_steps": module.env_steps})
