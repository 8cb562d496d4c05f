"""One run of a peer library for benchmark.py. Takes lit_rl's settings and prints a result, as JSON."""

import importlib
import json
import math
import os
import statistics
import sys
import time
from typing import Any

from speed_workloads import Settings, warm_up

LIT_RL_ONLY: tuple[str, ...] = ("eval_episodes", "eval_interval", "eval_num_envs", "sequence_length")
# These turn off what the peers lack, or have one way by default.
LIT_RL_ONLY += ("normalize_observations", "normalize_rewards", "exploration_persistence", "double", "dueling")
LIT_RL_ONLY += ("ent_coef_init", "inverting_gradients", "activation", "shared_trunk")
LIT_RL_ONLY += ("env", "env_kwargs", "num_envs", "frame_stack", "vectorize", "subprocesses")  # See `make_envs`.


def build(library: str, algorithm: str, given: Settings, seed: int, device: str = "cpu") -> Any:
    """The peer's model for lit_rl's settings."""
    import numpy as np
    from speed_peer_envs import make_envs
    from stable_baselines3.common.noise import NormalActionNoise

    settings = {name: value for name, value in given.items() if name not in (*LIT_RL_ONLY, "total_steps")}
    env, task, policy = make_envs(given, seed), given["env"], "MlpPolicy"
    networks = settings["policy_kwargs"] = {"net_arch": settings.pop("hidden_sizes")}
    if settings.pop("encoder", None):  # The peers' own network is the same one.
        policy, settings["policy_kwargs"] = "CnnPolicy", {}
    elif settings.pop("recurrent", False):
        algorithm, policy, networks["lstm_hidden_size"] = "RecurrentPPO", "MlpLstmPolicy", settings.pop("lstm_size")
    elif task == "Taxi-v4":
        algorithm = "MaskablePPO"
    if algorithm not in ("A2C", "PPO", "RecurrentPPO", "MaskablePPO"):
        settings.pop("n_steps", None)  # It is 1, as theirs is.
    if settings.pop("her", False):
        policy, settings["replay_buffer_class"] = "MultiInputPolicy", importlib.import_module(library).HerReplayBuffer
    if algorithm == "A2C":
        settings["use_rms_prop"] = settings.pop("optimizer") != "torch.optim.Adam"
    if "noise_scale" in settings:
        sigma = (settings.pop("noise_scale") + settings.pop("noise_final_scale")) / 2
        settings["action_noise"] = NormalActionNoise(np.zeros(env.action_space.shape), np.array([sigma]))
    if settings.pop("lr_schedule", "constant") == "linear":
        settings["learning_rate"] = lambda remaining: remaining * given["learning_rate"]
    return getattr(importlib.import_module(library), algorithm)(policy, env, seed=seed, device=device, **settings)


def main(library: str, algorithm: str, settings: Settings, seed: int, cores: int, device: str) -> None:
    if hasattr(os, "sched_setaffinity"):  # JAX has no thread setting. It counts the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import torch

    torch.set_num_threads(cores)
    model, start = build(library, algorithm, settings, seed, device), warm_up(settings)
    marks: list[tuple[int, float]] = []

    def mark(*_: Any) -> bool:
        if not marks and model.num_timesteps >= start:
            marks.append((model.num_timesteps, time.perf_counter()))
        return True

    model.learn(settings["total_steps"], callback=mark)
    returns = statistics.fmean([episode["r"] for episode in model.ep_info_buffer][-10:] or [math.nan])
    rate = (model.num_timesteps - marks[0][0]) / (time.perf_counter() - marks[0][1])
    # The peers' PPO counts passes over a rollout, not minibatches.
    per_count = math.ceil(model.n_steps * model.n_envs / model.batch_size) if algorithm == "PPO" else 1
    print(json.dumps({"steps_per_second": rate, "updates": model._n_updates * per_count, "returns": returns}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
