"""What a fit says as it ends."""

import logging
import shlex
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rl.core.saving.checkpoint import BEST, LAST
from lit_rl.core.trainer.best_and_last import BestAndLast
from lit_rl.core.trainer.reporting import format_return
from lit_rl.utils.errors import log
from lit_rl.utils.specs import UNSAVED


def print_outcome(trainer: Any, module: Any) -> None:
    """The best and last scores, the checkpoint, and how to evaluate it. A quietened `lit_rl` logger turns it off."""
    if log.level > logging.INFO:
        return
    reporter, lines = module.reporter, [f"Trained for {module.env_steps:,} steps."]
    if reporter.best is not None:
        (best, steps, _), last = reporter.best, reporter.latest["eval/return"]
        lines[0] += f" Best evaluation: {format_return(best)}, at {steps:,} steps. Last: {format_return(last)}."
    elif (mean := reporter.episodes.return_mean) is not None:
        lines[0] += f" Mean return of the latest training episodes: {format_return(mean)}."
    elif scores := {name: value for name, value in reporter.latest.items() if name.startswith("eval/")}:
        lines[0] += f" Held out: {', '.join(f'{name[5:]} {value:.4g}' for name, value in scores.items())}."
    savers = sorted(trainer.checkpoint_callbacks, key=lambda each: not hasattr(each, "save_interrupted"))
    names = ("best_model_path", "last_model_path")
    found = ((each, file) for each in savers for name in names if (file := getattr(each, name, None)))
    for saver, path in islice(found, 1):
        with suppress(ValueError, OSError):
            path = Path(path).relative_to(Path.cwd())
        lines += [f"Checkpoint: {path}{_choice(saver)}", f"To evaluate it: {_command(Path(path), module)}"]
    print(*lines, sep="\n", file=sys.stderr)


def _choice(saver: Any) -> str:
    """How a ModelCheckpoint of the user's chose the file, which then need not hold the best evaluation."""
    if not isinstance(saver, ModelCheckpoint) or isinstance(saver, BestAndLast):
        return ""
    return f" (the best by {saver.monitor})" if saver.monitor and saver.best_model_path else " (the latest saved)"


def _command(file: Path, module: Any) -> str:
    if UNSAVED in str(module.hparams):  # The command line cannot build what the checkpoint could not store.
        return f"lit_rl.evaluate(lit_rl.load_policy({str(file)!r}), env)"
    in_run_folder = file.parts[-2:] == BEST.parts or (file.parts[-2:] == LAST.parts and module.reporter.best is None)
    env = "" if module.can_play else " --env YOUR_ENV"
    return f"lit-rl evaluate {shlex.quote(str(file.parents[1] if in_run_folder else file))}{env}"
