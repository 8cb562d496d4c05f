"""Trains the best few trials again on fresh seeds, so that luck does not win."""

import math
import os
from typing import Any, NamedTuple

import numpy as np

from lit_rl.cli.experiments.scoring import Played, play_checkpoints
from lit_rl.cli.experiments.search_space import as_options
from lit_rl.cli.experiments.seeds import FailedRuns, Run, finish_runs
from lit_rl.cli.experiments.study import Study
from lit_rl.core.saving.checkpoint import LAST
from lit_rl.core.trainer.reporting import format_return
from lit_rl.utils.errors import ConfigError, log

EPISODES = 100
START = "start"
FIRST_SEED = 1_001  # Those that people usually type stay fresh for their own runs of the best.


class Finalist(NamedTuple):
    """`scores` has the mean return of each fresh seed, or minus infinity for one that failed."""

    name: str
    changes: dict[str, Any]
    trial_score: float | None
    scores: list[float]

    @property
    def mean(self) -> float:
        return float(np.mean(self.scores))

    @property
    def summary(self) -> str:
        if failed := self.scores.count(-math.inf):
            return f"{failed} of {len(self.scores)} seeds failed"
        return f"{format_return(self.mean)} ({format_return(min(self.scores))} to {format_return(max(self.scores))})"


def run_finalists(study: Study, count: int, seeds: int, workers: int) -> list[Finalist]:
    """The starting settings and the best trials, from the best to the worst. The starting settings win a tie.

    They are scored in the environment of evaluation, so that test data plays no part in the choice.
    """
    complete = study.complete()
    finalists = [Finalist(START, {}, next((each.value for each in complete if not study.changes(each)), None), [])]
    for trial in complete:
        if len(finalists) <= count and (changes := study.changes(trial)) not in [each.changes for each in finalists]:
            finalists.append(Finalist(f"trial-{trial.number}", changes, trial.value, []))
    fresh = [seed for seed in range(FIRST_SEED, FIRST_SEED + seeds + 1) if seed != study.seed][:seeds]
    runs = {
        (at, seed): Run(
            [*study.args, *as_options(each.changes), "--trainer.enable_checkpointing=true"],
            seed,
            study.folder / "finalists" / each.name,
        )
        for at, each in enumerate(finalists)
        for seed in fresh
    }
    failed = []
    try:
        finish_runs([*runs.values()], workers, "Finalists")
    except FailedRuns as error:
        failed = error.folders
    trained = [key for key, run in runs.items() if run.folder not in failed]
    files = [runs[key].folder / LAST for key in trained]
    os.environ.update(study.problem.secrets)  # Checkpoints leave those to be read from there.
    played = dict(zip(trained, play_checkpoints(files, EPISODES, study.seed, workers, role="evaluation"), strict=True))
    for key in runs:
        if isinstance(result := played.get(key), ConfigError):
            raise result
        if isinstance(result, Exception):
            log.error("%s could not be scored. %s", runs[key].folder, result)
        finalists[key[0]].scores.append(float(np.mean(result.returns)) if isinstance(result, Played) else -math.inf)
    return sorted(finalists, key=lambda each: -each.mean)
