"""Setting W&B up so that it writes into the run folder, never prompts, and uploads only what is asked for."""

import logging
import os
import secrets
import shlex
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks.wandb_run import is_copy
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import command_scrubbed

log = logging.getLogger("lit_rl")

BRANCHES = ("fork_from", "resume_from")


def continue_run(logger: Namespace, run_dir: Path, saved: dict[str, Any], before: list[Any]) -> None:
    """Point a WandbLogger's config at the run whose WandbRun state is `saved`, and whose loggers were `before`."""
    args: Any = logger.init_args
    old = next((spec.get("init_args") or {} for spec in before if is_wandb(spec)), {})
    for name in ("id", "version", "resume", *BRANCHES):  # These said how the run was to begin.
        if args.get(name) == old.get(name):
            args[name] = None
    args.project, args.entity = args.project or saved.get("project"), args.entity or saved.get("entity")
    if is_copy(run_dir, saved):
        args.id = args.id or secrets.token_hex(4)  # or WANDB_RUN_ID would give it the original's
    elif not args.fork_from:
        args.id, args.name = args.id or saved["id"], args.name or saved.get("name")


def configure(logger: Namespace, run_dir: Path) -> None:
    """Fill in what the user has left open in a WandbLogger's config."""
    import wandb

    args: Any = logger.init_args
    args.project = args.project or os.environ.get("WANDB_PROJECT", "lit_rl")
    args.name = args.name or os.environ.get("WANDB_NAME", run_dir.resolve().name)
    # Through the environment as well, because W&B prints before it reads a run's settings.
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_CONSOLE", "off")  # or it records every redraw of the progress bar
    os.environ.setdefault("WANDB_SAVE_CODE", "false")

    args.mode = "offline" if args.offline else args.mode or wandb.setup().settings.mode  # which obeys WANDB_MODE
    if args.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
        args.mode = "offline"
    args.offline = False  # which Lightning refuses beside `log_model`, though W&B syncs artifacts too
    # Offline, the same id is enough to continue a run: `wandb sync` joins the parts. W&B refuses it beside a branch.
    if args.resume is None and args.mode == "online" and not any(map(args.get, BRANCHES)):
        args.resume = "allow"


def start(logger: WandbLogger, working_folder: Path) -> None:
    from wandb.errors import Error

    try:
        with command_scrubbed():
            run = logger.experiment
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
    return "class_path" in logger and logger["class_path"] == "lightning.pytorch.loggers.WandbLogger"
