"""`lit-rl train`."""

import argparse

from lit_rl.cli import run_folder
from lit_rl.cli.arguments import Options, expanded, number, parse_own
from lit_rl.cli.configs import SEARCH_SPACE
from lit_rl.cli.experiments.seeds import train_seeds
from lit_rl.cli.options import help_text
from lit_rl.cli.run_folder import Folder
from lit_rl.cli.single_run import train_run
from lit_rl.core.saving import checkpoint
from lit_rl.utils.errors import ConfigError


def train(args: list[str]) -> None:
    """Train an agent from a config or from options, on one seed or on several."""
    # These say where and how a run goes, not what it is, so they stay out of the config.
    parser = argparse.ArgumentParser(prog="lit-rl train", add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--run_dir", type=expanded)
    parser.add_argument("--resume", type=expanded)
    parser.add_argument("--seeds", type=number, nargs="+")
    parser.add_argument("--workers", type=number)
    parser.add_argument("-h", "--help", action="store_true")
    own, rest = parse_own(parser, args)
    if any(word.startswith(f"--{SEARCH_SPACE}") for word in rest):
        raise ConfigError(f"--{SEARCH_SPACE} is an option of lit-rl tune.")
    if own.seeds is None and own.workers is not None:
        raise ConfigError("--workers runs several --seeds side by side. For one run, see --model.subprocesses.")
    if own.seeds is not None and own.resume is not None:
        raise ConfigError("To finish runs of several seeds, repeat the command that began them, without --resume.")
    if own.seeds is not None and not own.help and not any(word.startswith("--print_config") for word in rest):
        return train_seeds(rest, own.seeds, own.run_dir, own.workers, replaced=len(args))

    folder = None if own.run_dir is None else Folder(own.run_dir.absolute(), own.run_dir)
    resumed = None
    if own.resume is not None:
        folder, resumed = run_folder.find_run(own.resume)
        if own.run_dir is not None and own.run_dir.resolve() != folder.path.resolve():
            raise ConfigError("A resumed run stays in its folder. Drop --run_dir, or copy the folder and resume that.")
        rest = [
            "--config",
            str(folder.given / checkpoint.CONFIG),
            *(resumed.migrated_options if resumed else []),
            *rest,
        ]
    options = Options(rest)
    if own.help:
        return print(help_text(options.algorithm))
    train_run(options, folder, resumed)
