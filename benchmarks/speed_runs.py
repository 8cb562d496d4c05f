"""One timed run of lit_rl or of a peer, and what is concluded from such runs."""

import csv
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speed_workloads import Settings, warm_up

SCRIPTS = Path(__file__).parents[1] / "scripts"


@dataclass
class Result:
    steps_per_second: float  # after the warm-up
    seconds: float  # from process start to exit
    megabytes: float  # peak resident size
    updates: int
    returns: float  # the mean of the last ten training episodes or so


def medians(runs: dict[str, list[Result]]) -> dict[str, Result]:
    return {
        name: Result(*map(statistics.median, zip(*(vars(result).values() for result in results), strict=True)))
        for name, results in runs.items()
    }


@dataclass
class Finding:
    what: str
    value: float
    target: float | None = None
    at_least: bool = False  # or else at most

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.value >= self.target if self.at_least else self.value <= self.target

    def __str__(self) -> str:
        if self.target is None:
            return f"{self.what}: {self.value:.3g}"
        bound = f"at {'least' if self.at_least else 'most'} {self.target:.3g}"
        return f"{self.what}: {self.value:.3g} ({bound}: {'met' if self.met else 'MISSED'})"


Findings = Iterator[Finding]


def run(
    command: list[Any], environ: dict[str, str], watch: Callable[[int], None] | None = None
) -> tuple[str, float, float]:
    """A process's output, seconds and peak megabytes. `watch` gets its id, in a thread."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output, stderr=errors, env=environ)
        if watch is not None:
            threading.Thread(target=watch, args=[process.pid], daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        return output.read(), seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def train(
    options: list[Any], seed: int, watch: Callable[[int], None] | None = None
) -> tuple[list[dict[str, str]], int, float, float]:
    """A run's rows of metrics, updates, seconds and peak megabytes."""
    environ = os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": str(Path(__file__).parent)}
    with tempfile.TemporaryDirectory() as folder:
        command = [SCRIPTS / "train.py", *options, "--seed_everything", seed, "--run_dir", folder]
        _, seconds, megabytes = run(command, environ, watch)
        rows = list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))
        return rows, json.loads(Path(folder, "summary.json").read_text())["updates"], seconds, megabytes


def rate(first: dict[str, str], last: dict[str, str]) -> float:
    """Steps a second between two rows."""
    steps, elapsed = (float(last[name]) - float(first[name]) for name in ("env_steps", "time/seconds"))
    return steps / elapsed


def run_lit_rl(options: list[Any], settings: Settings, seed: int) -> Result:
    rows, updates, seconds, megabytes = train(options, seed)
    first = next(row for row in rows if int(row["env_steps"]) >= warm_up(settings))
    returns = [float(row["episode/return"]) for row in rows if row.get("episode/return")]
    return Result(rate(first, rows[-1]), seconds, megabytes, updates, statistics.fmean(returns[-10:] or [math.nan]))


def run_peer(library: str, algorithm: str, settings: Settings, seed: int, cores: int, device: str = "cpu") -> Result:
    job = dict(library=library, algorithm=algorithm, settings=settings, seed=seed, cores=cores, device=device)  # noqa: C408
    output, seconds, megabytes = run([Path(__file__).with_name("speed_peer.py"), json.dumps(job)], dict(os.environ))
    return Result(seconds=seconds, megabytes=megabytes, **json.loads(output.splitlines()[-1]))


def as_options(algorithm: str, settings: Settings) -> list[str]:
    """The peers do not evaluate, so neither does lit_rl. Logging, W&B and checkpoints stay on."""
    return ["--model", algorithm, "--model.eval_episodes=0", *(f"--model.{k}={v}" for k, v in settings.items())]
