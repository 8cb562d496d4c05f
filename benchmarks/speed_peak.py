"""How near the workloads that are mostly matrix products come to the processor's peak."""

import logging
import statistics
import timeit
from functools import partial

import lightning as L
import torch
from speed_runs import Finding, Findings, as_options, run_lit_rl
from speed_workloads import WORKLOADS, Settings
from torch.utils.flop_counter import FlopCounterMode

import lit_rl


def peak_flops() -> float:
    """The best rate at a large float32 product on all cores, by either of torch's libraries."""
    matrix = torch.randn(2_048, 2_048)
    products = [partial(torch.mm, matrix, matrix)]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.ops.mkldnn._linear_pointwise, matrix, matrix, None, "none", [], ""))
    return 2 * len(matrix) ** 3 / min(min(timeit.repeat(each, number=1, repeat=10)) for each in products)


def flops_per_step(algorithm: str, settings: Settings) -> float:
    """Those of products and convolutions, as torch counts them in a short eager run."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    steps = 40
    short = {"learning_starts": steps, "total_steps": 2 * steps, "compile": False, "eval_episodes": 0}
    model = getattr(lit_rl, algorithm)(**settings | short)
    with FlopCounterMode(display=False) as counter:
        L.Trainer(accelerator="cpu", barebones=True).fit(model)
    return counter.get_total_flops() / steps


def peak(repeats: int) -> Findings:
    # Without instructions for it, a run in bf16 takes over ten times as long.
    has_bf16 = any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    for name in ("ddpg_zoo", "sac", "dqn_pixels"):
        algorithm, settings = WORKLOADS[name]
        options, flops = as_options(algorithm, settings), flops_per_step(algorithm, settings)
        variants = [options, *[[*options, "--trainer.precision=bf16-mixed"]] * has_bf16]
        runs = [
            (peak_flops(), *(run_lit_rl(each, settings, seed).steps_per_second for each in variants))
            for seed in range(repeats)
        ]
        best, full, *half = map(statistics.median, zip(*runs, strict=True))
        yield Finding(f"{name}: share of a peak of {best / 1e9:.0f} GFLOPS, %", 100 * flops * full / best)
        if half:
            yield Finding(f"{name}: bf16-mixed, times as fast as float32", half[0] / full)
