import csv
import json
import os
import subprocess
import sys
from functools import cache
from itertools import cycle
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from warm_start import WarmProcess, can_fork

from lit_rl import A2C, A3C, DDPG, DQN, PDQN, PPO, REINFORCE, SAC, TD3, DiscreteDDPG, HybridDDPG
from lit_rl.cli.configs import read_config
from lit_rl.cli.main import main
from lit_rl.core.replay_module import ReplayModule

ROOT = Path(__file__).parents[1]
# An algorithm that is listed here joins the conformance suite and every other test of all algorithms.
TASKS = {
    DQN: "CartPole-v1",
    DDPG: "Pendulum-v1",
    REINFORCE: "CartPole-v1",
    A2C: "CartPole-v1",
    PDQN: "lit_rl/Moving-v0",
    HybridDDPG: "lit_rl/Moving-v0",
    DiscreteDDPG: "CartPole-v1",
    TD3: "Pendulum-v1",
    SAC: "Pendulum-v1",
    PPO: "CartPole-v1",
    A3C: "CartPole-v1",
}
ALGORITHMS = list(TASKS)
# One for each way of learning. The others differ from these in nothing that a Trainer sees.
FAMILIES = [DQN, DDPG, REINFORCE, A2C]
REPLAY = [algorithm for algorithm in ALGORITHMS if issubclass(algorithm, ReplayModule)]


def in_turn(firsts, seconds):
    """As few pairs as hold each member of both lists, for cases in which the two do not interact."""
    return list(zip(firsts, cycle(seconds)) if len(firsts) >= len(seconds) else zip(cycle(firsts), seconds))


class Rows(DummyLogger):
    """A logger that keeps what it is given."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def column(self, name):
        return [row[name] for row in self.rows if name in row]


def quiet_trainer(**kwargs):
    defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(**defaults | {"enable_model_summary": False} | kwargs)


def fit(model, ckpt_path=None, **trainer_kwargs):
    quiet_trainer(**trainer_kwargs).fit(model, ckpt_path=ckpt_path)
    return model


@cache
def classic(algorithm):
    """The settings of the classic config of an algorithm, or of the nearest base class that has one."""
    models = [read_config(path)["model"] for path in ROOT.glob("configs/*/classic.yaml")]
    by_name = {model["class_path"].removeprefix("lit_rl."): model["init_args"] for model in models}
    shared = {name: by_name["A2C"][name] for name in ("normalize_observations", "normalize_rewards", "lr_schedule")}
    if issubclass(algorithm, ReplayModule):
        shared |= {name: by_name["DQN"][name] for name in ("n_steps", "exploration_persistence", "batch_size")}
    found = next((by_name[each.__name__] for each in algorithm.__mro__ if each.__name__ in by_name), shared)
    return {name: value for name, value in found.items() if name != "env"}


def small(algorithm, env=None, **kwargs):
    """A quick model on the algorithm's usual task. Tracing costs as much as some 150 eager updates.

    It has the classic form, whose results can be worked out by hand. test_defaults.py covers the default form.
    """
    defaults = classic(algorithm) | {"total_steps": 400, "hidden_sizes": [16], "eval_episodes": 0}
    defaults |= {"num_envs": 1, "n_steps": 2} if issubclass(algorithm, A2C) else {}
    defaults |= {"n_steps": 8, "batch_size": 6, "n_epochs": 2, "learning_rate": 2e-3} if algorithm is PPO else {}
    defaults |= {"ent_coef_init": 0.01} if algorithm is SAC else {}
    defaults |= {"compile": False} if kwargs.get("total_steps", 400) <= 100 else {}  # over before a trace would be
    return algorithm(env or TASKS.get(algorithm, "CartPole-v1"), **defaults | kwargs)


def saved(model, path="model.ckpt"):
    model.trainer.save_checkpoint(path, weights_only=False)
    return path


def observed(model, *observations, masks=None):
    """Raw observations as the model's networks take them."""
    arrays = (*model.layout.stack(observations), *([] if masks is None else [np.array(masks, bool)]))
    return model.preprocess(tuple(map(torch.from_numpy, arrays)), model.dtype)


def learned_value(model, observation, mask=None):
    """The value of an episode's first state, in the units of the rewards that were learned from."""
    obs = observed(model, np.asarray(observation), masks=None if mask is None else [mask])
    values = model.values(obs, torch.zeros(1, model.memory_size))[0] if model.has_memory else model.values(obs)
    return values.max().item()


def action_probs(model, observation):
    """Those of REINFORCE's latest policy."""
    return model.net.distribution(observed(model, observation), torch.zeros(1, 0), None)[0].probs[0]


def lit_rl(*args):
    """Run the command in this process, and return its exit code."""
    try:
        main([str(arg) for arg in args])
    except SystemExit as stop:
        return stop.code
    return 0


def script(name, *args, env=None, cold=False, **popen_kwargs):
    """Start a file of scripts/, or one at an absolute path. A None in `env` removes that variable.

    With `cold` it gets a new interpreter, for tests of what happens while the libraries are imported.
    """
    folders = [ROOT, *{path.parent for path in ROOT.glob("tests/**/test_*.py")}]  # Tests define environments too.
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | (env or {})
    environ = {key: value for key, value in environ.items() if value is not None}
    command = [sys.executable, str(ROOT / "scripts" / name), *map(str, args)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start = WarmProcess if not cold and can_fork(env or {}, popen_kwargs) else subprocess.Popen
    return start(command, env=environ, text=True, **pipes | popen_kwargs)


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def metrics(run):
    return list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]
