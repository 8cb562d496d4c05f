"""`lit-rl tune`."""

import sys
from pathlib import Path

import optuna
import psutil
import pytest
import yaml
from helpers import ALGORITHMS, TASKS, lit_rl, script, summary
from quick_tasks import options, wait_for_trouble

from lit_rl.cli.experiments.groups import find_runs
from lit_rl.cli.experiments.search_space import Choices, Range
from lit_rl.cli.experiments.trial import describe

NOTHING = "--search_space", "{learning_rate: false, gamma: false, ent_coef: false, episodes_per_update: false}"
REWARDS = "--search_space.env_kwargs.reward", "{low: 0, high: 10}"


def trials(folder="study"):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(f"{folder}/journal.log"))
    return optuna.load_study(study_name="study", storage=storage).trials


def space_of(*args):
    return describe([str(arg) for arg in args]).space


def test_a_study_prunes_survives_divergence_and_writes_the_best_as_a_config(capsys):
    args = *options(reward=1.0, nan_above=8), *REWARDS, "--model.test_env_kwargs.data", "test", "--seed_everything", 0
    args += "--study_dir", "study", "--trials", 14, "--workers", 1, "--finalists", 1, "--finalist_seeds", 1
    args += "--model.env_kwargs.api_key=sk-abcdef1234567890xyz", "--model.env_kwargs.query=select * from 'a'"
    assert lit_rl("tune", *args) == 0
    assert "What mattered: env_kwargs.reward" in capsys.readouterr().out
    first, *others = trials()
    assert (first.value, first.params["learning_rate"], len(others)) == (1, 3e-3, 13)
    failed = [trial for trial in others if "failure" in trial.user_attrs]
    assert failed == [trial for trial in others if trial.params["env_kwargs.reward"] > 8] != []
    pruned = [trial for trial in others if trial.user_attrs.get("pruned")]
    assert {summary(f"study/trials/{trial.number}")["env_steps"] < 10 for trial in pruned} == {True}

    best, text = max(trial.value or 0 for trial in others), Path("study/best.yaml").read_text()
    assert f"these settings: {best:.4g} (" in text
    assert "that were given: 1 (1 to 1)" in text
    assert "seed_everything" not in yaml.safe_load(text)
    assert [run.name for run in Path("study/finalists/start").iterdir()] == ["seed-1001"]
    assert lit_rl("train", "--config", "study/best.yaml", "--run_dir", "run") == 0
    assert summary("run")["last_eval_return"] == pytest.approx(best)

    journal = Path("study/journal.log")
    assert ("sk-abc" in text + journal.read_text(), "select *" in journal.read_text()) == (False, False)
    journal.write_text(journal.read_text() + '{"op_code": 5, "wor')
    assert lit_rl("tune", *args) == 0
    assert (len(trials()), Path("study/best.yaml").read_text(), Path("study/search.png").exists()) == (14, text, True)
    for change in ("--model.env_kwargs.query=select * from 'b'", "--trainer.precision=64-true", "--seed_everything=1"):
        assert lit_rl("tune", *args, change) == 2
        assert "this study" in capsys.readouterr().err.lower()
    assert (find_runs([Path()]), len(find_runs([Path("study")]))) == ([Path("run")], 2)


def test_a_killed_study_goes_on_and_repeats_the_trials_that_it_lost():
    Path("trouble-0").write_text("slow")
    Path("tune.py").write_text("import sys\nfrom lit_rl.cli.main import main\nmain(['tune', *sys.argv[1:]])")
    args = *options("Troubled", 300), "--seed_everything", 0, "--study_dir", "study", "--workers", 2
    args += (
        "--trials",
        3,
        "--finalists",
        0,
        "--search_space.episodes_per_update",
        "[100]",
        "--model.episodes_per_update",
        100,
    )
    with script(Path("tune.py").absolute(), *args) as command:
        workers = [psutil.Process(pid) for pid in wait_for_trouble(2)]
        for process in (command, *workers):
            process.kill()
    Path("trouble-0").unlink()
    assert lit_rl("tune", *args) == 0
    lost, again = trials()[:2], trials()[2:]
    assert [trial.state.name for trial in lost + again] == ["FAIL"] * 2 + ["COMPLETE"] * 3
    assert all(trial.params in [each.params for each in again] for trial in lost)
    assert sum("first" in trial.user_attrs for trial in again) == 1


def test_a_study_is_joined_through_a_database_and_keeps_to_its_time():
    args = *options(), "--storage", "sqlite:///shared.db", "--finalists", 0, "--workers", 1
    assert lit_rl("tune", *args, "--study_dir", "here/study", "--time", "0.01s") == 0
    assert lit_rl("tune", *args, "--study_dir", "there/study", "--trials", 2) == 0
    assert sorted(map(str, Path().glob("*/study/trials/*"))) == ["here/study/trials/0", "there/study/trials/1"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_accepts_the_space_that_it_declares(algorithm):
    declared = {
        name: each for cls in algorithm.__mro__[::-1] for name, each in vars(cls).get("search_space", {}).items()
    }
    problem = describe(["--model", algorithm.__name__, "--model.env", TASKS[algorithm]])
    assert problem.space.keys() == {name for name, each in declared.items() if each}
    assert [name for name, part in problem.space.items() if part.encode(problem.start[name]) is None] == []


def test_given_settings_stay_fixed_unless_the_search_space_names_them():
    assert space_of(*options(), "--model.gamma", 0.5).keys() == {"learning_rate", "ent_coef", "episodes_per_update"}
    space = "search_space: {gamma: {low: 0, high: 1}, learning_rate: true, ent_coef: null, lstm_size: [8, 16]}"
    Path("config.yaml").write_text(space + "\nmodel: {init_args: {gamma: 0.5, learning_rate: 1}}")
    args = *options(), "--config", "config.yaml", "--model.episodes_per_update", 2
    assert space_of(*args) == {
        "learning_rate": Range(1e-4, 1e-2, log=True, whole=False),
        "gamma": Range(0, 1, log=False, whole=False),
        "lstm_size": Choices([8, 16]),
    }
    assert "gamma" not in space_of(*args, "--model.gamma", 0.9)
    assert lit_rl("train", *args, "--trainer.fast_dev_run", "true") == 0  # One file serves both commands.


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--search_space.gama", "[0.9]"], "Did you mean gamma"),
        (["--search_space.gamma", "[0.9, 7]"], "search_space.gamma: gamma must be"),
        (["--search_space.gamma", "0.9"], "must be a list of choices"),
        (["--search_space.gamma", "{low: 0, high: 1, log: true}"], "above 0"),
        (["--search_space.eval_max_steps", "[1, 2]"], "cannot be searched"),
        (["--model.eval_episodes", 0], "eval_episodes"),
        (["--search_space.env_kwargs.db", "['db://bob:hunter2secret@/a']"], "private values"),
        (["--time", "soon"], "such as 90s"),
        (["--run_dir", "a"], "--study_dir"),
        (NOTHING, "nothing to search"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(args, message, capsys):
    assert lit_rl("tune", *options(), *args) == 2
    assert (message in capsys.readouterr().err, list(Path().iterdir())) == (True, [])


def test_the_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert lit_rl("tune", *options()) == 2
    assert "lit-rl[tune]" in capsys.readouterr().err
