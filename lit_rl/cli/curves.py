"""Learning curves from run folders, grouped by config."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.callbacks.metrics_file import METRICS, read_metrics
from lit_rl.cli.configs import read_config
from lit_rl.cli.run_folder import CONFIG
from lit_rl.errors import ConfigError, did_you_mean

log = logging.getLogger("lit_rl")

TRAINER_SETTINGS = ("precision", "strategy", "devices", "num_nodes")  # those that change what is learned
REPORTING_SETTINGS = ("log_interval", "eval_interval", "eval_episodes", "eval_num_envs")  # those that do not
RESAMPLES = 2_000


def interval(scores: np.ndarray) -> np.ndarray:
    """The 95% bootstrap interval of the mean over the first axis, as [2, ...]. Of up to three, that is their range."""
    draws = np.random.default_rng(0).multinomial(len(scores), np.full(len(scores), 1 / len(scores)), RESAMPLES)
    return np.quantile(draws @ scores / len(scores), [0.025, 0.975], axis=0)


@dataclass
class Group:
    """Runs that differ only in their seed."""

    algorithm: str
    env: str
    settings: dict[str, Any]
    curves: list[np.ndarray] = field(default_factory=list, compare=False)  # each [2, points]: steps and values

    def aligned(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and every run's values there, [runs, steps]. They end where the shortest run does."""
        steps = min(self.curves, key=lambda curve: curve[0, -1])[0]
        return steps, np.array([np.interp(steps, *curve) for curve in self.curves])

    def label(self, others: Sequence["Group"]) -> str:
        """The algorithm, and whichever settings tell it from the other groups of that algorithm."""
        alike = [other.settings for other in others if other.algorithm == self.algorithm]
        names = [name for name, value in self.settings.items() if any(each.get(name) != value for each in alike)]
        runs = f"{len(self.curves)} run{'s' * (len(self.curves) > 1)}"
        return ", ".join([self.algorithm, *(f"{name} {self.settings[name]}" for name in names)]) + f" ({runs})"


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """The run folders among or below those paths, each once."""
    runs: dict[Path, Path] = {}
    for path in paths:
        found = sorted(file.parent for file in path.rglob(CONFIG) if (file.parent / METRICS).is_file())
        if not found and not (path / CONFIG).is_file():
            raise ConfigError(f"{path} is not a run folder, and holds none.")
        runs |= {run.resolve(): run for run in found}
    return list(runs.values())


def group_runs(runs: Sequence[Path], metric: str | None) -> tuple[str, list[Group]]:
    """The metric and the groups. By default it is `eval/return` if every run has that, and else `episode/return`."""
    tables = {run: read_metrics(run / METRICS) for run in runs}
    columns = [rows[0].keys() for rows in tables.values() if rows]
    metric = metric or ("eval/return" if all("eval/return" in each for each in columns) else "episode/return")
    groups: list[Group] = []
    for run, rows in tables.items():
        try:
            points = [(float(row["env_steps"]), float(row[metric])) for row in rows if row.get(metric)]
        except ValueError as error:
            raise ConfigError(f"{run / METRICS} must hold numbers under {metric}: {error}.") from error
        if not points:
            log.warning("%s has no %s, so it is left out.", run, metric)
            continue
        if (group := _group_of(run)) not in groups:
            groups.append(group)
        groups[groups.index(group)].curves.append(np.array(sorted(points)).T)
    if not groups:
        raise ConfigError(f"No run has logged {metric}.{did_you_mean(metric, set().union(*columns))}")
    return metric, groups


def _group_of(run: Path) -> Group:
    config = read_config(run / CONFIG)
    try:
        model, trainer = dict(config["model"]["init_args"]), config.get("trainer", {})
        algorithm, env = config["model"]["class_path"].rpartition(".")[2], str(model.pop("env"))
    except (KeyError, TypeError) as error:
        raise ConfigError(f"{run / CONFIG} does not name an algorithm and an environment.") from error
    settings = model | {name: trainer.get(name) for name in TRAINER_SETTINGS}
    return Group(algorithm, env, {k: v for k, v in settings.items() if v is not None and k not in REPORTING_SETTINGS})
