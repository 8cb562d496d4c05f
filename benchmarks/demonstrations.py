"""Score learning from demonstrations and from sparse goals. Each score is the last policy's, on 100 episodes."""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from typing import Any

import lightning as L
import torch
from sparse_tasks import Arm, BitFlipping

from lit_rl import BC, DQN, PPO, SAC, TD3, Policy, evaluate, record

Seeds = list[int]
Lines = Iterator[str]
LANDER, HOPPER, PARKING = "LunarLander-v3", "Hopper-v5", "highway_env:parking-v0"


def trained(algorithm: Any, env: Any, seed: int, callbacks: Any = None, **settings: Any) -> Any:
    L.seed_everything(seed, verbose=False)
    model = algorithm(env, **{"eval_episodes": 0} | settings)
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator="cpu", callbacks=callbacks, **quiet).fit(model)
    return model


def score(policy: Any, env: Any) -> float:
    result = evaluate(policy, env)
    return round(result.get("success_rate", result["return_mean"]), 2)


def bits(seeds: Seeds) -> Lines:
    settings = {"total_steps": 200_000, "num_envs": 8, "gamma": 0.9, "hidden_sizes": [256, 256]}
    settings |= {"exploration_final_eps": 0.2, "exploration_persistence": 1}
    for her, used in ((True, seeds), (False, seeds[:1])):
        models = (trained(DQN, BitFlipping, seed, her=her, **settings) for seed in used)
        yield f"her {her}: {[score(model, BitFlipping) for model in models]}"


def parking(seeds: Seeds) -> Lines:
    for seed in seeds:
        started, model = time.process_time(), trained(SAC, PARKING, seed, her=True, gamma=0.95, total_steps=100_000)
        yield f"seed {seed}: {time.process_time() - started:.0f} s, {score(model, PARKING)}"


def reach(seeds: Seeds) -> Lines:
    yield f"the controller: {record(Arm.controller, Arm, 50, 'demos')['success_rate']}"
    for demonstrations in ("demos", None):
        settings = {"total_steps": 10_000, "demonstrations": demonstrations}
        yield f"demonstrations {demonstrations}: {[score(trained(SAC, Arm, seed, **settings), Arm) for seed in seeds]}"


def cloning(seeds: Seeds) -> Lines:
    record(teacher := trained(PPO, LANDER, 0, total_steps=500_000), LANDER, 20, "demos")
    clones = [score(trained(BC, LANDER, seed, demonstrations="demos"), LANDER) for seed in seeds]
    yield f"the teacher: {score(teacher, LANDER)}; its clones: {clones}"


def offline(seeds: Seeds) -> Lines:
    teacher = partial(Policy(trained(SAC, HOPPER, 0, total_steps=50_000)), deterministic=False)
    data = record(teacher, HOPPER, round(100_000 / evaluate(teacher, HOPPER, 20)["length_mean"]), "demos")
    yield f"the data: {data['return_mean']:.0f} over {data['episodes'] * data['length_mean']:,.0f} steps"
    for name, algorithm in (("BC", BC), ("offline TD3", partial(TD3, offline=True, total_steps=50_000))):
        yield f"{name}: {[score(trained(algorithm, HOPPER, seed, demonstrations='demos'), HOPPER) for seed in seeds]}"


def improving(seeds: Seeds) -> Lines:
    """The clones have few episodes to go by, so there is room to improve."""
    record(Arm.controller, Arm, 15, "arm")
    record(trained(PPO, LANDER, 0, total_steps=150_000), LANDER, 10, "lander")
    runs = [(SAC, Arm, 10_000), (TD3, Arm, 10_000), (PPO, Arm, 50_000), (DQN, LANDER, 100_000), (PPO, LANDER, 100_000)]
    for seed in seeds:
        for env, name in ((Arm, "arm"), (LANDER, "lander")):
            (clone := trained(BC, env, seed, demonstrations=name)).trainer.save_checkpoint("clone.ckpt")
            yield f"seed {seed}, {name}, the clone: {score(clone, env)}"
            for algorithm, _, steps in (run for run in runs if run[1] is env):
                curve: list[float] = []
                note = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=partial(_note, curve, env))
                trained(algorithm, env, seed, [note], init_from="clone.ckpt", total_steps=steps)
                yield f"  {algorithm.__name__}: lowest {min(curve)}, last {curve[-1]}"


def _note(curve: list[float], env: Any, _: Any, model: Any) -> None:
    curve.append(score(model, env))


CHECKS: dict[str, Callable[[Seeds], Lines]] = {
    check.__name__: check for check in (bits, parking, reach, cloning, offline, improving)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=CHECKS, help="(default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    for name in options.checks or CHECKS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for line in CHECKS[name](options.seeds):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
