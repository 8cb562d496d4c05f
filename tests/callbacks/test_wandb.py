"""Through the real client, offline, with the record read back."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import wandb
import yaml
from helpers import fit, lit_rl, metrics, script, small, summary
from lightning.pytorch.loggers import WandbLogger
from test_secrets import DOUBTFUL, MARK, SURE, _nothing_seen, leaks  # noqa: F401
from wandb_record import OfflineRun

from lit_rl import DQN

OPTIONS = "--model DQN --model.env CartPole-v1 --model.num_envs 4 --model.total_steps 200 --model.compile false".split()
OPTIONS += "--model.eval_episodes 1 --model.log_interval 20".split()


@pytest.fixture(autouse=True)
def _own_client():
    yield
    wandb.teardown()  # It has read this test's environment variables.


def train(*options):
    assert lit_rl("train", *options) == 0
    wandb.teardown()


def offline_runs(run="run"):
    """In the order of their start."""
    return sorted(map(OfflineRun, Path(run, "wandb").glob("offline-run-*")), key=lambda each: each.started)


def test_config_metrics_and_summary_arrive_and_a_resume_continues_the_run():
    train(*OPTIONS, "--run_dir", "run", "--seed_everything", 3, "--trainer.logger.project", "mine")
    train("--resume", "run", "--model.total_steps", 400)
    train("--resume", "run")  # which has nothing to add
    first, second = offline_runs()
    assert (first.id, first.project) == (second.id, "mine")
    assert {
        "algorithm": "DQN",
        "env": "CartPole-v1",
        "gamma": 0.995,
        "seed_everything": 3,
    }.items() <= first.config.items()
    assert second.config["total_steps"] == 400
    assert first.axes["*"] == second.axes["*"] == "env_steps"

    history = first.history + second.history
    assert [row["env_steps"] for row in history] == [int(row["env_steps"]) for row in metrics("run")]
    assert [row["_step"] for row in history] == list(range(len(history)))
    assert history[-1]["env_steps"] == 400
    returns = [float(row["episode/return"]) for row in metrics("run") if row["episode/return"]]
    assert [row["episode/return"] for row in history if "episode/return" in row] == returns
    assert {name: second.summary[name] for name in ("updates", "return_mean")}.items() <= summary("run").items()
    assert first.exit_codes == [0]
    assert not first.artifacts
    assert not [name for name in first.files if name.endswith((".py", ".ckpt", ".patch"))]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_without_a_key_it_goes_offline_and_does_not_prompt(tmp_path):
    keyboard, terminal = os.openpty()
    no_key = {name: None for name in os.environ if name.startswith("WANDB_")} | {
        "HOME": str(tmp_path),
        "NETRC": None,
        "WANDB_ERROR_REPORTING": "false",
    }
    process = script("train.py", *OPTIONS, "--run_dir", "run", env=no_key, stdin=terminal)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    os.close(keyboard)
    os.close(terminal)
    (line,) = [line for line in errors.splitlines() if "wandb" in line.lower()]
    assert Path(line.partition("wandb sync ")[2]).is_dir()
    assert offline_runs()[0].project == "lit_rl"


def test_names_from_a_config_videos_and_artifacts():
    logger = "{init_args: {name: one, group: mine, tags: [a, b], log_model: true, offline: true}}"
    videos = "[{class_path: lit_rl.callbacks.EvaluationVideos, init_args: {every: 5}}]"
    Path("more.yaml").write_text(f"trainer: {{logger: {logger}, callbacks: {videos}}}")
    train(*OPTIONS, "--model.env", "lit_rl/Moving-v0", "--model", "PPO", "--config", "more.yaml", "--run_dir", "run")
    (run,) = offline_runs()
    assert (run.name, run.group, run.tags) == ("one", "mine", ["a", "b"])
    assert [row["env_steps"] for row in run.history if any("eval/video" in key for key in row)] == [100, 200]
    assert len(list(Path("run/videos").glob("*.mp4"))) == 2
    (artifact,) = run.artifacts
    assert {entry.path for entry in artifact.manifest.contents} == {"checkpoints/best.ckpt", "config.yaml"}


def test_wandb_mode_is_obeyed(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    train(*OPTIONS, "--run_dir", "run")
    assert "W&B" not in capsys.readouterr().err
    assert offline_runs() == []
    assert summary("run")["env_steps"] == 200


def test_a_moved_run_keeps_its_place_and_a_copy_gets_an_id_of_its_own(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "first")
    monkeypatch.setenv("WANDB_ENTITY", "team")
    train(*OPTIONS, "--run_dir", "run", "--trainer.logger.id", "chosen", "--trainer.logger.fork_from", "parent?_step=0")
    monkeypatch.setenv("WANDB_PROJECT", "second")
    monkeypatch.delenv("WANDB_ENTITY")
    Path("run").rename("moved")
    shutil.copytree("moved", "copy", symlinks=True)
    for folder, steps in (("copy", 220), ("moved", 220), ("copy", 240)):
        train("--resume", folder, "--model.total_steps", steps)
    (first, moved), (_, copy, copy_again) = offline_runs("moved"), offline_runs("copy")
    assert first.id == moved.id == "chosen" != copy.id == copy_again.id
    assert (first.branch, moved.branch, moved.name, copy.name) == ("parent", "", "run", "copy")
    assert {(each.entity, each.project) for each in (first, moved, copy, copy_again)} == {("team", "first")}
    assert moved.history[0]["_step"] == first.history[-1]["_step"] + 1
    assert copy.history[0]["_step"] == 0


def test_a_setting_that_wandb_refuses_gets_a_message(capsys):
    assert lit_rl("train", *OPTIONS, "--run_dir", "run", "--trainer.logger.fork_from", "parent") == 2
    assert "W&B refused a setting" in capsys.readouterr().err


def test_no_secret_reaches_the_record_its_logs_or_an_artifact(monkeypatch):
    options = [*OPTIONS, "--model.env", "test_secrets:Takes", "--run_dir", "run", "--trainer.logger.log_model", "true"]
    options += ["--trainer.callbacks+=ModelCheckpoint", "--model.env_kwargs", json.dumps(SURE | DOUBTFUL)]
    options += ["--model.env_kwargs.db_pass", MARK]
    monkeypatch.setattr(sys, "argv", ["lit-rl", "train", *options])
    train(*options)
    (run,) = offline_runs()
    stock, ours = ({entry.path: entry for entry in each.manifest.contents} for each in run.artifacts)
    assert (list(stock), sorted(ours)) == (["model.ckpt"], ["checkpoints/best.ckpt", "config.yaml"])
    config = yaml.safe_load(Path(ours["config.yaml"].local_path).read_text())
    assert config["model"]["init_args"]["env_kwargs"]["db_pass"] == "${LIT_RL_DB_PASS}"
    assert b"--model.env_kwargs.db_pass" in next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert MARK not in repr(config)
    Path("run/config.yaml").unlink()
    assert leaks(".") == []


def test_a_stock_logger_gets_no_secret_from_a_scripts_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", "--openai_key", MARK])
    fit(small(DQN, "test_secrets:Takes", total_steps=10, env_kwargs=DOUBTFUL), logger=WandbLogger())
    wandb.finish()
    wandb.teardown()
    assert b"--openai_key" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert leaks(".") == []
