"""`lit-rl plot`."""

import argparse
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_rl.cli.curves import Group, find_runs, group_runs, interval
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.files import replacing

FORMATS = ("png", "svg", "pdf")
PANELS_ACROSS = 3
DASHES = ("-", "--", ":", "-.")
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def plot(args: list[str]) -> None:
    """Draw learning curves: a panel for each environment, a line for each config, and a band over its seeds."""
    parser = argparse.ArgumentParser(prog="lit-rl plot", description=plot.__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold them")
    parser.add_argument("--metric", help="a column of metrics.csv (default: eval/return, or else episode/return)")
    parser.add_argument("-o", "--output", default="curves.png", help="a .png, .svg or .pdf file (default: curves.png)")
    options = parser.parse_args(args)
    output = Path(options.output).expanduser()
    if output.suffix[1:].lower() not in FORMATS:
        raise ConfigError(f"--output must end in .png, .svg or .pdf, but is {output}.")
    metric, groups = group_runs(find_runs(Path(run).expanduser() for run in options.runs), options.metric)
    draw(groups, metric, output)
    print(f"Wrote {output}")


def draw(groups: Sequence[Group], metric: str, path: Path) -> None:
    from matplotlib import rc_context  # Imported here, because it takes half a second.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = {env: [group for group in groups if group.env == env] for env in dict.fromkeys(g.env for g in groups)}
    labels = {env: [group.label(shown) for group in shown] for env, shown in panels.items()}
    crowded = any(len(each) > 5 or max(map(len, each)) > 45 for each in labels.values())  # Legends then go outside.
    across = 1 if crowded else min(len(panels), PANELS_ACROSS)
    down, height = math.ceil(len(panels) / across), max(3.1, 0.36 * max(map(len, labels.values())))
    with rc_context(STYLE):
        figure = Figure(figsize=(13 if crowded else max(4.2 * across, 6.4), height * down), layout="constrained")
        for at, (env, shown) in enumerate(panels.items(), 1):
            axes, lines = figure.add_subplot(down, across, at), []
            for index, group in enumerate(shown):
                steps, values = group.aligned()
                look: Any = {"linestyle": DASHES[index // 10 % len(DASHES)], "marker": "o" * (len(steps) == 1)}
                lines += axes.plot(steps, values.mean(0), **look)  # Colours repeat after ten lines.
                axes.fill_between(steps, *interval(values), color=lines[-1].get_color(), alpha=0.2, linewidth=0)
            axes.set(title=env, xlabel="environment steps", ylabel=metric, xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.25)
            place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if crowded else {}
            axes.legend(lines, [textwrap.fill(label, 80) for label in labels[env]], fontsize="small", **place)
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
