"""What is shipped works: the configs, and the wheel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, lit_rl, metrics, summary

from lit_rl.cli.configs import BUNDLED, bundled_names

GOALS = {
    "a2c/cartpole": 475,
    "ddpg/pendulum": -180,
    "reinforce/copy": 25,
    "ppo/cartpole": 500,
}
RUN = ["--run_dir", "run", "--seed_everything", 0, "--trainer.logger", "false"]


def stopping_at(goal):
    """The options that stop a run at the first evaluation that meets a goal."""
    stop = {"monitor": "eval/return", "mode": "max", "patience": 99, "stopping_threshold": goal - 1e-3}
    callbacks = [{"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": stop}]
    return "--trainer.callbacks", json.dumps(callbacks)


# `helpers.small` builds most tests' models from the classic configs.
@pytest.mark.parametrize("name", [name for name in bundled_names() if not name.endswith("/classic")])
def test_every_config_starts(name):
    if name == "sac/fetch_reach":
        pytest.importorskip("gymnasium_robotics", reason="it needs an older MuJoCo than the other tests")
    options = "--trainer.fast_dev_run true --model.compile false --model.eval_max_steps 5"
    options += " --model.buffer_size 1000" * (name == "dqn/atari")
    options += " --model.learning_starts 100" * ("learning_starts" in (BUNDLED / f"{name}.yaml").read_text())
    assert lit_rl("train", "--config", name, *options.split()) == 0


def test_the_default_config_solves_its_task_on_fresh_episodes(capsys):
    assert lit_rl("train", "--config", "dqn/cartpole", *RUN, *stopping_at(500)) == 0
    assert lit_rl("evaluate", "run", "--episodes", 10, "--json") == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] >= 475


@pytest.mark.parametrize(("name", "goal"), GOALS.items())
def test_the_quick_configs_solve_their_tasks(name, goal):
    assert lit_rl("train", "--config", name, *RUN, *stopping_at(goal)) == 0
    assert float(metrics("run")[-1]["eval/return"]) >= goal


def test_the_wheel_trains_from_a_bundled_config_outside_the_checkout():
    def run(*command, **kwargs):
        return subprocess.run(command, check=True, capture_output=True, text=True, **kwargs)

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)  # by way of the sdist
    (wheel,) = Path("dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", "site", wheel)
    shipped = Path("site/lit_rl/configs")
    assert {path.relative_to(shipped).with_suffix("").as_posix() for path in shipped.rglob("*.yaml")} == set(
        bundled_names()
    )
    (shipped / "reinforce/cartpole.yaml").rename(shipped / "reinforce/only_here.yaml")  # so not from the checkout
    environ = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    options = ["--config", "reinforce/only_here", "--model.total_steps", "400", "--run_dir", "run"]
    said = run("site/bin/lit-rl", "train", *options, env=environ).stderr  # in a new interpreter, as users start it
    assert [
        line
        for line in said.splitlines()
        if line
        and not line.startswith(("REINFORCE ", "Run folder", "W&B", "Trained for", "Checkpoint:", "To evaluate"))
    ] == []
    assert summary("run")["env_steps"] == 400
