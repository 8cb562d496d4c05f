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
from speed_workloads import A2C, WORKLOADS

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


def prioritized(repeats: int) -> Findings:
    algorithm, settings = WORKLOADS["dqn_zoo"]
    rates: dict[bool, list[float]] = {False: [], True: []}
    for seed in range(repeats):
        for on, measured in rates.items():
            options = [*as_options(algorithm, settings), f"--model.prioritized_replay={str(on).lower()}"]
            measured.append(run_lit_rl(options, settings, seed).steps_per_second)
    uniform, by_priority = map(statistics.median, rates.values())
    yield Finding(
        f"extra time for prioritised replay on dqn_zoo, from {uniform:,.0f} steps a second, %",
        100 * (uniform / by_priority - 1),
        30,
    )


def _filled(size: int, env: str = "CartPole-v1", **settings: Any) -> DQN:
    model = DQN(env, total_steps=size + 1, buffer_size=size, learning_starts=size, num_envs=50, **settings)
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
    check.__name__: check for check in (hogwild, prioritized, sampling, pixel_memory, endurance, saving)
}
