"""One process of the RL Zoo's `--optimize`, on the search space, the budget and the pruner of `lit-rl tune`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.train import train

CONFIG = "Pendulum-v1: {policy: MlpPolicy, n_envs: 1, n_timesteps: 0, n_steps: 1024, normalize: true}"


def sample(trial: Any, *_: Any) -> dict[str, Any]:
    """PPO's declared space. It is repeated here so that the Zoo's time does not include importing lit_rl."""
    choose = trial.suggest_categorical
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
        "gamma": choose("gamma", [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]),
        "policy_kwargs": {"net_arch": [choose("width", [64, 128, 256])] * 2},
        "gae_lambda": choose("gae_lambda", [0.8, 0.9, 0.95, 1.0]),
        "ent_coef": choose("ent_coef", [0.0, 0.003, 0.01, 0.03, 0.1]),
        "batch_size": choose("batch_size", [64, 128, 256]),
        "n_epochs": choose("n_epochs", [4, 10, 20]),
        "clip_range": choose("clip_range", [0.1, 0.2, 0.3]),
    }


if __name__ == "__main__":
    trials, steps = sys.argv[1:]
    HYPERPARAMS_SAMPLER["ppo"], HYPERPARAMS_CONVERTER["ppo"] = sample, dict
    torch.set_num_threads(1)
    (config := Path(folder := tempfile.mkdtemp(dir="."), "ppo.yml")).write_text(CONFIG)
    options = f"--algo ppo --env Pendulum-v1 -n {steps} --conf-file {config} --log-folder {folder} --device cpu"
    options += f" -optimize --max-total-trials {trials} --pruner median --n-startup-trials 5 --n-evaluations 10"
    options += " --eval-episodes 5 --storage zoo.log --study-name zoo --no-optim-plots --verbose 0"
    sys.argv[1:] = options.split()
    train()
