"""An Optuna study, whose trials run as jobs. Only this process talks to the storage."""

import json
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lit_rl.cli.experiments.groups import STUDY_MARK, TRIALS, brief
from lit_rl.cli.experiments.jobs import Job, run_jobs
from lit_rl.cli.experiments.search_space import as_options
from lit_rl.cli.experiments.trial import Problem, run_trial
from lit_rl.core.trainer.reporting import format_return
from lit_rl.utils.errors import ConfigError, NotFiniteError, SaveError, blamed_on_settings, import_extra, log
from lit_rl.utils.files import writing

JOURNAL = "journal.log"
WHOLE_TRIALS = 5  # Nothing is pruned until so many have run to their end.


class Study:
    """A trial that fails or diverges is stored with a score of minus infinity, so that the sampler avoids it.

    Optuna's own state for a failure, which the sampler ignores, is kept for trials that were interrupted.
    """

    def __init__(self, problem: Problem, args: list[str], folder: Path, storage: str | None) -> None:
        self.optuna = optuna = import_extra("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.problem, self.args, self.folder, self.states = problem, args, folder, optuna.trial.TrialState
        self.distributions = {name: part.distribution(optuna) for name, part in problem.space.items()}
        self._owner = [socket.gethostname(), (process := psutil.Process()).pid, process.create_time()]
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STUDY_MARK).touch()
        with blamed_on_settings("Cannot open the study's storage"):
            self.study = optuna.create_study(
                storage=storage or _journal(optuna, folder / JOURNAL),
                study_name=folder.resolve().name if storage else "study",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(WHOLE_TRIALS, n_warmup_steps=problem.evaluations // 3),
                load_if_exists=True,
            )
        self._require_same_problem()
        self.seed: int = self.study.user_attrs["seed"]
        # Whoever joins or resumes the study must not draw the same settings again.
        draws = np.random.SeedSequence([problem.seed, len(self.study.trials)]).generate_state(1).item()
        self.study.sampler = optuna.samplers.TPESampler(seed=draws)

    def _require_same_problem(self) -> None:
        space = {f"search_space.{name}": asdict(part) for name, part in self.problem.space.items()}
        now = json.loads(json.dumps(self.problem.settings | space, default=str))
        if "problem" not in self.study.user_attrs or not any(map(self._counts, self.study.trials)):
            self.study.set_user_attr("seed", self.problem.seed)
            self.study.set_user_attr("problem", now)
        before, seed = self.study.user_attrs["problem"], self.study.user_attrs["seed"]
        if self.problem.seed_is_given and seed != self.problem.seed:
            raise ConfigError(f"All trials of this study have the seed {seed}. Drop seed_everything to go on with it.")
        for name in before | space:  # A later version may have more settings.
            if before.get(name) != now.get(name):
                raise ConfigError(f"This study began with another {name}. Give new settings a new --study_dir.")

    # Its trials

    def finished(self) -> list[Any]:
        """The trials that ran to their end, were pruned or failed, from the best to the worst.

        Of equal scores, the one with the better evaluations along the way comes first.
        """

        def rank(trial: Any) -> tuple[float, ...]:
            curve = [score for _, score in sorted(trial.intermediate_values.items())] or [-math.inf]
            if trial.state == self.states.PRUNED:
                return 1, trial.last_step, curve[-1]
            return (0,) if "failure" in trial.user_attrs else (2, trial.value, float(np.mean(curve)))

        return sorted(self.study.get_trials(False, [self.states.COMPLETE, self.states.PRUNED]), key=rank, reverse=True)

    def complete(self) -> list[Any]:
        return [trial for trial in self.finished() if trial.state == self.states.COMPLETE and trial.value > -math.inf]

    def is_busy(self) -> bool:
        """Whether another command on this machine is still running trials."""
        return any(map(self._counts, self.study.get_trials(False, [self.states.RUNNING])))

    def changes(self, trial: Any) -> dict[str, Any]:
        """The settings that a trial lays over the user's. The first trial has none."""
        drawn = {} if trial.user_attrs.get("first") else trial.params
        return {name: part.decode(drawn[name]) for name, part in self.problem.space.items() if name in drawn}

    def _counts(self, trial: Any) -> bool:
        """Whether a trial takes up some of the budget. One that runs on another machine may be dead, so it does not."""
        if trial.state != self.states.RUNNING:
            return trial.state in (self.states.COMPLETE, self.states.PRUNED)
        host, pid, created = trial.user_attrs.get("owner", (None, 0, 0))
        with suppress(psutil.Error):
            return host == self._owner[0] and abs(psutil.Process(pid).create_time() - created) < 2
        return False

    def _requeue_interrupted(self) -> None:
        for trial in self.study.get_trials(states=[self.states.RUNNING]):
            if trial.user_attrs.get("owner", [None])[0] == self._owner[0] and not self._counts(trial):
                self._give_up(trial)

    def _give_up(self, trial: Any) -> None:
        with suppress(ValueError, RuntimeError):  # Another process has just done so.
            self.study.tell(trial.number, state=self.states.FAIL)
            if not trial.user_attrs.get("first"):
                self.study.enqueue_trial(trial.params)

    # Searching

    def search(self, trials: int | None, workers: int, deadline: float, runs_after: int) -> None:
        """Run trials until the study has that many, or until the time left is needed for `runs_after` more runs."""
        self._requeue_interrupted()

        def may_start() -> bool:
            counted, seconds = sum(map(self._counts, self.study.get_trials(False))), self._seconds_for_a_trial()
            in_time = time.monotonic() + seconds * (1 + math.ceil(runs_after / workers)) < deadline
            return counted < (trials or math.inf) and (in_time or not counted)

        if may_start():
            left = trials and trials - sum(map(self._counts, self.study.trials))
            try:
                run_jobs(self._jobs(may_start), workers, "Trials", left)
            finally:
                for trial in self.study.get_trials(states=[self.states.RUNNING]):
                    if trial.user_attrs.get("owner") == self._owner:
                        self._give_up(trial)

    def _seconds_for_a_trial(self) -> float:
        """That of the best few, which are the ones that will be run again."""
        return float(np.mean([trial.duration.total_seconds() for trial in self.complete()[:3]] or [0]))

    def _jobs(self, may_start: Callable[[], bool]) -> Iterator[Job]:
        while may_start():
            trial = self._ask()
            args = [*self.args, *as_options(self.changes(trial)), f"--seed_everything={self.seed}"]
            folder = self.folder / TRIALS / str(trial.number)
            work = partial(run_trial, args, folder)
            yield Job(f"trial {trial.number}", work, partial(self._tell, trial), partial(self._should_prune, trial))

    def _ask(self) -> Any:
        """The first trial has the user's own settings. The sampler is told those that lie within the space."""
        others = self.study.get_trials(False)
        if any(each.user_attrs.get("first") and each.state != self.states.FAIL for each in others):
            trial = self.study.ask(self.distributions)
        else:
            start = {name: part.encode(self.problem.start[name]) for name, part in self.problem.space.items()}
            start = {name: value for name, value in start.items() if value is not None}
            self.study.enqueue_trial(start, {"first": True})
            trial = self.study.ask()
            for name in start if trial.user_attrs.get("first") else self.distributions:  # Others may be in the queue.
                _suggest(trial, name, self.distributions[name])
        trial.set_user_attr("owner", self._owner)
        return trial

    def _should_prune(self, trial: Any, step: int, score: float) -> bool:
        trial.report(score, step)
        if pruned := not trial.user_attrs.get("first") and trial.should_prune():
            trial.set_user_attr("pruned", True)
        return pruned

    def _tell(self, trial: Any, result: Any) -> None:
        if isinstance(result, SaveError) or (trial.user_attrs.get("first") and _crashed(result)):
            raise result  # No setting is to blame.
        if isinstance(result, Exception) or result is None or not math.isfinite(result):
            reason = str(result).splitlines()[-1] if isinstance(result, Exception) else "It has no finite score."
            trial.set_user_attr("failure", reason)
            self.study.tell(trial, -math.inf)
            outcome = f"failed. {reason}"
        elif trial.user_attrs.get("pruned"):
            self.study.tell(trial, state=self.states.PRUNED)
            outcome = f"pruned at {format_return(result)}."
        else:
            self.study.tell(trial, result)
            outcome = f"{format_return(result)}."
        changes = ", ".join(f"{name} {brief(value)}" for name, value in self.changes(trial).items())
        log.info("Trial %d: %s %s", trial.number, outcome, changes or "These are the starting settings.")


def _crashed(result: Any) -> bool:
    return isinstance(result, Exception) and not isinstance(result, NotFiniteError)


def _suggest(trial: Any, name: str, distribution: Any) -> None:
    if hasattr(distribution, "choices"):
        trial.suggest_categorical(name, distribution.choices)
    else:
        suggest = trial.suggest_int if isinstance(distribution.low, int) else trial.suggest_float
        suggest(name, distribution.low, distribution.high, log=distribution.log)


def _journal(optuna: Any, path: Path) -> Any:
    """Unlike SQLite, a journal can be shared over a network file system."""
    journal, file = optuna.storages.journal, str(path.absolute())
    path.touch()
    lock = journal.JournalFileOpenLock(file, grace_period=5)  # A killed process may leave it behind.
    lock.acquire()
    try:
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)  # A crash or a full disk may leave half a line.
    finally:
        lock.release()
    return optuna.storages.JournalStorage(journal.JournalFileBackend(file, lock))
