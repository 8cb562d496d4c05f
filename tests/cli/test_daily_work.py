"""Videos, sweeps, other loggers, starting from weights, and reproduce.py."""

import csv
import importlib
import shutil
import sys
from pathlib import Path

import av
import lightning as L
import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, fit, lit_rl, metrics, saved, small, summary, weights
from probes import Constant
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from lit_rl import A2C, DQN, PPO
from lit_rl.callbacks import EvaluationVideos

QUICK = "--model DQN --model.env CartPole-v1 --model.total_steps 40 --model.eval_episodes 1".split()
QUICK += "--model.compile false --trainer.logger false".split()


class Fading(Constant):
    """Five steps, in pictures with odd sides that get brighter."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 12.5}  # noqa: RUF012

    def __init__(self):
        super().__init__(length=5)

    def render(self):
        return np.full((33, 47, 3), 50 * self.t, np.uint8)


def brightness(path):
    with av.open(str(path)) as video:
        assert video.streams[0].average_rate == 12.5
        return [round(frame.to_ndarray(format="rgb24").mean() / 50) for frame in video.decode()]


def test_evaluate_films_whole_episodes():
    path = saved(fit(small(DQN, f"{__name__}:Fading", total_steps=10)))
    assert lit_rl("evaluate", path, "--video", "clips/two.mp4", "--video_episodes", 2) == 0
    assert brightness("clips/two.mp4") == [0, 1, 2, 3, 4, 5] * 2


def test_filming_in_training_leaves_the_run_as_it_was():
    models = []
    for callbacks in ([], [EvaluationVideos("clips", every=4)]):
        L.seed_everything(0)
        models.append(fit(small(A2C, Fading, total_steps=100), callbacks=callbacks))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert [int(path.stem) for path in sorted(Path("clips").iterdir())] == [40, 80, 100]


def test_what_cannot_be_filmed_is_refused_before_training(capsys, monkeypatch):
    filming = [*QUICK, "--trainer.callbacks+=EvaluationVideos", "--run_dir", "run"]
    assert lit_rl("train", *filming, "--model.env", "Constant-v0") == 2
    assert '"rgb_array"' in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "av", None)
    assert lit_rl("train", *filming) == 2
    assert 'pip install "lit-rl[video]"' in capsys.readouterr().err


def test_play_draws_each_step_in_a_window(monkeypatch):
    import pygame

    shown, path = [], saved(fit(small(DQN, env_kwargs={"max_episode_steps": 4}, total_steps=10)))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_size()))
    assert lit_rl("play", path, "--episodes", 1) == 0
    assert shown == [(600, 400)] * 5


def test_play_opens_a_window_for_an_unregistered_class(monkeypatch):
    import pygame

    shown, path = [], saved(fit(small(DQN, f"{__name__}:Fading", total_steps=10)))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_at((0, 0))[0]))
    assert lit_rl("play", path, "--episodes", 1) == 0
    assert shown == [0, 50, 100, 150, 200, 250]


def test_a_new_run_starts_from_anothers_weights(capsys):
    assert lit_rl("train", *QUICK, "--model.normalize_observations", "true", "--run_dir", "first") == 0
    shutil.copy("first/checkpoints/last.ckpt", "first/checkpoints/best.ckpt")
    second = ["--config", "first/config.yaml", "--model.init_from", "first", "--run_dir", "second"]
    assert lit_rl("train", *second, "--model.hidden_sizes", "[3]") == 2
    assert "networks differ" in capsys.readouterr().err
    assert lit_rl("train", *second, "--model.activation", "tanh") == 2
    assert not Path("second").exists()

    assert lit_rl("train", *second, "--seed_everything", 1, "--model.learning_rate", 1e-12) == 0
    before, after = weights("first/checkpoints/last.ckpt"), weights("second/checkpoints/last.ckpt")
    torch.testing.assert_close(after["q.network.output.weight"], before["q.network.output.weight"])
    assert after["preprocess.converters.0.normalizer._extra_state"][0, 0] == 80  # the count of steps seen
    assert summary("second")["env_steps"] == 40
    shutil.rmtree("first")  # which is needed no longer
    assert lit_rl("train", "--resume", "second", "--model.total_steps", 50) == lit_rl("evaluate", "second") == 0


def test_ppo_starts_from_a2c():
    first = fit(small(A2C, total_steps=20))
    second = fit(small(PPO, total_steps=20, init_from=saved(first), learning_rate=1e-12))
    torch.testing.assert_close(second.net.state_dict(), first.net.state_dict())


def logged_by_csv():
    files = sorted(Path("run").rglob("version_*/metrics.csv"))
    return [int(row["step"]) for file in files for row in csv.DictReader(file.open()) if row["eval/return"]]


def logged_by_tensorboard():
    folders = sorted(Path("run").rglob("version_*"))
    return [event.step for each in folders for event in EventAccumulator(str(each)).Reload().Scalars("eval/return")]


@pytest.mark.parametrize(("name", "read"), [("CSVLogger", logged_by_csv), ("TensorBoardLogger", logged_by_tensorboard)])
def test_other_loggers_take_wandbs_place(name, read):
    Path("log.yaml").write_text(f"trainer:\n  logger:\n    class_path: lightning.pytorch.loggers.{name}\n")
    assert lit_rl("train", *QUICK[:-2], "--config", "log.yaml", "--run_dir", "run") == 0
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 60) == 0
    assert read() == [int(row["env_steps"]) for row in metrics("run") if row["eval/return"]] != []
    assert not Path("run/wandb").exists()


@pytest.mark.parametrize("pick", [0, -1])
def test_the_sweeps_arguments_as_the_agent_writes_them(pick, capsys):
    sweep = yaml.safe_load((ROOT / "sweeps/ppo_cartpole.yaml").read_text())
    drawn = {
        name: (spec.get("values") or [spec.get(key, spec.get("value")) for key in ("min", "max")])[pick]
        for name, spec in sweep["parameters"].items()
    } | {"model.batch_size": 64.0, "model.ent_coef": 1e-05}
    args = create_sweep_command_args({"args": {name: {"value": value} for name, value in drawn.items()}})["args"]
    assert (ROOT / sweep["program"]).is_file()
    assert lit_rl("train", *sweep["command"][3:-1], *args, "--print_config") == 0
    settings = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    assert {name: settings[name.removeprefix("model.")] for name in drawn} == drawn


def test_reproduce_trains_scores_and_goes_on(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    reproduce = importlib.import_module("reproduce")
    config = {"env": "Constant-v0", "env_kwargs": {"length": 3}, "total_steps": 40, "compile": False}
    Path("bundled/dqn").mkdir(parents=True)
    Path("bundled/dqn/acrobot.yaml").write_text(yaml.dump({"model": {"class_path": "DQN", "init_args": config}}))
    monkeypatch.setattr("lit_rl.cli.configs.BUNDLED", Path("bundled"))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(sys, "argv", "reproduce.py dqn/acrobot --seeds 1 2 --runs out --page page.md".split())
    Path("page.md").write_text(f"Before\n{reproduce.TABLE_START}\nold\n{reproduce.TABLE_END}\nAfter\n")
    reproduce.main()
    page = Path("page.md").read_text()
    assert "| `dqn/acrobot` | 40 | 2 | 3.0 | 3.0 to 3.0 | -76.6, Zoo | 100,000 |" in page
    assert (page[:7], page[-7:], "old" in page, Path("page.png").exists()) == ("Before\n", "\nAfter\n", False, True)

    Path("bundled/dqn/acrobot.yaml").write_text(Path("bundled/dqn/acrobot.yaml").read_text().replace("3", "4"))
    with pytest.raises(SystemExit, match=r"another model\.env_kwargs\.length"):
        reproduce.main()
