"""Train each algorithm at its default settings on the defaults suite, and print the scores of the last checkpoints.

Stop it at any time. The same command continues with the runs that are not finished.
"""

import argparse
import csv
import re
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from defaults_rows import EPISODES, ROWS, Row, in_other_units
from tqdm import tqdm

import lit_rl
from lit_rl.cli.experiments.jobs import Job, raise_errors, run_jobs, worker_count
from lit_rl.core.settings import built_in

Policy = Callable[[Any], Any]
MakeEnv = Callable[[], gym.Env]


def train_lit_rl(row: Row, make_env: MakeEnv, seed: int) -> Policy:
    L.seed_everything(seed, verbose=False)
    model = getattr(lit_rl, row.algorithm)(make_env, total_steps=row.steps)
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator="cpu", **quiet).fit(model)
    return lit_rl.Policy(model)


def train_sb3(row: Row, make_env: MakeEnv, seed: int, normalize: bool = False) -> Policy:
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = make_vec_env(make_env, seed=seed)
    boxes = normalize and isinstance(envs.observation_space, gym.spaces.Box)  # It takes no other space.
    envs = VecNormalize(envs, norm_obs=boxes) if normalize else envs
    model = getattr(stable_baselines3, row.algorithm)("MlpPolicy", envs, seed=seed, device="cpu").learn(row.steps)
    return lambda obs: model.predict(envs.normalize_obs(obs) if boxes else obs, deterministic=True)[0]


LIBRARIES: dict[str, Callable[[Row, MakeEnv, int], Policy]] = {
    "lit_rl": train_lit_rl,
    "lit_rl-other-units": train_lit_rl,
    "sb3": train_sb3,
    "sb3-normalized": partial(train_sb3, normalize=True),
}
NOT_IN_SB3 = ("REINFORCE", "A3C", "DiscreteDDPG")
BREAK_VEC_NORMALIZE = ("FrozenLake-v1/DQN", "Taxi-v4/DQN")  # With replay, it fails on Discrete observations.


class Result(NamedTuple):
    score: float
    seconds: float


class Run(NamedTuple):
    library: str
    row: Row
    seed: int

    @property
    def key(self) -> tuple[str, ...]:
        """It holds a checksum of lit_rl's defaults, so that a change to them is not hidden by old results."""
        algorithm = getattr(lit_rl, self.row.algorithm)
        known = built_in(algorithm) | {"default_n_steps": getattr(algorithm, "default_n_steps", None)}
        defaults = sorted(known.items()) if "lit_rl" in self.library else []
        return self.library, self.row.name, str(self.seed), f"{zlib.crc32(str(defaults).encode()):08x}"

    def make_env(self) -> tuple[gym.Env, float]:
        env = self.row.make_env()
        return in_other_units(env, self.seed) if self.library.endswith("other-units") else (env, 1.0)

    def finish(self) -> list[str]:
        """Train and score. Returns a line of the results file."""
        torch.set_num_threads(1)
        started = time.process_time()
        policy = LIBRARIES[self.library](self.row, lambda: self.make_env()[0], self.seed)
        seconds, (env, reward_factor) = time.process_time() - started, self.make_env()
        score = self.row.score(lit_rl.evaluate(policy, env, EPISODES)["return_mean"] / reward_factor)
        return [*self.key, f"{score:.6g}", f"{seconds:.1f}"]


def read(file: Path, runs: list[Run]) -> dict[Run, Result]:
    """The results of those runs that are finished."""
    _, *lines = csv.reader(file.read_text().splitlines())
    found = {tuple(key): Result(float(score), float(seconds)) for *key, score, seconds in lines}
    return {run: found[run.key] for run in runs if run.key in found}


def append(file: Path, line: list[str]) -> None:
    with file.open("a") as stream:
        csv.writer(stream, lineterminator="\n").writerow(line)


def keep(file: Path, result: Any) -> None:
    raise_errors(result)
    append(file, result)
    tqdm.write("{0}, {1}, seed {2}: {4} in {5} s".format(*result), file=sys.stderr)


def table(finished: dict[Run, Result], rows: list[Row], libraries: list[str]) -> str:
    """Each cell has the median score, the seeds that reach the floor, and the median seconds. A miss is in bold."""
    lines = [["Task", "Algorithm", "Steps", "Floor", *libraries], ["---"] * 2 + ["---:"] * (2 + len(libraries))]
    held: dict[str, list[bool]] = {library: [] for library in libraries}
    for row in rows:
        lines.append([row.task, row.algorithm, f"{row.steps // 1_000}k", f"{row.floor:,g}"])
        for library in libraries:
            results, cell = [each for run, each in finished.items() if (run.library, run.row) == (library, row)], ""
            if scores := [result.score for result in results]:
                held[library].append(row.holds(scores))
                median, seconds = np.median(results, axis=0)
                cell = f"{median:,.{2 if abs(median) < 10 else 0}f}"
                cell = cell if held[library][-1] else f"**{cell}**"
                cell += f", {sum(score >= row.floor for score in scores)}/{len(scores)}, {seconds:.0f} s"
            lines[-1].append(cell)
    lines.append(["Rows that hold", "", "", "", *[f"{sum(each)} of {len(each)}" for each in held.values()]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a pattern for TASK/ALGORITHM, such as Pendulum or /DQN")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--seeds", type=int, nargs="+", help="(default: five, and fewer for slow and held-out tasks)")
    parser.add_argument("--workers", type=int, help="runs at a time (default: one for each core)")
    parser.add_argument("--results", type=Path, default=Path("runs/defaults.csv"), help="(default: %(default)s)")
    parser.add_argument("--table", action="store_true", help="only print the results so far")
    options = parser.parse_args()
    if not (rows := [row for row in ROWS if re.search(options.rows, row.name)]):
        parser.error(f"no row matches {options.rows}. There are {', '.join(row.name for row in ROWS)}")
    runs = [
        Run(library, row, seed)
        for library in options.libraries
        for row in rows
        for seed in options.seeds or row.seeds
        if library.startswith("lit_rl") or row.algorithm not in NOT_IN_SB3
        if library != "sb3-normalized" or row.name not in BREAK_VEC_NORMALIZE
    ]
    if not options.results.exists():
        options.results.parent.mkdir(parents=True, exist_ok=True)
        append(options.results, ["library", "row", "seed", "defaults", "score", "seconds"])
    finished = read(options.results, runs)
    # Seed by seed, so that a suite that is cut short has something on every row.
    left = sorted((run for run in runs if run not in finished), key=lambda run: run.seed - run.row.seeds[0])
    if left and not options.table:
        jobs = [Job(f"{run.row.name} {run.seed}", run.finish, partial(keep, options.results)) for run in left]
        run_jobs(jobs, worker_count(options.workers), "Runs")
    print(table(read(options.results, runs), rows, options.libraries))


if __name__ == "__main__":
    main()
