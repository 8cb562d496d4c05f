"""The benchmark's checks of lit_rl against itself: workers, large replays and long runs."""

import statistics
import time
import timeit
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch
from speed_runs import Finding, Findings, as_options, rate, run_lit_rl, train
from speed_workloads import A2C, WORKLOADS, Settings

from lit_rl import DQN
from lit_rl.data.samplers import TD_ERRORS


def hogwild(repeats: int) -> Findings:
    settings = A2C | {"total_steps": 240_000}
    options = [*as_options("A2C", settings), "--trainer.strategy=hogwild"]
    pairs = [
        [run_lit_rl([*options, f"--trainer.devices={workers}"], settings, seed).steps_per_second for workers in (1, 2)]
        for seed in range(repeats)
    ]
    one, two = map(statistics.median, zip(*pairs, strict=True))
    yield Finding(f"two hogwild workers on a2c, times one's {one:,.0f} steps a second", two / one, 1.8, at_least=True)


def _gain(algorithm: str, settings: Settings, change: Settings, repeats: int) -> tuple[float, float]:
    """The steps a second with some settings changed, and how many times as fast it is without the change."""
    variants = settings, settings | change
    pairs = [
        [run_lit_rl(as_options(algorithm, each), each, seed).steps_per_second for each in variants]
        for seed in range(repeats)
    ]
    plain, changed = map(statistics.median, zip(*pairs, strict=True))
    return changed, plain / changed


def batched(repeats: int) -> Findings:
    single, gain = _gain("A2C", A2C | {"num_envs": 256, "total_steps": 2_048_000}, {"vectorize": False}, repeats)
    yield Finding(f"a2c with 256 batched CartPoles, times single copies' {single:,.0f} steps a second", gain, 3, True)


def workers(repeats: int) -> Findings:
    alone, gain = _gain(*WORKLOADS["ppo_hopper_workers"], {"subprocesses": False}, repeats)
    yield Finding(f"ppo_hopper_workers, times one process's {alone:,.0f} steps a second", gain, 1.5, at_least=True)


def normalizing(repeats: int) -> Findings:
    for name in ("dqn_small", "ddpg_small", "a2c", "ppo_continuous"):
        _, ratio = _gain(*WORKLOADS[name], {"normalize_observations": "auto", "normalize_rewards": "auto"}, repeats)
        yield Finding(f"extra time for normalising on {name}, %", 100 * (ratio - 1), 10)


def prioritized(repeats: int) -> Findings:
    _, ratio = _gain(*WORKLOADS["dqn_zoo"], {"prioritized_replay": True}, repeats)
    yield Finding("extra time for prioritised replay on dqn_zoo, %", 100 * (ratio - 1), 30)


def _filled(size: int, env: str = "CartPole-v1", **settings: Any) -> DQN:
    model = DQN(
        env, total_steps=size + 1, buffer_size=size, learning_starts=size, num_envs=50, vectorize=False, **settings
    )
    model.clock.stop_at = size
    list(model.dataset)
    return model


def sampling(repeats: int) -> Findings:
    """A batch of 64 with priorities and 3-step returns, and the update of its priorities."""

    def microseconds(size: int) -> float:
        model, errors = _filled(size, prioritized_replay=True, n_steps=3), torch.randn(64)
        sampler = model.dataset.sampler

        def draw() -> None:
            sampler.sample(64, model.rng)
            sampler.after_update({TD_ERRORS: errors})

        return statistics.median(timeit.repeat(draw, number=1_000, repeat=repeats)) * 1_000

    small = microseconds(10_000)
    yield Finding(
        f"µs to sample from a million transitions, against {small:.0f} from 10,000",
        microseconds(10**6),
        round(2 * small),
    )


def pixel_memory(repeats: int) -> Findings:
    tracemalloc.start()
    model = _filled(100_000, "lit_rl/Catch-v0", frame_stack=4)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield Finding(f"peak GB for {len(model.dataset.buffer):,} transitions of 4x80x80 stacks", peak / 1e9, 0.7)


def _watch_memory(sizes: list[int], pid: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        while True:
            sizes.append(sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.25)


def endurance(repeats: int) -> Findings:
    """Ten times the usual steps. The third tenth of the run is compared with the ninth."""
    algorithm, settings = WORKLOADS["dqn_small"]
    workers = ["--trainer.strategy=hogwild", "--trainer.devices=2"]
    runs = {
        "dqn_small": as_options(algorithm, settings | {"total_steps": 200_000, "buffer_size": 10_000}),
        "hogwild": [*as_options("A2C", A2C | {"total_steps": 2_400_000}), *workers],
    }
    for name, options in runs.items():
        sizes: list[int] = []
        rows, _, seconds, _ = train(options, 0, watch=partial(_watch_memory, sizes))
        tenths = [rows[(len(rows) - 1) * tenth // 10] for tenth in (2, 3, 8, 9)]
        to_end = [float(rows[-1]["time/seconds"]) - float(row["time/seconds"]) for row in tenths]
        early, late = (sizes[-round(to_end[at] / seconds * len(sizes))] for at in (0, 2))
        yield Finding(f"{name} at ten times its steps, growth of memory, %", 100 * (late / early - 1), 2)
        yield Finding(
            f"{name} at ten times its steps, fall in speed, %", 100 * (1 - rate(*tenths[2:]) / rate(*tenths[:2])), 10
        )


def saving(repeats: int) -> Findings:
    """A run that fills 3 GB of replay, with and without checkpoints."""
    options = ["--config=dqn/catch_pixels", "--model.total_steps=480000", "--model.eval_episodes=0"]
    options += ["--model.train_freq=2", "--model.gradient_steps=1"]
    (*_, seconds, megabytes), (*_, bare_seconds, bare_megabytes) = (
        train([*options, f"--trainer.enable_checkpointing={on}"], 0) for on in ("true", "false")
    )
    yield Finding(
        f"share of a {seconds:.0f} s run spent on saving 3 GB of replay, %", 100 * (1 - bare_seconds / seconds), 5
    )
    yield Finding("peak memory with saving over that without", megabytes / bare_megabytes, 1.2)


CHECKS: dict[str, Callable[[int], Findings]] = {
    check.__name__: check
    for check in (hogwild, batched, workers, normalizing, prioritized, sampling, pixel_memory, endurance, saving)
}
