"""Choosing the folder of a new run, or finding that of an old one."""

import re
import secrets
import shlex
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from lit_rl.callbacks.metrics_file import METRICS
from lit_rl.callbacks.summary import SUMMARY
from lit_rl.cli.arguments import Options
from lit_rl.cli.configs import read_config
from lit_rl.cli.edits import setting_name
from lit_rl.cli.resuming import Resumed
from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint
from lit_rl.core.saving.checkpoint import BEST, CONFIG, LAST
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.files import LOCK, writing
from lit_rl.utils.redaction import hide_secrets

RESULTS = (METRICS, SUMMARY, BEST)


@dataclass(frozen=True)
class Folder:
    """A run folder. `path` is absolute, since an environment may change directory. Messages show `given`."""

    path: Path
    given: Path

    def __str__(self) -> str:
        return str(self.given)


def new_name(model: RLModule) -> Path:
    """A name for a run that was given none. The folder is not created."""
    return _name("runs", type(model), model.hparams["env"], f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def name_for_settings(parent: str, options: Options, left_out: Collection[str] = ()) -> Path:
    """A name that the same options always give, so that a command can be run again."""
    env = next((value for key, value in reversed(options.edits) if key == "model.env"), None)
    edits = [
        hide_secrets({key: value})
        for key, value in sorted(options.edits, key=lambda edit: setting_name(edit[0]))
        if key not in left_out
    ]
    settings = str([options.algorithm, edits, sorted(options.search_space.items())])
    return _name(parent, options.algorithm or RLModule, env, f"{zlib.crc32(settings.encode()):08x}")


def _name(parent: str, algorithm: type, env: Any, ending: str) -> Path:
    task = re.sub(r"\W+", "-", str(env or "offline").rpartition(":")[2])
    return Path(parent, f"{algorithm.__name__}-{task}-{ending}".lower())


def require_free(folder: Folder) -> None:
    """Refuse a folder that holds a run, unless that run stopped before it saved a checkpoint to resume from."""
    path = folder.path
    if (path / LAST).exists():
        advice = f"Go on with it by --resume {shlex.quote(str(folder))}"
        raise ConfigError(f"{folder} already holds a run. {advice}, or give another --run_dir.")
    if not (found := [name for name in (CONFIG, *RESULTS) if (path / name).exists()]):
        return
    config = _generated_config(path)
    if config is None and (CONFIG in found or not (path / LOCK).exists()):
        raise ConfigError(f"{folder} already holds {found[0]}, which a run would replace. Give another --run_dir.")
    keeps_no_checkpoints = config is not None and config["trainer"].get("enable_checkpointing") is False
    if SUMMARY in found and (BEST in found or keeps_no_checkpoints):
        raise ConfigError(f"{folder} already holds a run that has ended. Delete it, or give another --run_dir.")


def clear(folder: Folder) -> None:
    """Rename the results of a run that starts again to `*.old`. The caller must hold the folder's lock."""
    require_free(folder)  # Another process may have used the folder since the first check.
    for file in [folder.path / name for name in RESULTS]:
        if file.exists():
            with writing(file):
                file.replace(file.with_name(f"{file.name}.old"))


def find_run(given: Path) -> tuple[Folder, Resumed | None]:
    """The run in a folder, or that of a checkpoint inside one. Its state is None if it has no checkpoint yet."""
    file = given if given.is_file() else given / LAST
    if not file.is_file():
        if _generated_config(given) is None:
            raise ConfigError(f"There is nothing to resume: {file} does not exist.")
        return Folder(given.absolute(), given), None
    parents = [*file.parents, *file.absolute().parents] if file == given else [given]
    folder = next((parent for parent in parents if (parent / CONFIG).is_file()), None)
    if folder is None:
        raise ConfigError(f"Cannot resume from {given}: its run folder's {CONFIG} is missing.")
    saved = checkpoint.read(file)
    steps, last = saved[checkpoint.KEY]["env_steps"], folder / LAST
    if file != last and last.is_file() and (reached := checkpoint.read(last)[checkpoint.KEY]["env_steps"]) > steps:
        raise ConfigError(
            f"{file} is from step {steps:,}, and resuming from it would erase the run up to step "
            f"{reached:,}. If that is what you want, delete {last} first."
        )
    return Folder(folder.absolute(), folder), Resumed(file.absolute(), saved, read_config(folder / CONFIG))


def _generated_config(path: Path) -> dict[str, Any] | None:
    """A folder's config if a run wrote it, and None if there is none or a person wrote it."""
    if not (path / CONFIG).is_file() or not any((path / name).exists() for name in (LOCK, METRICS)):
        return None
    config = read_config(path / CONFIG)
    whole = {"seed_everything", "model"} <= config.keys() and "enable_checkpointing" in (config.get("trainer") or ())
    return config if whole else None
