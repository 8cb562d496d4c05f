"""The benchmark's workloads, and one timed run of lit_rl."""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parent

_DQN = {
    "env": "CartPole-v1",
    "learning_rate": 1e-3,
    "learning_starts": 1_000,
    "target_update_interval": 250,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.05,
}
_DDPG = {
    "env": "Pendulum-v1",
    "learning_rate": 1e-3,
    "learning_starts": 1_000,
    "gamma": 0.98,
    "noise_scale": 0.1,
    "noise_final_scale": 0.1,
}
A2C = {"env": "CartPole-v1", "hidden_sizes": [64, 64], "num_envs": 8, "n_steps": 5, "optimizer": "torch.optim.Adam"}
_SMALL = {"hidden_sizes": [64, 64], "train_freq": 1, "gradient_steps": 1}
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "dqn_small": ("DQN", _DQN | _SMALL | {"batch_size": 32, "total_steps": 20_000}),
    "ddpg_small": ("DDPG", _DDPG | _SMALL | {"batch_size": 64, "total_steps": 16_000}),
    "dqn_zoo": (
        "DQN",
        _DQN
        | {"hidden_sizes": [256, 256], "batch_size": 64, "train_freq": 256, "gradient_steps": 128}
        | {"learning_rate": 2.3e-3, "target_update_interval": 10, "total_steps": 20_480},
    ),
    "ddpg_zoo": ("DDPG", _DDPG | _SMALL | {"hidden_sizes": [400, 300], "batch_size": 256, "total_steps": 5_000}),
    "a2c": ("A2C", A2C | {"total_steps": 120_000}),
}


@dataclass
class Result:
    steps_per_second: float  # after the warm-up
    seconds: float  # from process start to exit
    megabytes: float  # peak resident size
    updates: int
    returns: float  # the mean of the last ten training episodes or so


def warm_up(settings: dict[str, Any]) -> int:
    """Where timing starts: past the random steps and past any compilation."""
    return int(settings["total_steps"]) // 4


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
    options: list[Any], seed: int, cache: Path | None = None, watch: Callable[[int], None] | None = None
) -> tuple[list[dict[str, str]], int, float, float]:
    """A run's rows of metrics, updates, seconds and peak megabytes."""
    environ = os.environ | {"WANDB_MODE": "offline"} | ({"TORCHINDUCTOR_CACHE_DIR": str(cache)} if cache else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [SCRIPTS / "train.py", *options, "--seed_everything", seed, "--run_dir", folder]
        _, seconds, megabytes = run(command, environ, watch)
        rows = list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))
        return rows, json.loads(Path(folder, "summary.json").read_text())["updates"], seconds, megabytes


def rate(first: dict[str, str], last: dict[str, str]) -> float:
    """Steps a second between two rows."""
    steps, elapsed = (float(last[name]) - float(first[name]) for name in ("env_steps", "time/seconds"))
    return steps / elapsed


def run_lit_rl(options: list[Any], settings: dict[str, Any], seed: int, cache: Path | None = None) -> Result:
    rows, updates, seconds, megabytes = train(options, seed, cache)
    first = next(row for row in rows if int(row["env_steps"]) >= warm_up(settings))
    returns = [float(row["episode/return"]) for row in rows if row["episode/return"]]
    return Result(rate(first, rows[-1]), seconds, megabytes, updates, statistics.fmean(returns[-10:]))


def as_options(algorithm: str, settings: dict[str, Any]) -> list[str]:
    """The peers do not evaluate, so neither does lit_rl. Logging, W&B and checkpoints stay on."""
    return ["--model", algorithm, "--model.eval_episodes=0", *(f"--model.{k}={v}" for k, v in settings.items())]
