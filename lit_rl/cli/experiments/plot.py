"""`lit-rl plot`."""

import argparse
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.cli.arguments import expanded, number
from lit_rl.cli.experiments.curves import X_COLUMNS, Curves, read_curves
from lit_rl.cli.experiments.figures import saved_figure
from lit_rl.cli.experiments.groups import find_runs
from lit_rl.cli.experiments.statistics import t_quantile
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError

FORMATS = ("png", "svg", "pdf")
PANELS_ACROSS = 3
DASHES = ("-", "--", ":", "-.")
X_LABELS = {"steps": "environment steps", "seconds": "seconds of training"}
BANDS = {"interval": "its 95% confidence interval (Student's t)", "range": "their range"}
RUNS_FOR_INTERVAL = 5  # With fewer, the interval is so wide that it would hide the curves.


def plot(args: list[str]) -> None:
    """Draw learning curves: a panel for each environment, a line for each config, and a band over its seeds."""
    parser = argparse.ArgumentParser(prog="lit-rl plot", description=plot.__doc__)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", type=expanded, help="run folders, or folders that hold them")
    add("--metric", help="a column of metrics.csv (default: eval/return, or else episode/return)")
    add("--x_axis", choices=X_COLUMNS, default="steps", help="(default: steps)")
    add("--smoothing", type=number, default=1, metavar="N", help="average each run's latest N points (default: 1)")
    add("--band", choices=BANDS, help=f"(default: the 95%% interval from {RUNS_FOR_INTERVAL} runs, or else the range)")
    add("--labels", nargs="+", metavar="LABEL", help="one for each line, in the order of the folders")
    add("--title", help="shown above all panels")
    add("-o", "--output", type=expanded, default="curves.png", help="a .png, .svg or .pdf file (default: curves.png)")
    options = parser.parse_args(args)
    if options.output.suffix[1:].lower() not in FORMATS:
        raise ConfigError(f"--output must end in .png, .svg or .pdf, but is {options.output}.")
    smoothing = checks.count("--smoothing", options.smoothing)
    metric, lines = read_curves(find_runs(options.runs), options.metric, options.x_axis)
    draw(lines, metric, options.output, options.x_axis, smoothing, options.band, options.labels, options.title)
    print(f"Wrote {options.output}")


def band_of(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """The two edges of the band around values [runs, points]."""
    if kind == "range":
        return values.min(0), values.max(0)
    half = t_quantile(len(values) - 1) * values.std(0, ddof=1) / len(values) ** 0.5
    return values.mean(0) - half, values.mean(0) + half


def draw(
    lines: Sequence[Curves],
    metric: str,
    path: Path,
    x_axis: str = "steps",
    smoothing: int = 1,
    band: str | None = None,
    labels: Sequence[str] | None = None,
    title: str | None = None,
) -> None:
    from matplotlib.ticker import EngFormatter

    own = [line.group.label([each.group for each in lines]) for line in lines]
    if labels is not None and len(labels) != len(lines):
        raise ConfigError(f"--labels needs one label for each of these {len(lines)} lines: {'; '.join(own)}.")
    counts = [len(line.points) for line in lines]
    band = band or ("range" if any(1 < count < RUNS_FOR_INTERVAL for count in counts) else "interval")
    panels: dict[str, dict[int, str]] = {}
    for index, (line, label, count) in enumerate(zip(lines, labels or own, counts, strict=True)):
        panels.setdefault(line.group.env, {})[index] = f"{label} ({count} run{'s' * (count > 1)})"
    crowded = any(len(each) > 5 or max(map(len, each.values())) > 45 for each in panels.values())  # Legends go outside.
    across = 1 if crowded else min(len(panels), PANELS_ACROSS)
    down, height = math.ceil(len(panels) / across), max(3.1, 0.36 * max(map(len, panels.values())))
    with saved_figure(path, 13 if crowded else max(4.2 * across, 6.4), height * down + 0.4) as figure:
        for at, (env, shown) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, at)
            drawn = [_draw_line(axes, *lines[index].aligned(smoothing), band) for index in shown]
            axes.set(title=env, xlabel=X_LABELS[x_axis], ylabel=metric, xlim=(0, None))
            if x_axis == "steps":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if crowded else {}
            axes.legend(drawn, [textwrap.fill(label, 80) for label in shown.values()], fontsize="small", **place)
        notes = [f"A line is the mean of its runs, and a band is {BANDS[band]}."] * (max(counts) > 1)
        notes += [f"Each run is averaged over its latest {smoothing} points."] * (smoothing > 1)
        figure.supxlabel("\n".join(notes), fontsize="small", color="0.35")
        if title:
            figure.suptitle(title)


def _draw_line(axes: Any, x: np.ndarray, values: np.ndarray, band: str) -> Any:
    dashes = DASHES[len(axes.lines) // 10 % len(DASHES)]  # Colours repeat after ten lines.
    (line,) = axes.plot(x, values.mean(0), linestyle=dashes, marker="o" * (len(x) == 1))
    if len(values) > 1:
        axes.fill_between(x, *band_of(values, band), color=line.get_color(), alpha=0.2, linewidth=0)
    return line
