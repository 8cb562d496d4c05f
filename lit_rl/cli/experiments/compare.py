"""`lit-rl compare`."""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.callbacks.metrics_file import METRICS, read_metrics
from lit_rl.cli.arguments import expanded, number
from lit_rl.cli.evaluate import add_env_options, env_changes
from lit_rl.cli.experiments import statistics, tables
from lit_rl.cli.experiments.groups import Group, find_runs, group_runs, left_out_if_bad
from lit_rl.cli.experiments.jobs import raise_errors, worker_count
from lit_rl.cli.experiments.scoring import play_checkpoints
from lit_rl.core.saving import checkpoint
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, log

FORMATS = ("text", "markdown", "csv", "json")


@dataclass(eq=False)
class Row:
    """A group's `returns`, [runs, episodes]. Only rows with the same `task` are compared."""

    name: str
    label: str
    env: str
    task: str
    returns: np.ndarray

    def rivals(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.task == self.task and row is not self]

    def values(self, rows: Sequence[Row]) -> dict[str, Any]:
        returns, rivals = self.returns, self.rivals(rows)
        low, high = statistics.mean_interval(returns) or (None, None)
        return {
            "name": self.name,
            "settings": self.label,
            "env": self.env,
            "runs": len(returns),
            "return_mean": float(returns.mean()),
            "iqm": statistics.interquartile_mean(returns),
            "low": low,
            "high": high,
            "run_returns": returns.mean(1).tolist(),
            "chance_to_beat": {row.name: statistics.chance_to_beat(returns, row.returns) for row in rivals},
            "clearly_beats": [row.name for row in rivals if statistics.clearly_better(returns, row.returns)],
        }


def compare(args: list[str]) -> None:
    """Evaluate groups of runs on the same fresh episodes, and print a table with intervals."""
    parser = argparse.ArgumentParser(prog="lit-rl compare", description=compare.__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", type=expanded, help="run folders, or folders that hold them")
    add("--episodes", type=number, default=100, help="how many each run plays (default: 100)")
    add("--seed", type=number, default=0, help="picks the episodes, unseen in training (default: 0)")
    add("--checkpoint", choices=("best", "last"), default="best", help="(default: best)")
    add("--format", choices=FORMATS, default="text", help="(default: text)")
    for name in FORMATS[1:]:
        add(f"--{name}", dest="format", action="store_const", const=name, help=f"the same as --format {name}")
    add("--workers", type=number, help="how many runs play at a time (default: one for each core)")
    options = add_env_options(parser, args).parse_args(args)
    episodes, seed = checks.count("--episodes", options.episodes), checks.count("--seed", options.seed, minimum=0)
    workers, changes = worker_count(options.workers), env_changes(options)
    rows = score_groups(group_runs(find_runs(options.runs)), options.checkpoint, episodes, seed, workers, **changes)

    values, notes = [row.values(rows) for row in rows], list(verdicts(rows))
    if options.format in ("text", "markdown"):
        notes.append(
            f"Each run's {options.checkpoint} checkpoint played the same {episodes:,} episodes. The interval is that "
            "of the mean." + " A share is how often a run scores above a run of the other group." * (len(rows) > 1)
        )
        if options.format == "text":
            return print(tables.as_text(*_readable(values)), "", *notes, sep="\n")
        return print(tables.as_markdown(*_readable(values)), *map(tables.markdown_text, notes), sep="\n\n")
    print(json.dumps(values, indent=2) if options.format == "json" else tables.as_csv(_flat(values)))
    for note in notes:
        log.info("%s", note)


def score_groups(groups: list[Group], which: str, episodes: int, seed: int, workers: int, **changes: Any) -> list[Row]:
    """A row for each group, with those of one task together and the best first."""
    count, files = sum(len(group.runs) for group in groups), {}
    for run in (run for group in groups for run in _distinct_runs(group)):
        with left_out_if_bad(run, count):
            files[run] = checkpoint.find_policy(run) if which == "best" else run / checkpoint.LAST
    results = dict(zip(files, play_checkpoints([*files.values()], episodes, seed, workers, **changes), strict=True))
    rows: list[Row] = []
    for group in groups:
        by_task: dict[tuple[str, str], list[list[float]]] = {}
        for run in filter(results.__contains__, group.runs):
            with left_out_if_bad(run, count):
                raise_errors(played := results[run])
                by_task.setdefault((played.env, played.task), []).append(played.returns)
        label = group.label(groups)
        for (env, task), returns in by_task.items():
            name = first = group.folder_name(groups) or label
            while name in [row.name for row in rows]:
                name = f"{first} on {env}" if name == first else f"{name}'"
            rows.append(Row(name, label, env, task, np.array(returns)))
    if not rows:
        raise ConfigError("None of those runs could be evaluated.")
    tasks = [row.task for row in rows]
    return sorted(rows, key=lambda row: (tasks.index(row.task), -row.returns.mean()))


def _distinct_runs(group: Group) -> Iterator[Path]:
    """One run for each seed, since a repeat would pass for more evidence. It warns of runs that are unfinished."""
    steps, by_seed = dict.fromkeys(group.runs, 0.0), dict[Any, Path]()
    for run in group.runs:
        with suppress(ConfigError, OSError, IndexError):
            steps[run] = float(read_metrics(run / METRICS)[-1]["env_steps"])
    for run in sorted(group.runs, key=lambda run: -steps[run]):
        if (first := by_seed.setdefault(str(group.runs[run].get("seed_everything", run)), run)) != run:
            log.warning("%s has the settings and the seed of %s, so it is left out.", run, first)
            continue
        if steps[run] < (total := group.settings.get("total_steps", 0)) and "stop_at_return" not in group.settings:
            log.warning("%s has taken only %s of its %s steps.", run, f"{steps[run]:,.0f}", f"{total:,}")
        yield run


def verdicts(rows: Sequence[Row]) -> Iterator[str]:
    """What the runs can and cannot tell about each row and the next."""
    for row in rows:
        if (runs := len(row.returns)) < statistics.FEWEST_RUNS:
            yield f"{row.name} has too few seeds to tell: {runs}. Train at least {statistics.FEWEST_RUNS}."
    for first, second in pairwise(rows):
        if first.task != second.task:
            if first.env == second.env:
                yield f"{first.name} and {second.name} played with different env_kwargs, so they are not compared."
        elif statistics.clearly_better(first.returns, second.returns):
            yield f"{first.name} is better than {second.name}, with 95% confidence."
        elif np.ptp(np.concatenate([first.returns, second.returns]), axis=0).any():
            yield f"There are too few seeds to tell whether {first.name} is better than {second.name}."
        else:
            yield f"{first.name} and {second.name} score the same in every episode."


def _readable(values: Sequence[dict[str, Any]]) -> tuple[list[list[str]], int]:
    """The cells of a table, and how many of its columns hold text."""
    texts = {"name": "Group"}
    texts |= {"settings": "Settings"} if any(row["settings"] != row["name"] for row in values) else {}
    texts |= {"env": "Environment"}
    rivals = [at for at, row in enumerate(values) if any(row["name"] in other["chance_to_beat"] for other in values)]
    lines = [["#", *texts.values(), "Runs", "Mean", "IQM", "95% interval", *(f"Beats #{at + 1}" for at in rivals)]]
    for at, row in enumerate(values, 1):
        size = max(abs(row["return_mean"]), abs(row["high"] or 0))
        show = f"{{:,.{max(0, 3 - math.floor(math.log10(size or 1)))}f}}".format  # four digits
        interval = "" if row["low"] is None else f"{show(row['low'])} to {show(row['high'])}"
        chances = [row["chance_to_beat"].get(values[rival]["name"]) for rival in rivals]
        lines.append([str(at), *map(row.__getitem__, texts), str(row["runs"]), show(row["return_mean"])])
        lines[-1] += [show(row["iqm"]), interval, *("" if each is None else f"{each:.0%}" for each in chances)]
    return lines, len(texts) + 1


def _flat(values: Sequence[dict[str, Any]]) -> list[list[Any]]:
    plain = [name for name, value in values[0].items() if not isinstance(value, list | dict)]
    names = [row["name"] for row in values]
    body = [[*map(row.__getitem__, plain), *map(row["chance_to_beat"].get, names)] for row in values]
    return [[*plain, *(f"chance_to_beat {name}" for name in names)], *body]
