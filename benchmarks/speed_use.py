"""The benchmark's checks of daily use: the Python API, logging, trained policies and pixel replay."""

import logging
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from functools import partial
from typing import Any

import lightning as L
import numpy as np
from speed_peer import build
from speed_runs import Finding, Findings, as_options, run_lit_rl, run_peer, train
from speed_workloads import WORKLOADS, warm_up

import lit_rl
from lit_rl.graph.processor import limit_threads


def python_api(repeats: int) -> Findings:
    """A stock Trainer, with its own logger, progress bar and checkpoints."""
    algorithm, settings = WORKLOADS["dqn_small"]
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

    class Stopwatch(L.Callback):
        start: tuple[int, float] | None = None

        def on_train_epoch_end(self, trainer: L.Trainer, model: Any) -> None:
            if self.start is None and model.env_steps >= warm_up(settings):
                self.start = model.env_steps, time.perf_counter()

    def from_python(seed: int) -> float:
        L.seed_everything(seed, verbose=False)
        model, watch = getattr(lit_rl, algorithm)(**settings, eval_episodes=0), Stopwatch()
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            L.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=[watch]).fit(model)
        assert watch.start is not None
        return float((model.env_steps - watch.start[0]) / (time.perf_counter() - watch.start[1]))

    options = as_options(algorithm, settings)
    ratios = [run_lit_rl(options, settings, seed).steps_per_second / from_python(seed) for seed in range(repeats)]
    yield Finding("extra time for Trainer().fit over the command line, %", 100 * (statistics.median(ratios) - 1), 10)


def logging_cost(repeats: int) -> Findings:
    """Start-up and exit are counted, so the run is long enough for a user to care."""
    algorithm, settings = WORKLOADS["dqn_small"]
    options = as_options(algorithm, settings | {"total_steps": 200_000})
    bare = [f"--trainer.{name}=false" for name in ("logger", "enable_checkpointing", "enable_progress_bar")]
    pairs = [
        [train(each, seed)[2] for each in (options, [*options, *bare, "--model.log_interval=200000"])]
        for seed in range(repeats)
    ]
    full, without = map(statistics.median, zip(*pairs, strict=True))
    yield Finding(f"share of a {full:.0f} s run for logging, W&B and checkpoints, %", 100 * (1 - without / full), 5)


def acting(repeats: int) -> Findings:
    """On Pendulum, whose episodes are of one length whatever the policy."""
    from stable_baselines3.common.evaluation import evaluate_policy

    def speedup(ours: Callable[[], Any], theirs: Callable[[], Any], number: int) -> float:
        ours(), theirs()
        times = [[timeit.timeit(each, number=number) for each in (ours, theirs)] for _ in range(3 * repeats)]
        return statistics.median(slow / fast for fast, slow in times)

    for name in ("ppo_continuous", "sac"):
        algorithm, settings = WORKLOADS[name]
        model, peer = getattr(lit_rl, algorithm)(**settings), build("stable_baselines3", algorithm, settings, 0)
        obs = model.observation_space.sample()
        with limit_threads(1), closing(model.eval_envs) as envs:
            one = speedup(partial(lit_rl.Policy(model), obs), partial(peer.predict, obs, deterministic=True), 1_000)
            many = speedup(
                partial(envs.play, 5, np.random.SeedSequence(0)), partial(evaluate_policy, peer, peer.env, 5), 1
            )
        yield Finding(f"{name}: a policy on one observation, times as fast as predict", one, 2, at_least=True)
        yield Finding(f"{name}: evaluation, times as fast as evaluate_policy", many, 2, at_least=True)


def pixel_peak(repeats: int) -> Findings:
    algorithm, settings = WORKLOADS["dqn_pixels"]
    settings = settings | {"total_steps": 100_000, "buffer_size": 100_000, "learning_starts": 99_900}
    ours = train(as_options(algorithm, settings), 0)[3]
    theirs = run_peer("stable_baselines3", algorithm, settings, 0, 1).megabytes
    what = f"peak memory with 100,000 stacks of 4x80x80, {ours:,.0f} MB, over Stable-Baselines3's {theirs:,.0f} MB"
    yield Finding(what, ours / theirs, 1 / 3)


CHECKS: dict[str, Callable[[int], Findings]] = {
    check.__name__: check for check in (python_api, logging_cost, acting, pixel_peak)
}
