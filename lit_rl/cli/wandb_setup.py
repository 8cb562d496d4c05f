"""Sets W&B up so that it writes into the run folder, never prompts, and uploads only what is asked for."""

import logging
import os
import secrets
import shlex
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks.wandb_run import is_copy
from lit_rl.core.trainer import wandb_logger
from lit_rl.utils.errors import ConfigError, log

WANDB = "lightning.pytorch.loggers.WandbLogger"
BRANCHES = ("fork_from", "resume_from")


def continue_run(logger: Namespace, run_dir: Path, saved: dict[str, Any], before: list[Any]) -> None:
    """Make a WandbLogger's config continue a run. `saved` is its WandbRun state, and `before` its old loggers."""
    args: Any = logger.init_args
    old = next((spec.get("init_args") or {} for spec in before if is_wandb(spec)), {})
    for name in ("id", "version", "resume", *BRANCHES):  # These apply only when a run starts.
        if args.get(name) == old.get(name):
            args[name] = None
    args.project, args.entity = args.project or saved.get("project"), args.entity or saved.get("entity")
    if is_copy(run_dir, saved):
        args.id = args.id or secrets.token_hex(4)  # Otherwise WANDB_RUN_ID could give the copy the same id.
    elif not args.fork_from:
        args.id, args.name = args.id or saved["id"], args.name or saved.get("name")


def configure(logger: Namespace, run_dir: Path) -> None:
    """Fill in what the user has left open in a WandbLogger's config."""
    import wandb

    args: Any = logger.init_args
    args.project = args.project or os.environ.get("WANDB_PROJECT", "lit_rl")
    args.name = args.name or os.environ.get("WANDB_NAME", run_dir.resolve().name)
    # These are environment variables, because W&B prints before it reads a run's settings.
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_CONSOLE", "off")  # Otherwise it records every redraw of the progress bar.
    os.environ.setdefault("WANDB_SAVE_CODE", "false")
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # W&B shuts it down twice, and it warns of that.

    args.mode = "offline" if args.offline else args.mode or wandb.setup().settings.mode  # which obeys WANDB_MODE
    if args.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
        args.mode = "offline"
    args.offline = False  # Lightning refuses `offline` with `log_model`, though W&B can sync artifacts later.
    # Offline, the same id continues a run, and `wandb sync` joins the parts. W&B refuses `resume` with a fork.
    if args.resume is None and args.mode == "online" and not any(map(args.get, BRANCHES)):
        args.resume = "allow"


def start(logger: WandbLogger, working_folder: Path) -> None:
    from wandb.errors import Error

    try:
        run = wandb_logger.start(logger)
    except Error as error:
        raise ConfigError(
            f"W&B could not start: {error} To train without its server, set WANDB_MODE=offline."
        ) from error
    except (TypeError, ValueError) as error:
        raise ConfigError(f"W&B refused a setting of trainer.logger: {' '.join(str(error).split())}") from error
    if run.offline:
        record = os.path.relpath(Path(run.dir).parent, working_folder)
        log.info("W&B is offline. To upload: wandb sync %s", shlex.quote(record))
    elif not run.disabled:
        log.info("W&B run: %s", run.url)


def is_wandb(logger: Any) -> bool:
    """Whether a logger's config names Lightning's WandbLogger."""
    return "class_path" in logger and logger["class_path"] == WANDB
