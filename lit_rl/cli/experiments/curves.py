"""The learning curves of groups of runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.callbacks.metrics_file import METRICS, read_metrics
from lit_rl.cli.experiments.groups import Group, group_runs, left_out_if_bad
from lit_rl.utils.errors import ConfigError, did_you_mean, log

X_COLUMNS = {"steps": "env_steps", "seconds": "time/seconds"}


@dataclass
class Curves:
    """`points` holds an array [3, points] for each run: its steps, its x, and its values."""

    group: Group
    points: dict[Path, np.ndarray]

    def aligned(self, smoothing: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The x that all runs cover, and each run's values there, [runs, x]. Each is a mean of `smoothing` points."""
        curves = [(x, _trailing_mean(values, smoothing)) for _, x, values in self.points.values()]
        grid = min((x for x, _ in curves), key=lambda x: x[-1])
        shared = grid[grid >= max(x[0] for x, _ in curves)]
        grid = shared if len(shared) else grid[-1:]
        return grid, np.array([np.interp(grid, *curve) for curve in curves])

    def drop_short_runs(self) -> None:
        """Leave out runs that crashed early or have just begun, since the curve ends with the shortest run."""
        longest = max(points[0, -1] for points in self.points.values())
        for run in [run for run, points in self.points.items() if points[0, -1] < longest / 2]:
            if "stop_at_return" not in self.group.settings:
                log.warning("%s is less than half as long as another run of its config, so it is left out.", run)
                del self.points[run]


def read_curves(runs: Sequence[Path], metric: str | None = None, x_axis: str = "steps") -> tuple[str, list[Curves]]:
    """The metric and the curves. The default metric is `eval/return` if any run has it, or `episode/return`."""
    groups, tables = group_runs(runs), {}
    for run in (run for group in groups for run in group.runs):
        with left_out_if_bad(run, len(runs)):
            tables[run] = read_metrics(run / METRICS)
    columns = {name for rows in tables.values() for row in rows[:1] for name in row}
    metric = metric or ("eval/return" if "eval/return" in columns else "episode/return")
    found = [Curves(group, {}) for group in groups if metric in columns]
    for curves in found:
        for run in filter(tables.__contains__, curves.group.runs):
            with left_out_if_bad(run, len(runs)):
                curves.points[run] = _points(run, tables[run], X_COLUMNS[x_axis], metric)
    if not (found := [curves for curves in found if curves.points]):
        raise ConfigError(f"No run has logged {metric}.{did_you_mean(metric, columns - {metric})}")
    for curves in found:
        curves.drop_short_runs()
    return metric, found


def _points(run: Path, rows: list[dict[str, Any]], x: str, metric: str) -> np.ndarray:
    names = ("env_steps", x, metric)
    try:
        points = [[float(row[name]) for name in names] for row in rows if row.get(metric) and row.get(x)]
    except ValueError as error:
        raise ConfigError(f"{run / METRICS} must hold numbers under {x} and {metric}: {error}.") from error
    if not points or not np.isfinite(points).all():
        raise ConfigError(f"{run / METRICS} has {'a NaN or an infinity in' if points else 'no'} {metric} against {x}.")
    return np.array(sorted(points)).T


def _trailing_mean(values: np.ndarray, count: int) -> np.ndarray:
    window = np.ones(min(count, len(values)))
    return (np.convolve(values, window) / np.convolve(np.ones_like(values), window))[: len(values)]
