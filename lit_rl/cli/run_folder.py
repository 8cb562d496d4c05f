"""Choosing the folder of a new run, or finding that of an old one."""

import re
import secrets
import shlex
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from lit_rl.callbacks.metrics_file import METRICS
from lit_rl.callbacks.summary import SUMMARY
from lit_rl.core import checkpoint
from lit_rl.core.agent import Agent
from lit_rl.core.checkpoint import BEST, CONFIG, LAST
from lit_rl.errors import ConfigError


def new_folder(agent: Agent) -> Path:
    """A name for a run that was given none. The folder is not created."""
    algorithm, task = type(agent).__name__, re.sub(r"\W+", "-", str(agent.hparams["env"]).rpartition(":")[2])
    return Path("runs", f"{algorithm}-{task}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}".lower())


def require_unused(folder: Path) -> None:
    if any((folder / name).exists() for name in (CONFIG, METRICS, SUMMARY, LAST, BEST)):
        resumable = (folder / LAST).exists()
        advice = f"Go on with it by --resume {shlex.quote(str(folder))}" if resumable else "If it has ended, delete it"
        raise ConfigError(f"{folder} already holds a run. {advice}, or give another --run_dir.")


@dataclass
class Resumed:
    """What the command needs to know of a run before Lightning loads its checkpoint."""

    folder: Path
    checkpoint: Path
    env_steps: int
    wandb_id: str | None


def find_run(path: Path) -> Resumed:
    """From a run folder, or from a checkpoint inside one."""
    file = path if path.is_file() else path / LAST
    if not file.is_file():
        raise ConfigError(f"There is nothing to resume: {file} does not exist.")
    folder = next((parent for parent in file.parents if (parent / CONFIG).is_file()), None) if file == path else path
    if folder is None or not (folder / CONFIG).is_file():
        raise ConfigError(f"Cannot resume from {path}: its run folder's {CONFIG} is missing.")
    saved = checkpoint.read(file)
    steps, last = saved[checkpoint.KEY]["env_steps"], folder / LAST
    if file != last and last.is_file() and (reached := checkpoint.read(last)[checkpoint.KEY]["env_steps"]) > steps:
        raise ConfigError(
            f"{file} is from step {steps:,}, and resuming from it would erase the run up to step "
            f"{reached:,}. If that is what you want, delete {last} first."
        )
    checkpoint.training_state(saved)  # refuses one that holds only weights
    wandb_id = saved["callbacks"].get("WandbRun", {}).get("id")
    return Resumed(folder, file, steps, wandb_id)
