"""Finds run folders, and groups those that differ only in their seed."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_rl.callbacks.metrics_file import METRICS
from lit_rl.cli.configs import read_config
from lit_rl.core.saving.checkpoint import CONFIG
from lit_rl.utils.errors import ConfigError, LitRLError, log
from lit_rl.utils.redaction import hide

TRAINER_SETTINGS = ("precision", "strategy", "devices", "num_nodes")  # These change what is learned.
IGNORED_SETTINGS = {"log_interval", "eval_interval", "eval_episodes", "eval_num_envs", "compile", "subprocesses"}
IGNORED_SETTINGS |= {"test_episodes", "test_env_kwargs"}
STUDY_MARK, TRIALS = ".study", "trials"  # in the folder of a study
LONGEST_VALUE = 40  # characters in a label


@dataclass
class Group:
    """Runs with the same settings.

    Attributes:
        folder: The one that `lit-rl train --seeds` put them in, if it did. Each such folder is a group of its own.
        runs: The config of each run, by its folder.
    """

    algorithm: str
    env: str
    settings: dict[str, Any]
    folder: Path | None
    runs: dict[Path, dict[str, Any]] = field(default_factory=dict, compare=False)

    def label(self, groups: Sequence[Group]) -> str:
        """The algorithm, and what sets this group apart from that algorithm's other groups in the same environment."""
        alike = [other for other in groups if (other.algorithm, other.env) == (self.algorithm, self.env)]
        names = {name: None for other in alike for name in other.settings}
        differing = [name for name in names if any(o.settings.get(name) != self.settings.get(name) for o in alike)]
        shown = _flat(hide({name: self.settings.get(name) for name in differing}))  # A report is for others to read.
        label = ", ".join([self.algorithm, *(f"{name} {brief(shown.get(name))}" for name in differing)])
        has_twin = sum(other.settings == self.settings for other in alike) > 1
        return f"{label}, in {self.folder_name(groups)}" if has_twin and self.folder else label

    def folder_name(self, groups: Sequence[Group]) -> str | None:
        """As much of the end of its folder's path as no other group's folder ends in."""
        if self.folder is None:
            return None
        parts, others = self.folder.parts, {other.folder.parts for other in groups if other.folder}
        count = next(n for n in range(1, len(parts) + 1) if [each[-n:] for each in others].count(parts[-n:]) == 1)
        return "/".join(parts[-count:])


def brief(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE // 2]}…{text[-LONGEST_VALUE // 2 :]}"


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """The run folders among or below those paths, each once."""
    runs: dict[Path, Path] = {}
    for path in paths:
        found = sorted(file.parent for file in path.rglob(CONFIG) if (file.parent / METRICS).is_file())
        found = [run for run in found if not _is_part_of_a_study(run, path)]
        if not found and not (path / CONFIG).is_file() and not path.is_file():  # `runs/*` may hold stray files
            raise ConfigError(f"{path} is not a run folder, and holds none.")
        runs |= {run.resolve(): run for run in found}
    if not runs:
        raise ConfigError("None of those is a run folder with metrics.")
    return list(runs.values())


def _is_part_of_a_study(run: Path, given: Path) -> bool:
    """A study's trials count only if their own folder is given, and its finalists also if the study's is."""
    studies = [folder for folder in run.parents if folder.is_relative_to(given) and (folder / STUDY_MARK).is_file()]
    return any(study != given or run.parent == study / TRIALS for study in studies)


def group_runs(runs: Sequence[Path]) -> list[Group]:
    groups: list[Group] = []
    for run in runs:
        with left_out_if_bad(run, len(runs)):
            group = _group_of(run, config := read_config(run / CONFIG))
            if group not in groups:
                groups.append(group)
            groups[groups.index(group)].runs[run] = config
    return groups


@contextmanager
def left_out_if_bad(run: Path, count: int) -> Iterator[None]:
    """Skip a run that cannot be read, with a warning, unless it is the only one."""
    try:
        yield
    except (LitRLError, OSError) as error:
        if count == 1:
            raise (ConfigError(str(error)) if isinstance(error, OSError) else error) from None
        log.warning("%s is left out. %s", run, error)


def _group_of(run: Path, config: dict[str, Any]) -> Group:
    try:
        model, trainer = dict(config["model"]["init_args"]), dict(config.get("trainer") or {})
        algorithm, env = config["model"]["class_path"].rpartition(".")[2], str(model.pop("env"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{run / CONFIG} does not name an algorithm and an environment.") from error
    model = {name: value for name, value in model.items() if name not in IGNORED_SETTINGS}
    settings = _flat(model | {name: trainer.get(name) for name in TRAINER_SETTINGS})
    if "init_from" in settings:  # Each seed may well start from a run of its own.
        settings["init_from"] = "a trained run"
    run = run.resolve()
    return Group(algorithm, env, settings, run.parent if re.fullmatch(r"seed-\d+", run.name) else None)


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat
