"""What the command does to a run folder that is finished, was cut short, or is not its own."""

import os
import shutil
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from helpers import lit_rl, metrics, summary
from probes import Constant

from lit_rl.utils import files

QUICK = "--config dqn/classic --model.env probes:Constant --model.total_steps 40 --model.eval_episodes 1".split()
QUICK += "--model.eval_interval 20 --model.log_interval 10 --model.compile false --trainer.logger false".split()


class Wanders(Constant):
    def __init__(self, to):
        super().__init__()
        os.chdir(to)


def train(*options):
    return lit_rl("train", *QUICK, "--run_dir", "run", *options)


def resume(*options):
    return lit_rl("train", "--resume", "run", *options)


def contents():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("run").rglob("*") if path.is_file()}


def cut_short():
    """As a kill before the first `last.ckpt` leaves the folder."""
    assert train() == 0
    for name in ("checkpoints/last.ckpt", "summary.json"):
        Path("run", name).unlink()


def test_an_environment_that_changes_the_working_folder(tmp_path, capsys):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    wandering = ["--model.env", f"{__name__}:Wanders", "--model.env_kwargs.to", elsewhere]
    assert train(*wandering, "--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "logs") == 0
    os.chdir(tmp_path)
    assert resume("--model.total_steps", 50) == 0
    assert summary(tmp_path / "run")["env_steps"] == 50
    assert (tmp_path / "logs").is_dir()
    assert list(elsewhere.iterdir()) == []
    assert capsys.readouterr().err.count("Run folder: run\n") == 2


@pytest.mark.parametrize("ending", [[], ["--model.stop_at_return", -1, "--model.total_steps", 10_000]])
def test_a_finished_run_is_left_untouched(ending, capsys):
    assert train("--model.env_kwargs.length", 1, "--model.eval_interval", 200, *ending) == 0
    before = contents()
    assert resume() == resume("--model.gamma", 0.99) == 0
    assert "already finished" in capsys.readouterr().err
    assert resume("--model.learning_rate", 0.5) == 2
    assert "model.learning_rate would have no effect" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("limit", [("max_steps", 5), ("max_epochs", 1), ("max_time", "00:00:00:01")])
def test_a_run_at_a_limit_is_left_untouched(limit, capsys):
    slow = ["--model.env_kwargs.delay", 0.02] * ("max_time" in limit)
    assert (
        train(f"--trainer.{limit[0]}", limit[1], "--model.total_steps", 500, "--model.learning_starts", 10, *slow) == 0
    )
    before = contents()
    assert resume("--trainer.logger", "CSVLogger") == 2
    assert "one of the Trainer's limits" in capsys.readouterr().err
    assert contents() == before


def test_updates_that_are_due_at_the_last_step_are_still_made():
    options = ["--model.learning_starts", 39, "--model.train_freq", 40, "--model.gradient_steps", 8]
    assert train(*options, "--trainer.max_steps", 3) == 0
    assert (summary("run")["env_steps"], summary("run")["updates"]) == (40, 3)
    assert resume("--trainer.max_steps", -1) == 0
    assert summary("run")["updates"] == 8


def test_replaced_settings_stay_on_record():
    assert train() == resume("--model.total_steps", 50) == 0
    assert resume("--model.total_steps", 60, "--model.learning_rate", 0.5) == 0
    assert yaml.safe_load(Path("run/changes.yaml").read_text()) == [
        {"env_steps": 40, "settings": {"model.total_steps": {"from": 40, "to": 50}}},
        {
            "env_steps": 50,
            "settings": {"model.total_steps": {"from": 50, "to": 60}, "model.learning_rate": {"from": 1e-3, "to": 0.5}},
        },
    ]


@pytest.mark.parametrize("again", [train, resume])
def test_a_run_without_a_checkpoint_starts_again(again, monkeypatch):
    cut_short()
    Path("run/notes.txt").write_text("mine")
    monkeypatch.setattr(files, "LOCK_SECONDS", 0)
    with FileLock("run/.lock"):
        before = contents()
        assert again() == 2
        assert {**contents(), Path("run/.lock"): None} == {**before, Path("run/.lock"): None}
    assert again() == 0
    assert [int(row["env_steps"]) for row in metrics("run")] == [10, 20, 30, 40]
    assert Path("run/notes.txt").read_text() == "mine"
    assert Path("run/checkpoints/best.ckpt.old").read_bytes() == before[Path("run/checkpoints/best.ckpt")][0]


def test_what_is_not_a_run_cut_short_is_not_replaced():
    assert train("--trainer.enable_checkpointing", "false") == 0
    before = contents()
    assert train() == resume() == 2
    assert contents() == before
    for name in ("config.yaml", "metrics.csv"):
        shutil.rmtree("run")
        Path("run").mkdir()
        Path("run", name).write_bytes(before[Path("run", name)][0])
        assert train() == resume() == 2
        assert list(contents()) == [Path("run", name)]


def test_a_time_limit_given_as_a_mapping_resumes():
    assert train("--trainer.max_time", "{minutes: 5}") == resume("--model.total_steps", 50) == 0
