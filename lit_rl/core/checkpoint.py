"""lit_rl's part of a checkpoint file, and finding and reading such files."""

import pickle
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from lit_rl.errors import ConfigError

KEY = "lit_rl"
FORMAT = 2

# In a run folder
CONFIG = "config.yaml"
BEST = Path("checkpoints", "best.ckpt")
LAST = Path("checkpoints", "last.ckpt")


def find_policy(path: str | PathLike[str]) -> Path:
    """A checkpoint file as it is. In a run folder, the best checkpoint, or the last if nothing was evaluated."""
    path = Path(path).expanduser()
    for candidate in (path, path / BEST, path / LAST):
        if candidate.is_file():
            return candidate
    raise ConfigError(f"{path} is neither a checkpoint file nor a run folder that holds one.")


def read(path: Path) -> dict[str, Any]:
    """Only tensors and plain values are read, and a replay buffer stays on disk until it is used."""
    if not path.is_file():
        raise ConfigError(f"There is no checkpoint file {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if own_part(checkpoint, str(path))["checksums"]:
            with zipfile.ZipFile(path) as archive:  # torch does not look at them.
                for name in archive.namelist():
                    archive.read(name)
    except (RuntimeError, OSError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} is not a lit_rl checkpoint, or it is damaged or cut off.") from error
    return checkpoint


def own_part(checkpoint: Any, name: str = "This file") -> dict[str, Any]:
    own = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(own, dict) or not isinstance(own.get("format"), int):
        raise ConfigError(f"{name} is not a lit_rl checkpoint.")
    if (version := own["format"]) > FORMAT:
        raise ConfigError(f"{name} has format {version}, and this lit_rl reads up to {FORMAT}. Upgrade lit_rl.")
    if version < FORMAT:
        raise ConfigError(f"{name} has format {version}, from before the first release. Train that run again.")
    return own


def training_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "training" not in checkpoint[KEY]:
        raise ConfigError("This checkpoint holds only weights, so a run cannot resume from it. Use last.ckpt.")
    return checkpoint[KEY]["training"]


def require_same_networks(saved: dict[str, torch.Tensor], current: dict[str, torch.Tensor]) -> None:
    """Name the first weight that does not fit, where torch would list them all under a traceback."""
    for name in saved | current:
        was, now = (list(state[name].shape) if name in state else "absent" for state in (saved, current))
        if was != now:
            raise ConfigError(
                f"The checkpoint's networks differ from this model's: {name} was {was} and is now {now}. Settings that "
                "shape the networks, such as hidden_sizes or the environment's spaces, must stay as they were."
            )
