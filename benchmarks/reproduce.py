"""Train shipped configs over several seeds, and write their scores and curves beside the published figures.

Stop it at any time. The same command continues where it stopped.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NamedTuple

from lit_rl.callbacks.summary import read_summary
from lit_rl.cli.configs import bundled_names
from lit_rl.cli.experiments.compare import score_groups
from lit_rl.cli.experiments.curves import read_curves
from lit_rl.cli.experiments.groups import group_runs
from lit_rl.cli.experiments.jobs import worker_count
from lit_rl.cli.experiments.plot import draw
from lit_rl.cli.experiments.seeds import Run, finish_runs
from lit_rl.utils.errors import LitRLError
from lit_rl.utils.files import replacing

EPISODES = 100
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


def table(runs: dict[str, list[Run]], workers: int) -> str:
    def show(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.1f}"

    lines = [
        "| Config | Steps | Seeds | Last checkpoint | Range | Published | Its steps |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
    ]
    for config, seeds in runs.items():
        groups, known = group_runs([run.folder for run in seeds]), PUBLISHED.get(config)
        scores = score_groups(groups, "last", EPISODES, 0, workers)[0].returns.mean(1)
        steps = max(read_summary(run.folder)["env_steps"] for run in seeds)
        published = f"{show(known.score)}, {known.source} | {known.steps:,}" if known else " | "
        lines.append(
            f"| `{config}` | {steps:,} | {len(scores)} | {show(scores.mean())} "
            f"| {show(scores.min())} to {show(scores.max())} | {published} |"
        )
    return "\n".join(lines)


def write_page(page: Path, scores: str, runs: list[Run]) -> None:
    """Write the table into the page's marked part, or else at its end. The plot goes beside it."""
    metric, curves = read_curves([run.folder for run in runs])
    draw(curves, metric, picture := page.with_suffix(".png"))
    before, _, rest = (page.read_text("utf-8") if page.exists() else "").partition(TABLE_START)
    part = f"{TABLE_START}\n{scores}\n\n![Learning curves]({picture.name})\n{TABLE_END}"
    with replacing(page) as path:
        path.write_text(before + part + (rest.partition(TABLE_END)[2] or "\n"), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="such as dqn/acrobot (default: all published ones)"
    )
    parser.add_argument("--seeds", type=int, nargs="+", help="(default: 1 2 3, and 1 2 for MuJoCo)")
    parser.add_argument("--workers", type=int, help="runs at a time (default: one for each core)")
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"), help="(default: %(default)s)")
    parser.add_argument("--page", type=Path, help="(default: results.md in --runs)")
    options = parser.parse_args()
    if unknown := set(options.configs) - set(bundled_names()):
        parser.error(f"no such config: {', '.join(unknown)}. There are {', '.join(bundled_names())}")
    runs = {}
    for config in options.configs or PUBLISHED:
        seeds = options.seeds or range(1, 1 + (PUBLISHED[config].seeds if config in PUBLISHED else 3))
        runs[config] = [Run(["--config", config], seed, options.runs / config) for seed in dict.fromkeys(seeds)]
    page = options.page or options.runs / "results.md"
    _, marked, rest = (page.read_text("utf-8") if page.exists() else "").partition(TABLE_START)
    if marked and TABLE_END not in rest:
        sys.exit(f"{page} marks where the table starts, but not where it ends. Add the line {TABLE_END}")

    os.environ.setdefault("WANDB_MODE", "disabled")
    every = [run for seeds in reversed(runs.values()) for run in seeds]  # The longest are listed last.
    try:
        finish_runs(every, workers := worker_count(options.workers), "Runs")
        write_page(page, scores := table(runs, workers), [run for seeds in runs.values() for run in seeds])
    except LitRLError as error:
        sys.exit(str(error))
    print(f"{scores}\n\nWrote {page}")


if __name__ == "__main__":
    main()
