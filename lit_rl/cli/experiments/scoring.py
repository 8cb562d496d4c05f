"""Plays the same episodes with the checkpoints of many runs."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lit_rl.cli.experiments.jobs import Job, run_jobs
from lit_rl.core.update.learner import useful_threads
from lit_rl.deploy.policy import load_module
from lit_rl.graph.processor import limit_threads
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import Stream, seed_for


class Played(NamedTuple):
    """`task` is the same for checkpoints that played the same environment with the same arguments."""

    returns: list[float]
    env: str
    task: str


def play_checkpoints(files: Sequence[Path], episodes: int, seed: int, workers: int, **changes: Any) -> list[Any]:
    """A `Played` for each file, or else the error that it met. `changes` are arguments of `load_module`."""
    work = partial(_play, episodes=episodes, seed=seed, **changes)
    jobs = [Job(file.absolute().parents[1].name, partial(work, file), on_end=lambda _: None) for file in files]
    return run_jobs(jobs, workers, "Evaluating")


def _play(file: Path, episodes: int, seed: int, **changes: Any) -> Played:
    """Each episode has a seed of its own, so that it does not depend on how the earlier ones were played."""
    with redirect_stdout(sys.stderr):  # Whatever the environment prints must not spoil a table.
        if not (module := load_module(file, eval_num_envs=1, **changes)).can_play:
            raise ConfigError("This run has no environment. Give one with --env.")
        with limit_threads(useful_threads(module, 1)), closing(module.test_envs) as envs:
            played = [envs.play(1, seed_for(seed, Stream.TEST_ENVS, index)) for index in range(episodes)]
    env, arguments = str(module.hparams["env"]), module.private_settings.get("env_kwargs") or {}
    task = json.dumps([env, sorted(arguments.items())], default=str)
    return Played([each.metrics()["return"] for each in played], env, task)
