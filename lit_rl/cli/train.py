"""`lit-rl train`."""

import argparse
import logging
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from lit_rl.callbacks import EnvStepProgressBar, MetricsFile, RunCheckpoints, RunSummary, WandbRun
from lit_rl.cli import run_folder, wandb_setup
from lit_rl.cli.configs import dump_yaml, read_config
from lit_rl.cli.options import help_text
from lit_rl.cli.parser import Options, TrainCLI, as_list
from lit_rl.core import checkpoint, loop
from lit_rl.core.module import RLModule
from lit_rl.errors import ConfigError, SaveError
from lit_rl.files import owning, replacing
from lit_rl.redaction import reveal

log = logging.getLogger("lit_rl")


def train(args: list[str]) -> None:
    """Train an agent from a config or from options."""
    # These say where a run goes, not what it is, so they stay out of the config.
    parser = argparse.ArgumentParser(prog="lit-rl train", add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--run_dir", type=lambda text: Path(text).expanduser())
    parser.add_argument("--resume", type=lambda text: Path(text).expanduser())
    parser.add_argument("-h", "--help", action="store_true")
    try:
        own, args = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise ConfigError(f"{error}.") from error

    resumed = None if own.resume is None else run_folder.find_run(own.resume)
    if resumed is not None:
        if own.run_dir is not None and own.run_dir.resolve() != resumed.folder.resolve():
            raise ConfigError("A resumed run stays in its folder. Drop --run_dir, or copy the folder and resume that.")
        args = ["--config", str(resumed.folder / checkpoint.CONFIG), *args]
    options = Options(args)
    if own.help:
        print(help_text(options.algorithm))
        return

    cli = TrainCLI(options)
    model = cli.model
    if resumed and read_config(resumed.folder / checkpoint.CONFIG).get("seed_everything") != cli.config.seed_everything:
        raise ConfigError("A resumed run goes on with its own random state. Drop --seed_everything.")
    folder = resumed.folder if resumed else own.run_dir or run_folder.new_folder(model)
    try:
        model.trainer = trainer = _make_trainer(cli, folder, resumed)  # refused here if it does not fit
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return trainer.fit(model)
        if loop.forks_or_spawns(trainer):
            raise ConfigError("At the command line, use --trainer.strategy ddp, which starts each rank as a command.")
        if not trainer.is_global_zero:
            return _follow(trainer, model, resumed)
        if not resumed:
            run_folder.require_unused(folder)
        model.check_inputs(resuming=resumed is not None)  # before anything is written
        with owning(folder):
            if not resumed:
                run_folder.require_unused(folder)  # Another process may have come and gone since.
            _fit(trainer, model, folder, resumed)
    except MisconfigurationException as error:
        raise ConfigError(str(error)) from error


def _make_trainer(cli: TrainCLI, folder: Path, resumed: run_folder.Resumed | None) -> Trainer:
    """The user's Trainer, with the callbacks and loggers that fill a run folder."""
    config = cli.resolved()
    settings = cli.config.trainer.clone()
    if settings.fast_dev_run:  # It leaves nothing behind, as in Lightning.
        settings.logger = False
    for spec in as_list(settings.logger):
        if spec.init_args.get("save_dir") == ".":
            spec.init_args.save_dir = str(folder)
        if wandb_setup.is_wandb(spec):
            wandb_setup.configure(spec, folder, resumed.wandb_id if resumed else None)
    arguments = vars(cli.instantiate("trainer", reveal(settings)))

    loggers, callbacks = as_list(arguments["logger"]), as_list(arguments["callbacks"])
    if settings.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(EnvStepProgressBar())
    if not settings.fast_dev_run:
        beside_model = {key: value for key, value in config.items() if key != "model"}
        callbacks += [WandbRun(logger, beside_model, folder) for logger in loggers if isinstance(logger, WandbLogger)]
        callbacks += [_SaveConfig(folder, config), RunSummary(folder)]
        if settings.enable_checkpointing is not False:
            callbacks.append(RunCheckpoints(folder))
    loggers.append(MetricsFile(folder))
    root = settings.default_root_dir or folder
    try:
        return Trainer(**arguments | {"logger": loggers, "callbacks": callbacks, "default_root_dir": root})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"trainer: {error}") from error


class _SaveConfig(Callback):
    """Writes `config.yaml` only once training starts, so that a refused command leaves the folder as it was."""

    worker_zero_only = True

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            with replacing(self.folder / checkpoint.CONFIG) as path:
                path.write_text(dump_yaml(self.config), "utf-8")


def _follow(trainer: Trainer, model: RLModule, resumed: run_folder.Resumed | None) -> None:
    """Train as one of ddp's other ranks. Rank 0 writes, speaks and gives the exit code of a run that is stopped."""
    log.setLevel(logging.ERROR)
    try:
        trainer.fit(model, ckpt_path=resumed.checkpoint if resumed else None, weights_only=True)
    except SystemExit:  # A launcher that sees one rank fail kills the others, and rank 0 may not have finished.
        if not trainer.interrupted:
            raise


def _fit(trainer: Trainer, model: RLModule, folder: Path, resumed: run_folder.Resumed | None) -> None:
    log.info("Run folder: %s", folder)
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            wandb_setup.start(logger)
    try:
        trainer.fit(model, ckpt_path=resumed.checkpoint if resumed else None, weights_only=True)
    except (Exception, SIGTERMException) as error:
        if trainer.received_sigterm and not isinstance(error, SaveError):  # It may have killed environments first.
            sys.exit(128 + signal.SIGTERM)  # Lightning's exit code would be 0.
        raise
    finally:
        if trainer.interrupted and model.env_steps and (folder / checkpoint.LAST).exists():
            log.info("To go on: lit-rl train --resume %s", shlex.quote(str(folder)))
    if resumed and model.env_steps == resumed.env_steps and not model.finished:
        raise ConfigError(
            "The run is already at one of the Trainer's limits. Lift it, with --trainer.max_steps -1, "
            "--trainer.max_epochs -1 or --trainer.max_time null."
        )
    if model.reached_goal:
        log.info("Reached a mean return of %g after %s steps.", model.stop_at_return, f"{model.env_steps:,}")
