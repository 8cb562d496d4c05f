"""Through the real client, offline, with the record read back."""

import os
from pathlib import Path

import pytest
from helpers import metrics, script, summary
from wandb_record import OfflineRun

OPTIONS = ["--model", "DQN", "--model.env", "CartPole-v1", "--model.num_envs", 4, "--model.total_steps", 1_000]


def train(*options, **popen_kwargs):
    process = script("train.py", *options, **popen_kwargs)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return errors


def offline_runs():
    return [OfflineRun(folder) for folder in sorted(Path("run/wandb").glob("offline-run-*"))]


def test_config_metrics_and_summary_arrive_and_a_resume_continues_the_run():
    train(*OPTIONS, "--run_dir", "run", "--seed_everything", 3, "--trainer.logger.project", "mine")
    train("--resume", "run", "--model.total_steps", 2_000)
    first, second = offline_runs()
    assert (first.id, first.project) == (second.id, "mine")
    assert {
        "algorithm": "DQN",
        "env": "CartPole-v1",
        "gamma": 0.99,
        "seed_everything": 3,
    }.items() <= first.config.items()
    assert second.config["total_steps"] == 2_000
    assert first.axes["*"] == second.axes["*"] == "env_steps"

    history = first.history + second.history
    assert [row["env_steps"] for row in history] == [int(row["env_steps"]) for row in metrics("run")]
    assert history[-1]["env_steps"] == 2_000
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
    errors = train(*OPTIONS, "--run_dir", "run", env=no_key, stdin=terminal)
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
    assert [row["env_steps"] for row in run.history if any("eval/video" in key for key in row)] == [500, 1_000]
    assert len(list(Path("run/videos").glob("*.mp4"))) == 2
    (artifact,) = run.artifacts
    assert {entry.path for entry in artifact.manifest.contents} == {"checkpoints/best.ckpt", "config.yaml"}


def test_wandb_mode_is_obeyed():
    assert "W&B" not in train(*OPTIONS, "--run_dir", "run", env={"WANDB_MODE": "disabled"})
    assert offline_runs() == []
    assert summary("run")["env_steps"] == 1_000
