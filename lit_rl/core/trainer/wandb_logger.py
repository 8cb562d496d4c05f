"""What lit_rl needs of Lightning's WandbLogger, in private names."""

from typing import Any

from lightning.pytorch.loggers import WandbLogger

from lit_rl.utils.redaction import command_scrubbed


def start(logger: WandbLogger) -> Any:
    """The logger's run. W&B records the command line as it starts, and that may hold a secret."""
    with command_scrubbed():
        return logger.experiment


def reopen(logger: WandbLogger, run_id: str) -> None:
    """Let the logger go on with its finished run."""
    logger._experiment = None
    logger._wandb_init |= {"id": run_id, "resume": "allow", "resume_from": None, "fork_from": None}


def log_model(logger: WandbLogger) -> bool | str:
    return logger._log_model


def set_log_model(logger: WandbLogger, setting: Any) -> None:
    logger._log_model = setting
