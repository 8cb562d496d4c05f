"""Stores and finds the doubtful settings that checkpoints withhold, in files that only their owner can read.

In a run folder that file is `config.yaml`. Elsewhere it is `private-<random id>.yaml` beside the checkpoint, which
records its path. Checkpoints with the same values share one file, so they can be renamed and deleted freely.
"""

import secrets
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_rl.core.saving.checkpoint import CONFIG, KEY, LAST
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.files import LOCK, replacing, writing
from lit_rl.utils.redaction import hide, restore
from lit_rl.utils.yaml_text import MAX_VALUES, dump_yaml, load_yaml

HEADER = "# The settings of a model that was fitted from Python.\n"
PRIVATE_FILES = "private-*.yaml"


class Doubtful:
    """Carries doubtful settings inside a checkpoint to `store`. It is pickled as an empty dict, so they cannot leak.

    `settings` has the present values under "now", and under "built" those that the model was built with.
    """

    def __init__(self, **settings: dict[str, Any]) -> None:
        self.settings = settings

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # `weights_only` loading would refuse a call of `dict`.


def keep(folder: Path, algorithm: str, settings: dict[str, Any]) -> None:
    """Write a config for a run from Python, if it has doubtful settings. A config from elsewhere is never replaced."""
    file = folder / CONFIG
    if hide(settings) != settings and (not file.exists() or file.read_bytes().startswith(HEADER.encode())):
        _write(file, HEADER + dump_yaml({"model": {"class_path": algorithm, "init_args": settings}}))


def store(saved: dict[str, Any], file: Path) -> None:
    """Take the doubtful settings out of a checkpoint that is about to be written to `file`, and store them."""
    saved.get(KEY, {}).pop("file", None)  # `read` added it, if this checkpoint is being saved again.
    if not isinstance(doubtful := saved.get(KEY, {}).pop("doubtful", None), Doubtful):
        return
    folder = file.resolve().parent
    with writing(file):
        folder.mkdir(parents=True, exist_ok=True)  # A run folder is recognised by its `checkpoints` folder.
    # Only a run's own config can be relied on, since a person may edit theirs for the next run.
    in_config = _run_settings(file, LOCK) or {}
    if all(in_config.get(name) == value for each in doubtful.settings.values() for name, value in each.items()):
        return
    # W&B uploads everything in a run's `files` folder, which is a common place for checkpoints.
    folder = next((each.parent for each in file.resolve().parents if each.match("*run-*/files")), folder)
    text = f"# Settings that checkpoints need but do not hold, as they may be secrets.\n{dump_yaml(doubtful.settings)}"
    private = next((each for each in folder.glob(PRIVATE_FILES) if _read_text(each) == text), None)
    if private is None:
        _write(private := folder / PRIVATE_FILES.replace("*", secrets.token_hex(8)), text)
    saved[KEY]["private_file"] = str(private)


def complete(settings: dict[str, Any], saved: dict[str, Any], when: str = "now") -> dict[str, Any]:
    """Settings from the checkpoint `saved`, with the doubtful values that can be found, as of "now" or as "built"."""
    return dict(restore(settings, _find(saved, when)) if "${LIT_RL_" in str(settings) else settings)


def _find(saved: dict[str, Any], when: str) -> Any:
    file = saved[KEY].get("file")
    if "private_file" not in saved[KEY]:
        return file and _run_settings(Path(file))
    private = Path(saved[KEY]["private_file"])  # Either the folder has moved since, or only the checkpoint has.
    places = [*(folder / private.name for folder in (Path(file).parents if file else ())), private]
    return next(filter(None, (_read(each, when) for each in places if each.match(PRIVATE_FILES))), None)


def _run_settings(file: Path, also_has: str = CONFIG) -> Any:
    """The model's settings in the config of the run folder that holds a checkpoint file, if one does."""
    for folder in file.resolve().parents:
        if (folder / CONFIG).is_file() and (folder / LAST).parent.is_dir():
            return _read(folder / CONFIG, "model", "init_args") if (folder / also_has).exists() else None
    return None


def _read(file: Path, *keys: str) -> Any:
    """None if that part of the file cannot be read. A missing value is reported when it is needed."""
    with suppress(ConfigError, LookupError, TypeError):
        part = load_yaml(text := _read_text(file), str(file), MAX_VALUES + len(text))
        for key in keys:
            part = part[key]
        return part
    return None


def _read_text(file: Path) -> str:
    with suppress(OSError, UnicodeDecodeError):  # It may be missing, or another user's.
        return file.read_text("utf-8")
    return ""


def _write(file: Path, text: str) -> None:
    with replacing(file, private=True) as path:
        path.write_text(text, "utf-8", newline="\n")
