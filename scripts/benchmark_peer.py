"""One run of Stable-Baselines3 or SBX for benchmark.py. Takes lit_rl's settings and prints a result, as JSON."""

import importlib
import json
import os
import statistics
import sys
import time
from typing import Any

LIT_RL_ONLY = ("eval_episodes", "eval_interval", "eval_num_envs")


def main(job: dict[str, Any]) -> None:
    cores = job.pop("cores")
    if hasattr(os, "sched_setaffinity"):  # JAX has no thread setting. It counts the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    import numpy as np
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(cores)
    library, algorithm = job.pop("library"), job.pop("algorithm")
    total_steps, warm_up = job.pop("total_steps"), job.pop("warm_up")
    env = make_vec_env(job.pop("env"), job.pop("num_envs", 1), seed=job["seed"])
    settings = {name: value for name, value in job.items() if name not in LIT_RL_ONLY}
    settings["policy_kwargs"] = {"net_arch": settings.pop("hidden_sizes")}
    if algorithm == "A2C":
        settings["use_rms_prop"] = settings.pop("optimizer") != "torch.optim.Adam"
    if algorithm == "DDPG":
        sigma = (settings.pop("noise_scale") + settings.pop("noise_final_scale")) / 2
        settings["action_noise"] = NormalActionNoise(np.zeros(env.action_space.shape), np.array([sigma]))
    if settings.pop("lr_schedule", "constant") == "linear":
        settings["learning_rate"] = lambda remaining: remaining * job["learning_rate"]
    model = getattr(importlib.import_module(library), algorithm)("MlpPolicy", env, device="cpu", **settings)

    marks: list[tuple[int, float]] = []

    def mark(*_: Any) -> bool:
        if not marks and model.num_timesteps >= warm_up:
            marks.append((model.num_timesteps, time.perf_counter()))
        return True

    model.learn(total_steps, callback=mark)
    rate = (model.num_timesteps - marks[0][0]) / (time.perf_counter() - marks[0][1])
    returns = statistics.fmean([episode["r"] for episode in model.ep_info_buffer][-10:])
    print(json.dumps({"steps_per_second": rate, "updates": model._n_updates, "returns": returns}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
