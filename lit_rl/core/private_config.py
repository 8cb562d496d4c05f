"""The settings that checkpoints withhold as doubtful, which only their run folder's `config.yaml` has."""

from pathlib import Path
from typing import Any

import yaml

from lit_rl.core.checkpoint import CONFIG, LAST
from lit_rl.redaction import restore


def complete(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """A checkpoint file's `hyper_parameters`, with what the run folder that holds it knows of those withheld."""
    for folder in file.resolve().parents:
        if (folder / CONFIG).is_file() and (folder / LAST).parent.is_dir():
            try:
                private = yaml.safe_load((folder / CONFIG).read_bytes())["model"]["init_args"]
            except (OSError, yaml.YAMLError, LookupError, TypeError):  # Whatever is still missing is named when needed.
                break
            return dict(restore(settings, private))
    return settings
