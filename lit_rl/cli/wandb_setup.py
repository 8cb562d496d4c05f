"""Setting W&B up so that it writes into the run folder, never prompts, and uploads only what is asked for."""

import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.loggers import WandbLogger

from lit_rl.errors import ConfigError
from lit_rl.redaction import scrub_command

log = logging.getLogger("lit_rl")


def configure(logger: Namespace, run_dir: Path, run_id: str | None) -> None:
    """Fill in what the user has left open in a WandbLogger's config."""
    import wandb

    args: Any = logger.init_args
    args.project = args.project or os.environ.get("WANDB_PROJECT", "lit_rl")
    args.name = args.name or os.environ.get("WANDB_NAME", run_dir.resolve().name)
    args.id = args.id or run_id
    # Through the environment as well, because W&B prints before it reads a run's settings.
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_CONSOLE", "off")  # or it records every redraw of the progress bar
    os.environ.setdefault("WANDB_SAVE_CODE", "false")

    args.mode = "offline" if args.offline else args.mode or wandb.setup().settings.mode  # which obeys WANDB_MODE
    if args.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
        args.mode = "offline"
    args.offline = False  # which Lightning refuses beside `log_model`, though W&B syncs artifacts too
    # Offline, the same id is enough to continue a run: `wandb sync` joins the parts.
    if args.resume is None and args.mode == "online":
        args.resume = "allow"


def start(logger: WandbLogger) -> None:
    from wandb.errors import Error

    command, sys.argv = sys.argv, scrub_command(sys.argv)  # W&B records it, and ddp starts its other ranks by it.
    try:
        run = logger.experiment
    except Error as error:
        raise ConfigError(
            f"W&B could not start: {error} To train without its server, set WANDB_MODE=offline."
        ) from error
    finally:
        sys.argv = command
    if run.offline:
        log.info("W&B is offline. To upload: wandb sync %s", shlex.quote(os.path.relpath(Path(run.dir).parent)))
    elif not run.disabled:
        log.info("W&B run: %s", run.url)


def is_wandb(logger: Any) -> bool:
    """Whether a logger's config names Lightning's WandbLogger."""
    return logger["class_path"] == "lightning.pytorch.loggers.WandbLogger"
