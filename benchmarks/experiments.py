"""Measure `--seeds` and `lit-rl tune`. docs/experiments.md has the method. The first two need an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
from defaults_rows import EVERYDAY, LEVELS, ROWS

from lit_rl.cli.experiments.jobs import worker_count
from lit_rl.core.saving.checkpoint import LAST

HERE = Path(__file__).absolute().parent
ENVIRON = os.environ | {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
}
TRIALS, TRIAL_STEPS = 20, 10_240
POOR = {"learning_rate": "1e-5", "gamma": "0.5", "hidden_sizes": "[4]"}
TASKS = {"CartPole-v1/PPO": 30_000, "Pendulum-v1/SAC": 6_000, "Queue/DQN": 15_000}  # with the steps of a trial


def lit_rl(*args: Any) -> str:
    command = [sys.executable, "-m", "lit_rl", *map(str, args)]
    return subprocess.run(command, env=ENVIRON, stdout=subprocess.PIPE, text=True, check=True).stdout


def seconds_for(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def seeds() -> Iterator[str]:
    train, each = ("train", "--config", "ddpg/pendulum", "--model.total_steps", 6_000), range(1, 11)
    in_turn = seconds_for(lambda: [lit_rl(*train, "--seed_everything", n, "--run_dir", f"a/seed-{n}") for n in each])
    together = seconds_for(lambda: lit_rl(*train, "--seeds", *each, "--run_dir", "b"))
    pairs = ([torch.load(Path(side, f"seed-{n}", LAST))["state_dict"].values() for side in "ab"] for n in each)
    same = sum(all(map(torch.equal, *pair)) for pair in pairs)
    yield f"{together:.0f} s against {in_turn:.0f} s in turn: {together / in_turn:.2f}x. {same} have the same weights."


def zoo() -> Iterator[str]:
    """The Zoo's `--n-jobs` uses threads, so it gets its faster form: a process for each core, on one storage."""

    def theirs() -> None:
        command = [sys.executable, str(HERE / "experiments_zoo.py"), str(TRIALS), str(TRIAL_STEPS)]
        processes = [subprocess.Popen(command, env=ENVIRON, stdout=sys.stderr) for _ in range(worker_count(None))]
        if {process.wait() for process in processes} != {0}:
            sys.exit("The Zoo failed.")

    tune = "tune", "--model", "PPO", "--model.env", "Pendulum-v1", "--model.total_steps", TRIAL_STEPS
    ours, peer = seconds_for(lambda: lit_rl(*tune, "--trials", TRIALS, "--finalists", 0)), seconds_for(theirs)
    yield f"{3_600 * TRIALS / ours:,.0f} trials an hour against {3_600 * TRIALS / peer:,.0f}: {peer / ours:.2f}x."


def rescue() -> Iterator[str]:
    poor = [word for name, value in POOR.items() for word in (f"--model.{name}={value}", f"--search_space.{name}=true")]
    for row in (row for row in ROWS if row.name in TASKS):
        env, study = ["--model.env", row.task], Path(row.task)
        if row.task in EVERYDAY:
            env = [f"--model.env=everyday:{row.task}", f"--model.env_kwargs.levels={LEVELS}"]
        model = "--model", row.algorithm, *env, "--model.total_steps", TASKS[row.name]
        print(lit_rl("tune", *model, *poor, "--seed_everything", 1, "--study_dir", study), file=sys.stderr)
        lit_rl("train", "--config", study / "best.yaml", "--seeds", 11, 12, 13, "--run_dir", study / "best")
        scored = json.loads(lit_rl("compare", study / "best", study / "finalists/start", "--checkpoint=last", "--json"))
        scores = {each["name"]: [round(row.score(score), 2) for score in each["run_returns"]] for each in scored}
        yield f"{row.name}, with a floor of {row.floor}: {scores}"


CHECKS = {check.__name__: check for check in (seeds, zoo, rescue)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=CHECKS, help="(default: all)")
    for name in parser.parse_args().checks or CHECKS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for line in CHECKS[name]():
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
