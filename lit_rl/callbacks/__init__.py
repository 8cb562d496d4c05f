"""What the command line adds to a Trainer. Each part also works in a Trainer of your own."""

from lit_rl.callbacks.checkpoints import RunCheckpoints
from lit_rl.callbacks.metrics_file import MetricsFile
from lit_rl.callbacks.progress import EnvStepProgressBar
from lit_rl.callbacks.summary import RunSummary
from lit_rl.callbacks.wandb_run import WandbRun

__all__ = ["EnvStepProgressBar", "MetricsFile", "RunCheckpoints", "RunSummary", "WandbRun"]
