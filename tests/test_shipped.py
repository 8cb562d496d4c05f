"""What is shipped works: the configs, and the wheel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, lit_rl, summary

from lit_rl.cli.configs import bundled_names

GOALS = {"dqn/cartpole": 475, "reinforce/cartpole": 475, "a2c/cartpole": 475, "ddpg/pendulum": -180}
GOALS |= {"reinforce/copy": 25, "ppo/cartpole": 500}


@pytest.mark.parametrize("name", bundled_names())
def test_every_config_starts(name):
    smaller = ["--model.buffer_size", 1_000, "--model.learning_starts", 100] * (name == "dqn/atari")
    assert lit_rl("train", "--config", name, *smaller, "--trainer.fast_dev_run", "true") == 0


@pytest.mark.parametrize("name", GOALS)
def test_the_quick_configs_solve_their_tasks(name, capsys):
    assert (
        lit_rl("train", "--config", name, "--run_dir", "run", "--seed_everything", 0, "--trainer.logger", "false") == 0
    )
    assert lit_rl("evaluate", "run", "--json") == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] >= GOALS[name]


def test_the_wheel_trains_from_a_bundled_config_outside_the_checkout():
    def run(*command, **kwargs):
        return subprocess.run(command, check=True, capture_output=True, text=True, **kwargs).stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)  # by way of the sdist
    (wheel,) = Path("dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    environ = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    found = run(sys.executable, "-c", "from lit_rl.cli.configs import BUNDLED; print(BUNDLED)", env=environ)
    assert Path(found.strip()) == Path("site/lit_rl/configs").resolve()
    options = ["--config", "reinforce/cartpole", "--model.total_steps", "400", "--run_dir", "run"]
    run("site/bin/lit-rl", "train", *options, env=environ)
    assert summary("run")["env_steps"] == 400
