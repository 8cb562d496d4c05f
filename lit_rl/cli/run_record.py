"""Records a run's present settings in `config.yaml`, and the changes that resumes made in `changes.yaml`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_rl.cli.configs import read_config
from lit_rl.core.saving.checkpoint import CONFIG
from lit_rl.utils.files import replacing
from lit_rl.utils.redaction import hide_secrets
from lit_rl.utils.yaml_text import dump_yaml

CHANGES = "changes.yaml"
UPDATE_DUE = "update_due"


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings that differ between two configs, by the names of their options."""
    return {name: {"from": old, "to": new} for name, old, new in _differences(hide_secrets(before), after, ())}


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(new, dict) and isinstance(old or {}, dict):
        old = old or {}
        # A setting of the model or the Trainer that the old config lacks was added by a later version.
        for key in old if path in (("model", "init_args"), ("trainer",)) else old | new:
            yield from _differences(old.get(key), new.get(key), (*path, str(key)))
    elif old != new:
        yield ".".join(key for key in path if key != "init_args"), old, new


class RunRecord(Callback):
    """Writes only once training starts, so that a refused command leaves the folder as it was.

    Both files may hold doubtful settings, so only their owner can read them.
    """

    worker_zero_only = True

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        file, history = self.folder / CONFIG, self.folder / CHANGES
        if file.is_file() and (changed := changes(read_config(file), self.config)):
            earlier = history.read_text("utf-8") if history.is_file() else ""
            entry: Any = [{"env_steps": module.env_steps, "settings": changed}]
            with replacing(history, private=True) as path:
                path.write_text(earlier + dump_yaml(entry), "utf-8")
        with replacing(file, private=True) as path:
            path.write_text(dump_yaml(self.config), "utf-8")

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Record whether an update is due, since a run is then unfinished even at its last environment step."""
        checkpoint[UPDATE_DUE] = bool(module.dataset.ready())
