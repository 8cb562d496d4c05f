"""Learning curves from run folders, grouped by config."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.callbacks.metrics_file import METRICS, read_metrics
from lit_rl.cli.configs import read_config
from lit_rl.core.saving.checkpoint import CONFIG
from lit_rl.utils.errors import ConfigError, did_you_mean, log

TRAINER_SETTINGS = ("precision", "strategy", "devices", "num_nodes")  # These change what is learned.
IGNORED_SETTINGS = {"log_interval", "eval_interval", "eval_episodes", "eval_num_envs", "compile", "subprocesses"}
IGNORED_SETTINGS |= {"test_episodes", "test_env_kwargs"}
LONGEST_VALUE = 40  # characters in a label
RESAMPLES = 2_000


def interval(scores: np.ndarray) -> np.ndarray:
    """The 95% bootstrap interval of the mean over axis 0, as [2, ...]. For up to three scores, their range."""
    draws = np.random.default_rng(0).multinomial(len(scores), np.full(len(scores), 1 / len(scores)), RESAMPLES)
    return np.quantile(draws @ scores / len(scores), [0.025, 0.975], axis=0)


@dataclass
class Group:
    """Runs that differ only in their seed."""

    algorithm: str
    env: str
    settings: dict[str, Any]
    curves: dict[Path, np.ndarray] = field(default_factory=dict, compare=False)  # each [2, points]: steps and values

    def aligned(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps that all runs cover, and each run's values there, [runs, steps]."""
        steps = min(self.curves.values(), key=lambda curve: curve[0, -1])[0]
        steps = steps[steps >= max(curve[0, 0] for curve in self.curves.values())]
        return steps, np.array([np.interp(steps, *curve) for curve in self.curves.values()])

    def drop_short_runs(self) -> None:
        """Leave out runs that crashed early or have just begun, since the curve ends with the shortest run."""
        longest = max(curve[0, -1] for curve in self.curves.values())
        for run in [run for run, curve in self.curves.items() if curve[0, -1] < longest / 2]:
            if "stop_at_return" not in self.settings:
                log.warning("%s is less than half as long as another run of its config, so it is left out.", run)
                del self.curves[run]

    def label(self, others: Sequence[Group]) -> str:
        """The algorithm, and the settings in which this group differs from that algorithm's other groups."""
        alike = [other.settings for other in others if other.algorithm == self.algorithm]
        names = {name: None for each in alike for name in each}
        differing = [name for name in names if any(each.get(name) != self.settings.get(name) for each in alike)]
        runs = f" ({len(self.curves)} run{'s' * (len(self.curves) > 1)})"
        return ", ".join([self.algorithm, *(f"{name} {_brief(self.settings.get(name))}" for name in differing)]) + runs


def _brief(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE // 2]}…{text[-LONGEST_VALUE // 2 :]}"


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """The run folders among or below those paths, each once."""
    runs: dict[Path, Path] = {}
    for path in paths:
        found = sorted(file.parent for file in path.rglob(CONFIG) if (file.parent / METRICS).is_file())
        if not found and not (path / CONFIG).is_file() and not path.is_file():  # `runs/*` may hold stray files
            raise ConfigError(f"{path} is not a run folder, and holds none.")
        runs |= {run.resolve(): run for run in found}
    if not runs:
        raise ConfigError("None of those is a run folder with metrics.")
    return list(runs.values())


def group_runs(runs: Sequence[Path], metric: str | None) -> tuple[str, list[Group]]:
    """The metric and the groups. The default metric is `eval/return` if any run has it, or `episode/return`."""
    tables = {}
    for run in runs:
        with _left_out_if_bad(run, len(runs)):
            tables[run] = _group_of(run), read_metrics(run / METRICS)
    columns = {name for _, rows in tables.values() for row in rows[:1] for name in row}
    metric = metric or ("eval/return" if "eval/return" in columns else "episode/return")
    groups: list[Group] = []
    for run, (group, rows) in tables.items() if metric in columns else ():
        with _left_out_if_bad(run, len(runs)):
            curve = _curve(run, rows, metric)
            if group not in groups:
                groups.append(group)
            groups[groups.index(group)].curves[run] = curve
    if not groups:
        raise ConfigError(f"No run has logged {metric}.{did_you_mean(metric, columns)}")
    for group in groups:
        group.drop_short_runs()
    return metric, groups


@contextmanager
def _left_out_if_bad(run: Path, count: int) -> Iterator[None]:
    """Skip a run that cannot be read, with a warning, unless it is the only one."""
    try:
        yield
    except (ConfigError, OSError) as error:
        if count == 1:
            raise ConfigError(str(error)) from error
        log.warning("%s is left out. %s", run, error)


def _curve(run: Path, rows: list[dict[str, Any]], metric: str) -> np.ndarray:
    try:
        points = [(float(row["env_steps"]), float(row[metric])) for row in rows if row.get(metric)]
    except ValueError as error:
        raise ConfigError(f"{run / METRICS} must hold numbers under {metric}: {error}.") from error
    if not points or not np.isfinite(points).all():
        raise ConfigError(f"{run / METRICS} has {'a NaN or an infinity in' if points else 'no'} {metric}.")
    return np.array(sorted(points)).T


def _group_of(run: Path) -> Group:
    config = read_config(run / CONFIG)
    try:
        model, trainer = dict(config["model"]["init_args"]), dict(config.get("trainer") or {})
        algorithm, env = config["model"]["class_path"].rpartition(".")[2], str(model.pop("env"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{run / CONFIG} does not name an algorithm and an environment.") from error
    model = {name: value for name, value in model.items() if name not in IGNORED_SETTINGS}
    settings = _flat(model | {name: trainer.get(name) for name in TRAINER_SETTINGS})
    if "init_from" in settings:  # Each seed may well start from a run of its own.
        settings["init_from"] = "a trained run"
    return Group(algorithm, env, settings)


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat
