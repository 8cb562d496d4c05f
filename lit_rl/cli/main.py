"""The entry point: picks the command, and turns lit_rl's errors into one message."""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Sequence
from traceback import format_exception

from tqdm import tqdm

from lit_rl.cli.evaluate import evaluate
from lit_rl.cli.experiments.compare import compare
from lit_rl.cli.experiments.plot import plot
from lit_rl.cli.experiments.tune import tune
from lit_rl.cli.export import export
from lit_rl.cli.play import play
from lit_rl.cli.record import record
from lit_rl.cli.train import train
from lit_rl.utils.errors import ConfigError, LitRLError, log, scrub

COMMANDS = {command.__name__: command for command in (train, tune, evaluate, compare, plot, play, record, export)}


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


def main(args: Sequence[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    listing = "\n".join(f"  {name:10}{command.__doc__}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="lit-rl",
        description=f"Reinforcement learning as PyTorch Lightning modules.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    command = COMMANDS[parser.parse_args(args[:1]).command]

    sys.path.append(os.getcwd())  # so that `my_module:MyEnv-v0` and class paths find the user's own files
    log.handlers, log.propagate = [_AboveProgressBar()], False
    log.setLevel(logging.INFO)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    sys.excepthook = lambda _, error, __: print(scrub("".join(format_exception(error))), end="", file=sys.stderr)
    gc.freeze()  # Otherwise each full garbage collection scans the million objects of the imported libraries.
    try:
        command(list(args[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except LitRLError as error:
        log.error("Error: %s", error)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    finally:
        # Triton reports frozen objects as leaked. Unfreezing slows the exit by a second, so it is not done always.
        if "triton" in sys.modules:
            gc.unfreeze()
