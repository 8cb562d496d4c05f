"""Callbacks and a logger for any Trainer. The command line adds all but the videos itself."""

from lit_rl.callbacks.checkpoints import RunCheckpoints
from lit_rl.callbacks.metrics_file import MetricsFile
from lit_rl.callbacks.summary import RunSummary
from lit_rl.callbacks.videos import EvaluationVideos
from lit_rl.callbacks.wandb_run import WandbRun
from lit_rl.core.trainer.progress import EnvStepProgressBar

__all__ = ["EnvStepProgressBar", "EvaluationVideos", "MetricsFile", "RunCheckpoints", "RunSummary", "WandbRun"]
