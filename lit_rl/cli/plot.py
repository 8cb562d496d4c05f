"""`lit-rl plot`."""

import argparse
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from lit_rl.cli.curves import Group, find_runs, group_runs, interval
from lit_rl.errors import ConfigError
from lit_rl.files import replacing

FORMATS = ("png", "svg", "pdf")
PANELS_ACROSS = 3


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
    from matplotlib import rc_context  # only now: the import takes half a second
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    envs = list(dict.fromkeys(group.env for group in groups))
    across, down = min(len(envs), PANELS_ACROSS), math.ceil(len(envs) / PANELS_ACROSS)
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none"}
    with rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(max(4.2 * across, 6.4), max(3.1 * down, 3.8)), layout="constrained")
        for at, env in enumerate(envs, 1):
            axes, shown = figure.add_subplot(down, across, at), [group for group in groups if group.env == env]
            lines = []
            for group in shown:
                steps, values = group.aligned()
                lines += axes.plot(steps, values.mean(0), marker="o" if len(steps) == 1 else None)
                axes.fill_between(steps, *interval(values), color=lines[-1].get_color(), alpha=0.2, linewidth=0)
            axes.set(title=env, xlabel="environment steps", ylabel=metric, xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.25)
            axes.legend(lines, [textwrap.fill(group.label(shown), 55) for group in shown], fontsize="small")
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
