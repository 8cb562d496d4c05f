"""Finding and reading config files."""

import os
from pathlib import Path
from typing import Any

from lit_rl.core.saving.checkpoint import CONFIG, LAST
from lit_rl.utils.errors import ConfigError, did_you_mean
from lit_rl.utils.files import read_text
from lit_rl.utils.yaml_text import MAX_VALUES, anchor_holders, load_yaml

MAX_MEGABYTES = 4
SEARCH_SPACE = "search_space"
SECTIONS = ("seed_everything", "model", "trainer", SEARCH_SPACE)
_PACKAGE = Path(__file__).parents[1]
# The configs are inside the package in a wheel, and beside it in a checkout.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def bundled_names() -> list[str]:
    return sorted(f"{path.parent.name}/{path.stem}" for path in BUNDLED.glob("*/*.yaml"))


def find_config(name: str) -> Path:
    """The path of a config file, or else of a bundled config such as `dqn/cartpole`."""
    bundled = name.removeprefix("configs/").removesuffix(".yaml")
    for path in (Path(os.path.expanduser(name)), BUNDLED / f"{bundled}.yaml"):
        if os.path.exists(path) and not path.is_dir():  # `Path.exists` raises for a name that is too long.
            return path
    hint = did_you_mean(bundled, bundled_names()) or f" The bundled ones are {', '.join(bundled_names())}."
    raise ConfigError(f"{name} is neither a config file nor a bundled config.{hint}")


def read_config(path: Path) -> dict[str, Any]:
    """A config file's settings, without the top-level keys that only define YAML anchors."""
    in_run_folder = path.name == CONFIG and (path.parent / LAST).is_file()  # It may hold large `saved_kwargs`.
    text = read_text(path, "a config", 256 if in_run_folder else MAX_MEGABYTES)
    if not isinstance(config := load_yaml(text, str(path), MAX_VALUES + len(text) * in_run_folder), dict):
        raise ConfigError(f"{path} must hold settings such as `model:` and `trainer:`, but does not.")
    for key in config.keys() & {"run_dir", "resume", "config", "seeds", "workers"}:
        raise ConfigError(f"{path}: {key} cannot be set in a config. Give it on the command line, as --{key}.")
    holders = anchor_holders(text) - set(SECTIONS) if "&" in text else set()
    return {key: value for key, value in config.items() if key not in holders}
