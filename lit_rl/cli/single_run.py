"""Trains one run in its folder."""

import logging
import shlex
import signal
import sys
from collections.abc import Callable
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
from lit_rl.cli.parser import TrainCLI
from lit_rl.cli.resuming import AtALimit, Resumed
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


def train_run(
    options: Options,
    folder: Folder | None,
    resumed: Resumed | None = None,
    bar: ProgressBar | None = None,
    check: Callable[[dict[str, Any]], None] = lambda _: None,
) -> None:
    """Train in a folder, or else in a new one.

    Args:
        bar: Replaces the usual progress bar, whatever the options say.
        check: Gets the full config before anything is written, and may refuse it.
    """
    working_folder = Path.cwd()  # An environment may change it.
    cli = TrainCLI(options)
    model = cli.model
    if folder is None:
        folder = Folder(working_folder / (name := run_folder.new_name(model)), name)
    try:
        with chdir(working_folder):
            check(config := cli.resolved())
            model.trainer = trainer = _make_trainer(cli, config, folder.path, resumed, bar)  # checks its settings
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return trainer.fit(model)
        if loop.forks_or_spawns(trainer):
            raise ConfigError("At the command line, use --trainer.strategy ddp, which starts each rank as a command.")
        if resumed and not resumed.has_work(model, trainer, config):
            return log.info("This run has already finished. To go on, raise total_steps or stop_at_return.")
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


def _make_trainer(
    cli: TrainCLI, config: dict[str, Any], folder: Path, resumed: Resumed | None, bar: ProgressBar | None
) -> Trainer:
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
    if bar is not None:
        callbacks = [*(each for each in callbacks if not isinstance(each, ProgressBar)), bar]
        arguments["enable_progress_bar"] = True
    elif settings.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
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
        raise AtALimit
    if model.reached_goal:
        log.info("Reached a mean return of %g after %s steps.", model.stop_at_return, f"{model.env_steps:,}")
