"""`lit-rl train --seeds`: one config on several seeds, side by side."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from lit_rl.callbacks.summary import read_summary
from lit_rl.cli import run_folder
from lit_rl.cli.arguments import Options
from lit_rl.cli.configs import read_config
from lit_rl.cli.experiments.groups import TRAINER_SETTINGS
from lit_rl.cli.experiments.jobs import Job, JobProgress, run_jobs, worker_count
from lit_rl.cli.resuming import AlreadyFinished, AtALimit
from lit_rl.cli.run_folder import Folder
from lit_rl.cli.run_record import changes
from lit_rl.cli.single_run import train_run
from lit_rl.core.saving.checkpoint import CONFIG, LAST
from lit_rl.core.trainer.reporting import format_return
from lit_rl.graph.processor import limit_threads
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, WorkerError, log

MAX_SEEDS = 10_000
LEARNING = ("model.", *(f"trainer.{name}" for name in TRAINER_SETTINGS))
LENGTH = ("model.total_steps", "model.stop_at_return")


class Run(NamedTuple):
    """The options of `lit-rl train`, a seed, and the folder that holds all seeds of those options."""

    args: Sequence[str]
    seed: int
    group: Path

    @property
    def folder(self) -> Path:
        return self.group / f"seed-{self.seed}"

    def finish(self, command: Sequence[str]) -> dict[str, Any]:
        """Train what is left of the run, and return its summary."""
        os.environ.setdefault("WANDB_RUN_GROUP", self.group.resolve().name)
        os.environ.pop("WANDB_RUN_ID", None)  # All seeds would share it.
        folder, resumed = Folder(self.folder.absolute(), self.folder), None
        if (folder.path / LAST).is_file():
            resumed = run_folder.find_run(self.folder)[1]
        args = [*(resumed.migrated_options if resumed else []), *self.args, f"--seed_everything={self.seed}"]
        sys.argv = [*command, *args, f"--{'resume' if resumed else 'run_dir'}={folder}"]  # for ddp's other ranks
        with suppress(AtALimit, AlreadyFinished):
            train_run(Options(args), folder, resumed, JobProgress(), self._check)
        return read_summary(folder.path)

    def _check(self, config: dict[str, Any]) -> None:
        """All seeds of a folder are repeats of one experiment, so only their length may change."""
        ended = [
            run for run in (self.folder, *self.group.glob("seed-*")) if (run / LAST).is_file() or read_summary(run)
        ]
        for name in changes(read_config(ended[0] / CONFIG), config) if ended else ():
            if name.startswith(LEARNING) and name not in LENGTH:
                raise ConfigError(f"{ended[0]} was trained with another {name}. Give new settings a new folder.")
        steps = read_summary(self.folder).get("env_steps", 0)
        if not (self.folder / LAST).is_file() and steps >= config["model"]["init_args"]["total_steps"]:
            raise AlreadyFinished("It has no checkpoints.")


def read_options(args: Sequence[str]) -> Options:
    """A user's algorithm may compute as it is imported, and a fork would then hang in torch's thread pool."""
    with limit_threads(1):
        return Options(list(args))


def preload() -> None:
    """Import what each run would otherwise import for itself. Reading a config needs W&B, even where it is off."""
    import_module("wandb")


def workers_for(options: Options, given: Any) -> int:
    devices = str(dict(options.edits).get("trainer.devices"))
    return worker_count(given, max(1, int(devices)) if devices.isdecimal() else 1)


def train_seeds(args: list[str], seeds: list[float], folder: Path | None, workers: Any, replaced: int) -> None:
    """`replaced` is the number of words at the end of `sys.argv` that are options of the command."""
    if any(word.startswith("--seed_everything") for word in args):
        raise ConfigError("Give --seeds or --seed_everything, but not both.")
    checks.count("The number of --seeds", len(seeds), maximum=MAX_SEEDS)
    whole = dict.fromkeys(checks.count("Each of --seeds", seed, 0, 2**32 - 1) for seed in seeds)
    options = read_options(args)
    folder = folder or run_folder.name_for_settings("runs", options, left_out=LENGTH)
    if (folder / LAST).exists():
        raise ConfigError(f"{folder} already holds a single run. Give the seeds another --run_dir.")
    runs = [Run(args, seed, folder) for seed in whole]
    log.info("Run folders: %s", folder / "seed-*")
    try:
        finish_runs(runs, workers_for(options, workers), "Seeds", sys.argv[:-replaced])
    except KeyboardInterrupt, SystemExit:
        log.info("To go on, run the same command again.")
        raise
    log.info("To score them: lit-rl compare %s", shlex.quote(str(folder)))


def finish_runs(runs: Sequence[Run], workers: int, title: str, command: Sequence[str] = ()) -> None:
    """Train what is left of the runs. A refused setting stops them all, and any other failure only its own run."""
    failed: list[Path] = []

    def on_end(run: Run, result: Any) -> None:
        if isinstance(result, ConfigError):
            raise result
        if isinstance(result, Exception):
            failed.append(run.folder)
            log.error("%s failed. %s", run.folder, result)
        elif result:
            score = result["last_eval_return"]
            ending = "" if score is None else f", last evaluation {format_return(score)}"
            log.info("%s: %s steps%s", run.folder, f"{result['env_steps']:,}", ending)

    preload()
    one_group = len({run.group for run in runs}) == 1
    names = [run.folder.name if one_group else f"{run.group.name}/{run.seed}" for run in runs]
    command = command or [str(Path(sys.executable).with_name("lit-rl")), "train"]
    jobs = [
        Job(name, partial(run.finish, command), partial(on_end, run)) for name, run in zip(names, runs, strict=True)
    ]
    run_jobs(jobs, workers, title)
    if failed:
        raise FailedRuns(failed, len(runs))


class FailedRuns(WorkerError):
    """All other runs have finished."""

    def __init__(self, folders: list[Path], total: int) -> None:
        super().__init__(f"{len(folders)} of {total} runs failed: {', '.join(map(str, folders))}.")
        self.folders = folders
