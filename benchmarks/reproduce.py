"""Train shipped configs over several seeds, and write their scores and curves beside the published figures.

Stop it at any time. The same command continues where it stopped.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_rl.cli.arguments import Options
from lit_rl.cli.configs import bundled_names, find_config, read_config
from lit_rl.cli.curves import group_runs, interval
from lit_rl.cli.parser import TrainCLI
from lit_rl.cli.plot import draw
from lit_rl.core.saving.checkpoint import BEST, CONFIG, LAST
from lit_rl.utils.errors import LitRLError
from lit_rl.utils.files import owning, replacing

SCRIPTS = Path(__file__).parents[1] / "scripts"
EPISODES = 100
SCORES = "scores.json"
TABLE_START, TABLE_END = "<!-- reproduce.py writes from here -->", "<!-- to here -->"


class Published(NamedTuple):
    score: float
    steps: int
    source: str  # docs/results.md cites each
    seeds: int = 3  # how many this script trains


PUBLISHED = {
    "dqn/acrobot": Published(-76.6, 100_000, "Zoo"),
    "dqn/mountain_car": Published(-100.8, 120_000, "Zoo"),
    "dqn/lunar_lander": Published(154.4, 100_000, "Zoo"),
    "ddpg/mountain_car_continuous": Published(93.5, 300_000, "Zoo"),
    "td3/pendulum": Published(-151.9, 20_000, "Zoo"),
    "sac/pendulum": Published(-157.0, 20_000, "Zoo"),
    "ppo/cartpole": Published(500.0, 100_000, "Zoo"),
    "ppo/lunar_lander": Published(242.1, 1_000_000, "Zoo"),
    "ddpg/half_cheetah": Published(10_374, 1_000_000, "CleanRL", seeds=2),
    "td3/hopper": Published(3_135, 1_000_000, "CleanRL", seeds=2),
}


@cache
def _resolved_model(config: str) -> Any:
    return TrainCLI(Options(["--config", config])).resolved()["model"]


class Run(NamedTuple):
    config: str
    seed: int
    folder: Path

    def settings(self) -> dict[str, Any]:
        return dict(read_config(find_config(self.config))["model"]["init_args"])

    def require_current(self) -> None:
        """Exit if the shipped config no longer gives the settings that the folder was trained with."""
        if (self.folder / CONFIG).is_file():
            used, now = read_config(self.folder / CONFIG)["model"], _resolved_model(self.config)
            before, after = ({"algorithm": each["class_path"], **each["init_args"]} for each in (used, now))
            if changed := [name for name in before if before[name] != after.get(name)]:
                sys.exit(f"{self.folder} was trained with another {changed[0]}. Delete it, or give another --runs.")

    def finish(self) -> None:
        """Train what is left, and score both checkpoints."""
        if (self.folder / SCORES).is_file():
            return
        if (self.folder / LAST).is_file():
            self._call("train.py", "--resume", self.folder)
        else:
            if self.folder.exists():  # stopped before its first save
                with owning(self.folder):
                    shutil.rmtree(self.folder)
            self._call("train.py", "--config", self.config, "--seed_everything", self.seed, "--run_dir", self.folder)
        scores = {
            file.stem: json.loads(self._call("evaluate.py", self.folder / file, "--episodes", EPISODES, "--json"))
            for file in (BEST, LAST)
        }
        with replacing(self.folder / SCORES) as path:
            path.write_text(json.dumps(scores, indent=2) + "\n")

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())

    def _call(self, script: str, *options: Any) -> str:
        environ = {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1"} | dict(os.environ)
        command = [sys.executable, SCRIPTS / script, *options]
        done = subprocess.run(list(map(str, command)), env=environ, capture_output=True, text=True, check=False)
        if done.returncode:
            raise LitRLError(f"{self.folder}: {script} failed.\n{done.stderr[-2_000:]}")
        return done.stdout


def table(runs: list[Run]) -> str:
    def score(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.1f}"

    def summary(group: list[Run], which: str) -> str:
        returns = np.array([run.read(SCORES)[which]["return_mean"] for run in group])
        return f"{score(returns.mean())} ({' to '.join(map(score, interval(returns)))})"

    lines = [
        "| Config | Steps | Seeds | Best checkpoint | Last checkpoint | Published | Its steps |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
    ]
    for config in dict.fromkeys(run.config for run in runs):
        group, known = [run for run in runs if run.config == config], PUBLISHED.get(config)
        steps = max(run.read("summary.json")["env_steps"] for run in group)
        published = f"{score(known.score)}, {known.source} | {known.steps:,}" if known else " | "
        lines.append(
            f"| `{config}` | {steps:,} | {len(group)} | {summary(group, 'best')} | {summary(group, 'last')} "
            f"| {published} |"
        )
    return "\n".join(lines)


def write_page(page: Path, runs: list[Run]) -> None:
    """Write the table into the page's marked part, or else at its end. The plot goes beside it."""
    metric, groups = group_runs([run.folder for run in runs], None)
    draw(groups, metric, picture := page.with_suffix(".png"))
    before, _, rest = (page.read_text("utf-8") if page.exists() else "").partition(TABLE_START)
    part = f"{TABLE_START}\n{table(runs)}\n\n![Learning curves]({picture.name})\n{TABLE_END}"
    with replacing(page) as path:
        path.write_text(before + part + (rest.partition(TABLE_END)[2] or "\n"), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="such as dqn/acrobot (default: all published ones)"
    )
    parser.add_argument("--seeds", type=int, nargs="+", help="(default: 1 2 3, and 1 2 for MuJoCo)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time (default: one for each core)")
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"), help="(default: %(default)s)")
    parser.add_argument(
        "--page", type=Path, help="(default: docs/results.md for all configs, else results.md in --runs)"
    )
    options = parser.parse_args()
    if unknown := set(options.configs) - set(bundled_names()):
        parser.error(f"no such config: {', '.join(unknown)}. There are {', '.join(bundled_names())}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    runs = [
        Run(config, seed, options.runs / config / f"seed-{seed}")
        for config in dict.fromkeys(options.configs or PUBLISHED)
        for seed in dict.fromkeys(
            options.seeds or range(1, 1 + (PUBLISHED[config].seeds if config in PUBLISHED else 3))
        )
    ]
    page = options.page or (options.runs / "results.md" if options.configs else SCRIPTS.parent / "docs/results.md")
    _, marked, rest = (page.read_text("utf-8") if page.exists() else "").partition(TABLE_START)
    if marked and TABLE_END not in rest:
        sys.exit(f"{page} marks where the table starts, but not where it ends. Add the line {TABLE_END}")
    for run in runs:
        run.require_current()

    failed, pool = False, ThreadPoolExecutor(options.jobs)
    try:
        longest_first = sorted(runs, key=lambda run: -run.settings()["total_steps"])
        futures = {pool.submit(run.finish): run for run in longest_first}
        for future in as_completed(futures):
            run, error = futures[future], future.exception()
            print(error or f"{run.config}, seed {run.seed}: {run.read(SCORES)['best']['return_mean']:.1f}", flush=True)
            failed |= error is not None
    except KeyboardInterrupt:  # The running trainings get the signal too, and save themselves.
        sys.exit(130)
    finally:
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(1)
    write_page(page, runs)
    print(f"\n{table(runs)}\n\nWrote {page}")


if __name__ == "__main__":
    main()
