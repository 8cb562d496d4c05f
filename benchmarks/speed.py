"""Time lit_rl beside Stable-Baselines3 and SBX on the same work. Needs the `bench` extra and an idle machine.

docs/speed.md has the method.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import speed_load
import speed_peak
import speed_use
import torch
from speed_runs import Finding, Findings, Result, as_options, medians, run_lit_rl, run_peer
from speed_workloads import MAIN, OTHERS, SIMULATORS, TARGETS, WORKLOADS, Settings, needs_contrib
from threadpoolctl import threadpool_info

from lit_rl.cli.configs import read_config

SB3, SBX, CONTRIB = "stable_baselines3", "sbx", "sb3_contrib"
NAMES = {SB3: "Stable-Baselines3", SBX: "SBX", CONTRIB: "sb3-contrib"}
COMMANDS = {file.stem: file for file in sorted(Path(__file__).with_name("commands").glob("*.yaml"))}
CHECKS = speed_use.CHECKS | {"peak": speed_peak.peak} | speed_load.CHECKS
OURS, EAGER = "lit_rl", "lit_rl, compile false"

Results = dict[str, Result]  # by library


def best_cores(peer: str, algorithm: str, settings: Settings, device: str) -> int:
    """Tried on a shortened run. On a GPU the host only launches kernels, so there is nothing to try."""
    if device != "cpu":
        return 2
    short = settings | {"total_steps": max(settings["total_steps"] // 5, 600)}
    short |= {"learning_starts": 100} if "learning_starts" in settings else {}
    counts = {count for count in (1, 2, 4, 8, os.cpu_count() or 1) if count <= (os.cpu_count() or 1)}
    return max(counts, key=lambda cores: run_peer(peer, algorithm, short, 0, cores).steps_per_second)


def compare(
    title: str, algorithm: str, settings: Settings, ours: dict[str, Callable[[int], Result]], repeats: int, device: str
) -> Results:
    """Run each of `ours`, a function of the seed, and each peer, in turn, and print the medians."""
    only_sb3 = algorithm == "A2C" or device != "cpu" or title in SIMULATORS
    peers = [CONTRIB] if needs_contrib(settings) else [SB3] if only_sb3 else [SB3, SBX]
    cores = {peer: best_cores(peer, algorithm, settings, device) for peer in peers}
    runs: dict[str, list[Result]] = {}
    for seed in range(repeats):
        for name, measure in ours.items():
            runs.setdefault(name, []).append(measure(seed))
        for peer in peers:
            runs.setdefault(peer, []).append(run_peer(peer, algorithm, settings, seed, cores[peer], device))
    counts = {name: {result.updates for result in results} for name, results in runs.items()}
    # lit_rl does not count a step that only resets, so with a batched CartPole it makes a few more updates.
    theirs, own = (set().union(*(counts[name] for name in names)) for names in (peers, ours))
    batched = settings["env"] == "CartPole-v1" and settings.get("num_envs", 1) >= 8
    if len(theirs) > 1 or not min(theirs) <= min(own) <= max(own) <= (1.06 if batched else 1) * min(theirs):
        sys.exit(f"The libraries did not make the same number of updates: {counts}")
    for name, result in (results := medians(runs)).items():
        label = f"{NAMES[name]}, {cores[name]} core{'s' * (cores[name] > 1)}" if name in cores else name
        print(
            f"| {title} | {label} | {result.steps_per_second:,.0f} | {result.seconds:.1f} | {result.megabytes:.0f} "
            f"| {result.updates:,.0f} | {result.returns:.3g} |",
            flush=True,
        )
    return results


def throughput(name: str, repeats: int, device: str, eager: bool) -> Results:
    algorithm, settings = WORKLOADS[name]
    options = [
        *as_options(algorithm, settings),
        *["--trainer.accelerator=cuda", "--model.compile=true"] * (device == "cuda"),
    ]
    ours: dict[str, Callable[[int], Result]] = {OURS: partial(run_lit_rl, options, settings)}
    if eager:
        ours[EAGER] = partial(run_lit_rl, [*options, "--model.compile=false"], settings)
    return compare(name, algorithm, settings, ours, repeats, device)


def whole_command(name: str, repeats: int) -> Results:
    model = read_config(COMMANDS[name])["model"]
    algorithm, settings = model["class_path"].rpartition(".")[2], model["init_args"]
    ours = partial(run_lit_rl, ["--config", COMMANDS[name]], settings)
    return compare(name, algorithm, settings, {OURS: ours}, repeats, "cpu")


def speedups(measured: dict[str, Results], device: str) -> Findings:
    def ratio(name: str, ours: str = OURS, peers: tuple[str, ...] = (SB3, SBX, CONTRIB)) -> float:
        rates = {library: result.steps_per_second for library, result in measured[name].items()}
        return rates[ours] / max(rate for library, rate in rates.items() if library in peers)

    for name in filter(WORKLOADS.__contains__, measured):
        least = 3 if device != "cpu" else TARGETS.get(name, 1)
        yield Finding(f"{name}, times as fast as the faster peer", ratio(name), least, at_least=True)
        if EAGER in measured[name]:
            what = f"{name} with compile false, times as fast as Stable-Baselines3"
            yield Finding(what, ratio(name, EAGER, (SB3, CONTRIB)), 1, at_least=True)
    for title, group, peers, least in (
        ("the main workloads against the faster peer", MAIN, (SB3, SBX), 2),
        ("the main workloads against Stable-Baselines3", MAIN, (SB3,), 3),
        ("the other workloads against the faster peer", OTHERS, (SB3, SBX), 2),
    ):
        if group.keys() <= measured.keys() and (device == "cpu" or peers == (SB3,)):
            mean = statistics.geometric_mean(ratio(name, peers=peers) for name in group)
            yield Finding(f"geometric mean of {title}", mean, least, at_least=True)
    for name in filter(COMMANDS.__contains__, measured):
        peer = min(result.seconds for library, result in measured[name].items() if library in NAMES)
        what = f"{name}, the whole command, times as fast as the faster peer"
        yield Finding(what, peer / measured[name][OURS].seconds, 2, at_least=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*WORKLOADS, *COMMANDS, *CHECKS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="time `compile: false` too")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda times the workloads alone")
    options = parser.parse_args()
    known = names if options.device == "cpu" else list(WORKLOADS)
    if unknown := set(options.names) - set(known):
        parser.error(f"no such workload: {', '.join(unknown)}")
    chosen = options.names or known

    packages = ["torch", "lightning", "numpy", "stable-baselines3", *["sbx-rl", "jax"] * (options.device == "cpu")]
    gpu = f", {torch.cuda.get_device_name()}" if options.device == "cuda" else ""
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {os.cpu_count()} cores{gpu}; ", end="")
    print(", ".join(f"{name} {version(name)}" for name in packages), end="; ")
    kernels = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
    print(f"OpenBLAS kernels: {', '.join(kernels) or 'none'}", end="\n\n")
    print("| Work | Library | Steps a second | Seconds in all | Peak MB | Updates | Last returns |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    measured = {
        name: throughput(name, options.repeats, options.device, options.eager)
        if name in WORKLOADS
        else whole_command(name, options.repeats)
        for name in chosen
        if name not in CHECKS
    }
    print()
    checks = [CHECKS[name](options.repeats) for name in chosen if name in CHECKS]
    met = True
    for findings in (speedups(measured, options.device), *checks):
        for finding in findings:
            print(f"- {finding}", flush=True)
            met &= finding.met
    sys.exit(not met)


if __name__ == "__main__":
    main()
