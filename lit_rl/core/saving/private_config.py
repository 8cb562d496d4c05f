"""The settings that checkpoints withhold as doubtful, which only their run folder's `config.yaml` has."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_rl.core.saving.checkpoint import CONFIG, LAST, read
from lit_rl.utils.files import replacing
from lit_rl.utils.redaction import hide, restore

HEADER = "# The settings of a model that was fitted from Python.\n"


def keep(folder: Path, algorithm: str, settings: dict[str, Any]) -> None:
    """Give a run from Python a config, if it needs one. The command's own, or a person's, is never replaced."""
    file = folder / CONFIG
    if hide(settings) != settings and (not file.exists() or file.read_bytes().startswith(HEADER.encode())):
        config = {"model": {"class_path": algorithm, "init_args": settings}}
        with replacing(file, private=True) as path:
            path.write_bytes((HEADER + yaml.safe_dump(config, sort_keys=False)).encode())


def withheld(file: Path) -> dict[str, Any]:
    """Those settings of a checkpoint file that its run folder can complete."""
    hidden = read(file)["hyper_parameters"]
    return {name: value for name, value in complete(hidden, file).items() if value != hidden[name]}


def complete(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """A checkpoint file's `hyper_parameters`, with what the run folder that holds it knows of those withheld."""
    return dict(restore(settings, _settings_beside(file)))


def _settings_beside(file: Path) -> Any:
    for folder in file.resolve().parents:
        if (folder / CONFIG).is_file() and (folder / LAST).parent.is_dir():
            with suppress(OSError, yaml.YAMLError, LookupError, TypeError):  # What is missing is named when needed.
                return yaml.safe_load((folder / CONFIG).read_bytes())["model"]["init_args"]
            break
    return None
