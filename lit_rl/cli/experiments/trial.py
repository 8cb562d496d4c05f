"""The parts of a study that build a model, and so run as jobs."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lit_rl.callbacks.summary import read_summary
from lit_rl.cli.arguments import Options
from lit_rl.cli.experiments import search_space
from lit_rl.cli.experiments.jobs import JobProgress, ask
from lit_rl.cli.experiments.search_space import Space
from lit_rl.cli.parser import TrainCLI
from lit_rl.cli.run_folder import Folder
from lit_rl.cli.single_run import train_run
from lit_rl.core.trainer import loop
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, withhold
from lit_rl.utils.secrecy import Secrecy


class Problem(NamedTuple):
    """What a study searches.

    Attributes:
        start: The values of the searched settings in the first trial.
        settings: Those that decide a score. The storage may be on another machine, so doubtful ones are checksums.
        evaluations: How many a whole trial has.
        seed: That of every trial, so that all are evaluated on the same episodes.
        secrets: The values that checkpoints leave out, by the names of their environment variables.
    """

    space: Space
    start: dict[str, Any]
    settings: dict[str, Any]
    evaluations: int
    seed: int
    seed_is_given: bool
    secrets: dict[str, str]


def describe(args: list[str]) -> Problem:
    cli = TrainCLI(Options(args))
    model, config = cli.model, cli.resolved()
    if not model.eval_episodes:
        raise ConfigError("Trials are scored by their evaluations, so they need an environment and eval_episodes.")
    trainer, devices = config["trainer"], config["trainer"]["devices"]
    if "ddp" in str(trainer["strategy"]) or not (
        str(devices) == "1" or (isinstance(devices, list) and len(devices) == 1)
    ):
        raise ConfigError(
            "Each trial trains on one device. Drop --trainer.devices, and run more trials with --workers."
        )
    if trainer["fast_dev_run"]:
        raise ConfigError("fast_dev_run gives no score. Try the options with lit-rl train.")
    settings = config["model"]["init_args"] | {"class_path": config["model"]["class_path"]}
    settings |= {f"trainer.{name}": trainer[name] for name in ("precision", "max_steps", "max_epochs", "max_time")}
    public = {
        name: each if each == settings[name] else zlib.crc32(str(settings[name]).encode())
        for name, each in hide(settings).items()
    }
    return Problem(
        *search_space.resolve(cli, args),
        settings=public,
        evaluations=model.total_steps // model.eval_interval,
        seed=config["seed_everything"],
        seed_is_given=str(dict(cli.options.edits).get("seed_everything")).isdecimal(),
        secrets=withhold(cli.free_form, Secrecy.SECRET)[1],
    )


def given_config(args: list[str]) -> dict[str, Any]:
    """The config that the options make, without the seed and without what they leave at its default."""
    (cli := TrainCLI(options := Options(args))).config.seed_everything = True
    config = cli.as_plain(skip_unset=False, skip_default=True)
    given, every = {key.split(".")[1] for key, _ in options.edits if key.startswith("model.")}, cli.resolved()
    model = {name: value for name, value in every["model"]["init_args"].items() if name in given}
    return config | {"model": {"class_path": every["model"]["class_path"], "init_args": model}}


def run_trial(args: list[str], folder: Path) -> float | None:
    """Train, and return the last evaluation's score."""
    path = folder.absolute()
    train_run(Options([*args, "--trainer.enable_checkpointing=false"]), Folder(path, folder), bar=Pruning())
    return read_summary(path)["last_eval_return"]


class Pruning(JobProgress):
    """Reports each evaluation to the study, and stops the fit if the study gives up on it."""

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if loop.just_evaluated(module) and not module.finished:
            step = module.env_steps // module.eval_interval
            trainer.should_stop |= bool(ask(step, module.reporter.latest["eval/return"]))
