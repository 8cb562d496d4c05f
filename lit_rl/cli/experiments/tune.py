"""`lit-rl tune`."""

import argparse
import math
import re
import shlex
import time
from functools import partial
from pathlib import Path

from filelock import FileLock

from lit_rl.cli import run_folder
from lit_rl.cli.arguments import expanded, number, parse_own
from lit_rl.cli.experiments import tables
from lit_rl.cli.experiments.finalists import EPISODES, START, Finalist, run_finalists
from lit_rl.cli.experiments.groups import STUDY_MARK, brief
from lit_rl.cli.experiments.jobs import Job, run_jobs
from lit_rl.cli.experiments.search_space import as_options
from lit_rl.cli.experiments.seeds import preload, read_options, workers_for
from lit_rl.cli.experiments.study import Study
from lit_rl.cli.experiments.study_report import draw_search, importances
from lit_rl.cli.experiments.trial import describe, given_config
from lit_rl.core.trainer.reporting import format_return
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, WorkerError, import_extra, log
from lit_rl.utils.files import LOCK, replacing
from lit_rl.utils.yaml_text import dump_yaml

BEST_CONFIG, FIGURE = "best.yaml", "search.png"
TRIALS = 30
SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400}
EPILOG = """\
Other options are those of `lit-rl train`, and a setting that they give stays fixed. To change what is searched:
  --search_space.gamma "[0.9, 0.99]"
  --search_space.learning_rate "{low: 1e-5, high: 1e-2, log: true}"
  --search_space.tau true      search the algorithm's own range, also if tau is given
  --search_space.tau false     leave it alone

example:
  lit-rl tune --model PPO --model.env my_module:MyEnv --model.total_steps 1e5 --trials 30 --study_dir study
"""


def tune(args: list[str]) -> None:
    """Search for better settings with Optuna, and write the best as a config."""
    started, (own, args) = time.monotonic(), parse_own(_parser(), args)
    deadline = math.inf if own.time is None else started + _seconds(own.time)
    trials = checks.optional(checks.count, "--trials", own.trials) or (TRIALS if own.time is None else None)
    finalists = checks.count("--finalists", own.finalists, minimum=0, maximum=100)
    seeds = checks.count("--finalist_seeds", own.finalist_seeds, maximum=100)
    for option in {word.partition("=")[0] for word in args} & {"--run_dir", "--resume", "--seeds", "--print_config"}:
        raise ConfigError(f"lit-rl tune has no {option}. It writes into --study_dir, and goes on when it is run again.")
    options = read_options(args)
    workers, folder = (
        workers_for(options, own.workers),
        own.study_dir or run_folder.name_for_settings("runs/studies", options),
    )
    import_extra("optuna", "tune")
    preload()
    (problem,) = run_jobs([Job("the model", partial(describe, args))], 1)
    if (folder / BEST_CONFIG).is_file() and not (folder / STUDY_MARK).is_file():
        raise ConfigError(f"{folder} already holds a {BEST_CONFIG}, which a study would replace. Use another folder.")

    names_a_logger = any(key.startswith("trainer.logger") for key, _ in options.edits)
    study = Study(problem, args if names_a_logger else [*args, "--trainer.logger=false"], folder, own.storage)
    log.info("Study folder: %s\nSearching %s.", folder, ", ".join(problem.space))
    try:
        study.search(trials, workers, deadline, runs_after=(finalists + 1) * seeds * bool(finalists))
        if study.is_busy():
            return log.info("Another command is still running this study's trials, and will report on it.")
        with FileLock(folder / LOCK):  # Of the processes that share a study's folder, one at a time may report.
            _report(study, args, finalists, seeds, workers)
    except KeyboardInterrupt, SystemExit:
        log.info("To go on, run the same command again.")
        raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rl tune",
        description=tune.__doc__,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        exit_on_error=False,
    )
    add = parser.add_argument
    add("--study_dir", type=expanded, metavar="DIR", help="where the study goes (default: under runs/studies)")
    add("--trials", type=number, metavar="N", help=f"how many in all (default: {TRIALS}, or as many as --time allows)")
    add("--time", help="how long this command may take, such as 90s, 30m or 2h")
    add("--workers", type=number, metavar="N", help="how many trials run at a time (default: one for each core)")
    add("--finalists", type=number, default=3, metavar="N", help="how many of the best are run again (default: 3)")
    add("--finalist_seeds", type=number, default=3, metavar="N", help="on how many fresh seeds (default: 3)")
    add("--storage", metavar="URL", help="a database for Optuna, in place of a file in the study's folder")
    return parser


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in SECONDS:
        raise ConfigError(f"--time must be a duration such as 90s, 30m or 2h, but is {text}.")
    return checks.positive("--time", float(found[1]) * SECONDS[found[2]])


def _report(study: Study, args: list[str], count: int, seeds: int, workers: int) -> None:
    if not study.complete():
        raise WorkerError("No trial has run to its end, so there is nothing to choose from.")
    finalists = run_finalists(study, count, seeds, workers) if count else []
    draw_search(study, shares := importances(study), study.folder / FIGURE)
    if shares:
        print("What mattered:", ", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
    else:
        print("There are too few trials to tell which settings matter.")
    print(f"Wrote {study.folder / FIGURE}")
    if finalists:
        print(f"\n{_table(study, finalists)}\n")
        _write_best(study, args, finalists, file := study.folder / BEST_CONFIG)
        print(f"Wrote {file}\nTo train with it: lit-rl train --config {shlex.quote(str(file))}")


def _table(study: Study, finalists: list[Finalist]) -> str:
    """A column for each finalist."""
    rows = [["", *(each.name for each in finalists)], ["on fresh seeds", *(each.summary for each in finalists)]]
    rows.append(
        ["as a trial", *("" if each.trial_score is None else format_return(each.trial_score) for each in finalists)]
    )
    for name, start in study.problem.start.items():
        rows.append([name, *(brief(each.changes.get(name, start)) for each in finalists)])
    return tables.as_text(rows, left=1)


def _write_best(study: Study, args: list[str], finalists: list[Finalist], file: Path) -> None:
    best, start = finalists[0], next(each for each in finalists if each.name == START)
    if best.mean == -math.inf:
        raise WorkerError("Every finalist failed on a fresh seed, so none is written as the best.")
    (config,) = run_jobs([Job("the best", partial(given_config, [*args, *as_options(best.changes)]))], 1)
    trials, seeds = len(study.finished()), len(best.scores)
    lines = [
        f"None of {trials} trials beat the starting settings." if best is start else f"The best of {trials} trials.",
        f"The mean and the range on fresh seeds ({seeds} each), from {EPISODES} episodes of the last checkpoints:",
        f"  these settings: {best.summary}",
        f"  the defaults, with the settings that were given: {start.summary}",
    ]
    with replacing(file, private=True) as path:  # It may hold doubtful settings.
        path.write_text("".join(f"# {line}\n" for line in lines) + dump_yaml(config), "utf-8")
