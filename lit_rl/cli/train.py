"""`lit-rl train`."""

import argparse
import logging
import shlex
import signal
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_rl.callbacks import EnvStepProgressBar, MetricsFile, RunCheckpoints, RunSummary, WandbRun
from lit_rl.cli import run_folder, wandb_setup
from lit_rl.cli.arguments import Options
from lit_rl.cli.edits import as_list
from lit_rl.cli.options import help_text
from lit_rl.cli.parser import TrainCLI
from lit_rl.cli.resuming import AT_A_LIMIT, Resumed
from lit_rl.cli.run_folder import Folder
from lit_rl.cli.run_record import RunRecord
from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint
from lit_rl.core.trainer import loop
from lit_rl.strategies.hogwild import MAX_WORKERS
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, SaveError, log
from lit_rl.utils.files import owning
from lit_rl.utils.redaction import hide, reveal
from lit_rl.utils.yaml_text import dump_yaml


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

    working_folder = Path.cwd()  # An environment may change it.
    folder = None if own.run_dir is None else Folder(own.run_dir.absolute(), own.run_dir)
    resumed = None
    if own.resume is not None:
        folder, resumed = run_folder.find_run(own.resume)
        if own.run_dir is not None and own.run_dir.resolve() != folder.path.resolve():
            raise ConfigError("A resumed run stays in its folder. Drop --run_dir, or copy the folder and resume that.")
        migrated = [f"--model.{name}={value}" for name, value in resumed.migrated.items()] if resumed else []
        args = ["--config", str(folder.given / checkpoint.CONFIG), *migrated, *args]
    options = Options(args)
    if own.help:
        print(help_text(options.algorithm))
        return

    cli = TrainCLI(options)
    model = cli.model
    if folder is None:
        folder = Folder(working_folder / (name := run_folder.new_name(model)), name)
    try:
        with chdir(working_folder):
            config = cli.resolved()
            model.trainer = trainer = _make_trainer(cli, config, folder.path, resumed)  # This checks its settings.
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return trainer.fit(model)
        if loop.forks_or_spawns(trainer):
            raise ConfigError("At the command line, use --trainer.strategy ddp, which starts each rank as a command.")
        if resumed and not resumed.has_work(model, trainer, config):
            return log.warning("This run has already finished. To go on, raise total_steps or stop_at_return.")
        if not trainer.is_global_zero:
            return _fit_other_rank(trainer, model, resumed)
        if not resumed:
            run_folder.require_free(folder)
        _check_inputs(model, resuming=resumed is not None)
        with owning(folder.path, folder.given):
            if not resumed:
                run_folder.clear(folder)
            log.info("Run folder: %s", folder)
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    wandb_setup.start(logger, working_folder)
            _fit(trainer, model, folder, resumed)
    except MisconfigurationException as error:
        raise ConfigError(str(error)) from error


def _check_inputs(model: RLModule, resuming: bool) -> None:
    """Refuse what a fit would refuse, before anything is written."""
    _ = model.dataset, model.eval_episodes and model.eval_envs.factory
    if not resuming:
        model.load_initial_weights()


def _make_trainer(cli: TrainCLI, config: dict[str, Any], folder: Path, resumed: Resumed | None) -> Trainer:
    """The user's Trainer, with the callbacks and loggers that fill a run folder."""
    settings = cli.config.trainer.clone()
    if settings.fast_dev_run:  # It leaves nothing behind, as in Lightning.
        settings.logger = False
    for spec in as_list(settings.logger):
        if (save_dir := reveal(spec.init_args.get("save_dir"))) and "://" not in str(save_dir):
            spec.init_args.save_dir = str(folder if save_dir == "." else Path(save_dir).absolute())
        if wandb_setup.is_wandb(spec):
            if resumed and resumed.wandb.get("id"):
                before = as_list((resumed.config.get("trainer") or {}).get("logger"))
                wandb_setup.continue_run(spec, folder, resumed.wandb, before)
            wandb_setup.configure(spec, folder)
    arguments = vars(cli.instantiate("trainer", reveal(settings)))

    loggers, callbacks = as_list(arguments["logger"]), as_list(arguments["callbacks"])
    if settings.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(EnvStepProgressBar())
    if not settings.fast_dev_run:
        beside_model, public = {key: value for key, value in config.items() if key != "model"}, dump_yaml(hide(config))
        callbacks += [WandbRun(each, beside_model, folder, public) for each in loggers if isinstance(each, WandbLogger)]
        callbacks += [RunRecord(folder, config), RunSummary(folder)]
        if settings.enable_checkpointing is not False:
            callbacks.append(RunCheckpoints(folder))
    loggers.append(MetricsFile(folder))
    root = arguments["default_root_dir"] or folder
    root = root if "://" in str(root) else Path(root).expanduser().absolute()
    if isinstance(devices := arguments["devices"], int):  # Lightning would first build a list of that length.
        checks.count("devices", devices, minimum=-1, maximum=MAX_WORKERS)
    try:
        return Trainer(**arguments | {"logger": loggers, "callbacks": callbacks, "default_root_dir": root})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"trainer: {error}") from error


def _fit_other_rank(trainer: Trainer, model: RLModule, resumed: Resumed | None) -> None:
    """Train as a ddp rank above 0. Only rank 0 writes files, prints, and exits with an error when interrupted."""
    log.setLevel(logging.ERROR)
    try:
        trainer.fit(model, ckpt_path=resumed.checkpoint if resumed else None, weights_only=True)
    except SystemExit:  # A launcher that sees one rank fail kills the others, and rank 0 may not have finished.
        if not trainer.interrupted:
            raise


def _fit(trainer: Trainer, model: RLModule, folder: Folder, resumed: Resumed | None) -> None:
    try:
        trainer.fit(model, ckpt_path=resumed.checkpoint if resumed else None, weights_only=True)
    except Exception as error:
        if trainer.received_sigterm and not isinstance(error, SaveError):  # SIGTERM may have killed subprocesses first.
            sys.exit(128 + signal.SIGTERM)
        raise
    finally:
        if trainer.interrupted and model.env_steps and (folder.path / checkpoint.LAST).exists():
            log.info("To go on: lit-rl train --resume %s", shlex.quote(str(folder)))
    if resumed and model.env_steps == resumed.env_steps and not model.finished:
        raise ConfigError(AT_A_LIMIT)
    if model.reached_goal:
        log.info("Reached a mean return of %g after %s steps.", model.stop_at_return, f"{model.env_steps:,}")
