"""lit_rl's part of a checkpoint file, and finding and reading such files."""

import zipfile
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from lit_rl.core.saving.migrations import MIGRATIONS
from lit_rl.utils.errors import ConfigError

KEY = "lit_rl"
FORMAT = 3

# In a run folder
CONFIG = "config.yaml"
BEST = Path("checkpoints", "best.ckpt")
LAST = Path("checkpoints", "last.ckpt")


def find_policy(path: str | PathLike[str]) -> Path:
    """The given checkpoint file, or a run folder's best checkpoint, or its last if nothing was evaluated."""
    path = Path(path).expanduser()
    for candidate in (path, path / BEST, path / LAST):
        if candidate.is_file():
            return candidate
    raise ConfigError(f"{path} is neither a checkpoint file nor a run folder that holds one.")


def read(path: Path) -> dict[str, Any]:
    """Load and verify a checkpoint. It runs no pickled code, and a replay buffer stays on disk until it is used."""
    if not path.is_file():
        raise ConfigError(f"There is no checkpoint file {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if own_part(checkpoint, str(path))["checksums"]:
            status = path.stat()
            _verify(path.resolve(), status.st_ino, status.st_ctime_ns)
    except ConfigError:
        raise
    except Exception as error:  # Damage to the pickle can raise anything.
        raise ConfigError(f"{path} is not a lit_rl checkpoint, or it is damaged or cut off.") from error
    checkpoint[KEY]["file"] = str(path.resolve())  # for finding its doubtful settings
    return checkpoint


@lru_cache(maxsize=4)
def _verify(path: Path, *identity: int) -> None:
    """Verify the checksums, which torch does not. `identity` makes the cache miss once the file has changed."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile


def own_part(checkpoint: Any, name: str = "This file") -> dict[str, Any]:
    """lit_rl's part of a checkpoint, migrated in place to the present format."""
    own = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(own, dict) or not isinstance(own.get("format"), int):
        raise ConfigError(f"{name} is not a lit_rl checkpoint.")
    if (version := own["format"]) > FORMAT:
        raise ConfigError(f"{name} has format {version}, and this lit_rl reads up to {FORMAT}. Upgrade lit_rl.")
    if version < min(MIGRATIONS):
        raise ConfigError(f"{name} has format {version}, from before the first release. Train that run again.")
    for older in range(version, FORMAT):
        MIGRATIONS[older](checkpoint, own)
        own["format"] = older + 1
    return own


def training_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "training" not in checkpoint[KEY]:
        raise ConfigError("This checkpoint holds only weights, so a run cannot resume from it. Use last.ckpt.")
    return checkpoint[KEY]["training"]
