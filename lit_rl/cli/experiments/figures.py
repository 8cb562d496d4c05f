"""What all figures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_rl.utils.files import replacing

STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"axes.grid": True, "grid.alpha": 0.25}


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """A figure of that many inches, which is written at the end of the block."""
    from matplotlib import rc_context  # Imported here, because it takes half a second.
    from matplotlib.figure import Figure

    with rc_context(STYLE):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
