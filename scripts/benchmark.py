"""Time lit_rl beside Stable-Baselines3 and SBX on the same work. Needs the `bench` extra and an idle machine.

docs/speed.md has the method.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from benchmark_load import CHECKS
from benchmark_runs import A2C, SCRIPTS, WORKLOADS, Result, as_options, run, run_lit_rl, warm_up

import lit_rl
from lit_rl.cli.configs import find_config, read_config

PEERS = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX"}
SMALL_MEAN = "geometric mean of dqn_small and ddpg_small"
TARGETS = {"dqn_small": 1.3, "ddpg_small": 1.3, SMALL_MEAN: 2.0, "a2c": 2.0, "hogwild": 1.8}

SCALING = "hogwild"
COMMANDS = ("dqn/cartpole", "ddpg/pendulum")


def run_peer(peer: str, algorithm: str, settings: dict[str, Any], seed: int, cores: int) -> Result:
    job = {"library": peer, "algorithm": algorithm, "seed": seed, "cores": cores, "warm_up": warm_up(settings)}
    output, seconds, megabytes = run([SCRIPTS / "benchmark_peer.py", json.dumps(job | settings)], dict(os.environ))
    return Result(seconds=seconds, megabytes=megabytes, **json.loads(output.splitlines()[-1]))


def best_cores(peer: str, algorithm: str, settings: dict[str, Any]) -> int:
    """Tried on a shortened run."""
    short = settings | {"total_steps": max(settings["total_steps"] // 4, 2_000)}
    short |= {"learning_starts": 100} if "learning_starts" in settings else {}
    counts = {count for count in (1, 2, 4, 8, os.cpu_count() or 1) if count <= (os.cpu_count() or 1)}
    return max(counts, key=lambda cores: run_peer(peer, algorithm, short, 0, cores).steps_per_second)


def medians(results: dict[str, list[Result]]) -> dict[str, Result]:
    return {
        name: Result(*map(statistics.median, zip(*(vars(result).values() for result in runs), strict=True)))
        for name, runs in results.items()
    }


def compare(algorithm: str, settings: dict[str, Any], ours: dict[str, Any], repeats: int) -> dict[str, Result]:
    """Run each of `ours`, a function of the seed, and each peer, in turn."""
    peers = {peer: name for peer, name in PEERS.items() if (peer, algorithm) != ("sbx", "A2C")}  # SBX has no A2C.
    cores = {peer: best_cores(peer, algorithm, settings) for peer in peers}
    results: dict[str, list[Result]] = {}
    for seed in range(repeats):
        for name, measure in ours.items():
            results.setdefault(name, []).append(measure(seed))
        for peer, name in peers.items():
            result = run_peer(peer, algorithm, settings, seed, cores[peer])
            results.setdefault(f"{name}, {cores[peer]} core{'s' * (cores[peer] > 1)}", []).append(result)
    counts = {name: {result.updates for result in runs} for name, runs in results.items()}
    if len(set().union(*counts.values())) > 1:
        sys.exit(f"The libraries did not make the same number of updates: {counts}")
    return medians(results)


def show(title: str, results: dict[str, Result]) -> None:
    for name, result in results.items():
        print(
            f"| {title} | {name} | {result.steps_per_second:,.0f} | {result.seconds:.1f} | {result.megabytes:.0f} "
            f"| {result.updates:,.0f} | {result.returns:.0f} |",
            flush=True,
        )


def scaling(repeats: int) -> float:
    """The steps a second of two hogwild workers over those of one, each on the a2c workload."""
    settings = A2C | {"total_steps": 240_000}
    options = [*as_options("A2C", settings), "--trainer.strategy=hogwild"]
    runs: dict[str, list[Result]] = {}
    for seed in range(repeats):
        for workers, name in enumerate(["lit_rl, 1 worker", "lit_rl, 2 workers"], 1):
            runs.setdefault(name, []).append(run_lit_rl([*options, f"--trainer.devices={workers}"], settings, seed))
    show(SCALING, results := medians(runs))
    one, two = results.values()
    return two.steps_per_second / one.steps_per_second


def throughput(name: str, repeats: int, compile_settings: list[str]) -> float:
    """lit_rl's steps a second over the faster peer's."""
    algorithm, settings = WORKLOADS[name]
    options = as_options(algorithm, settings)
    ours = {"lit_rl": lambda seed: run_lit_rl(options, settings, seed)} | {
        f"lit_rl, compile {value}": lambda seed, value=value: run_lit_rl(
            [*options, f"--model.compile={value}"], settings, seed
        )
        for value in compile_settings
    }
    results = compare(algorithm, settings, ours, repeats)
    show(name, results)
    return results["lit_rl"].steps_per_second / max(r.steps_per_second for n, r in results.items() if n not in ours)


def whole_command(name: str, repeats: int) -> float:
    """The faster peer's seconds over lit_rl's, with a cold compile cache."""
    model = read_config(find_config(name))["model"]
    algorithm = model["class_path"].rpartition(".")[2]
    warm_up_steps = getattr(lit_rl, algorithm)(**model["init_args"]).learning_starts
    settings = model["init_args"] | {"learning_starts": warm_up_steps}
    with tempfile.TemporaryDirectory() as caches:

        def measure(seed: int) -> Result:
            return run_lit_rl(["--config", name], settings, seed, Path(caches, str(seed)))

        ours = {"lit_rl, cold cache": measure, "lit_rl, warm cache": measure}
        results = compare(algorithm, settings, ours, repeats)
    show(name, results)
    return min(r.seconds for n, r in results.items() if n not in ours) / results["lit_rl, cold cache"].seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*WORKLOADS, SCALING, *COMMANDS, *CHECKS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", nargs="*", default=[], choices=["true", "false"], help="time these settings too")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}")

    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "lightning", "stable-baselines3", "sbx-rl", "jax")
    )
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {os.cpu_count()} cores; {packages}\n")
    print("| Work | Library | Steps a second | Seconds in all | Peak MB | Updates | Last returns |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    ratios = {}
    chosen = options.names or names
    for name in [name for name in chosen if name not in CHECKS]:
        if name in WORKLOADS:
            ratios[name] = throughput(name, options.repeats, options.compile)
        else:
            ratios[name] = scaling(options.repeats) if name == SCALING else whole_command(name, options.repeats)
    if {"dqn_small", "ddpg_small"} <= ratios.keys():
        ratios[SMALL_MEAN] = statistics.geometric_mean([ratios["dqn_small"], ratios["ddpg_small"]])

    print("\nAgainst the faster peer, and for hogwild against one worker:")
    missed = [name for name, ratio in ratios.items() if ratio < TARGETS.get(name, 0)]
    for name, ratio in ratios.items():
        verdict = f" (target {TARGETS[name]}x: {'MISSED' if name in missed else 'met'})" if name in TARGETS else ""
        print(f"- {name}: {ratio:.2f}x{verdict}")
    print("\nUnder load:")
    for check in filter(CHECKS.__contains__, chosen):
        for what, value, limit in CHECKS[check](options.repeats):
            print(f"- {what}: {value:.3g} (at most {limit:g}: {'met' if value <= limit else 'MISSED'})", flush=True)
            missed += [what] * (value > limit)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
