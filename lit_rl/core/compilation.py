"""What `compile` comes to for a given run: eager, a traced graph, or native code."""

import logging
from enum import Enum
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_rl.core import loop
from lit_rl.core.graph import is_traceable
from lit_rl.core.optimizers import GraphOptimizer
from lit_rl.core.ranks import is_ddp

log = logging.getLogger("lit_rl")

CompileSetting = Literal["auto"] | bool

# Over a traced graph, native code saves up to 100 µs an update. It takes 2.5 s to load, and 7 s to build at first.
NATIVE_FROM_UPDATES = 100_000


class Mode(Enum):
    EAGER = "eager"
    TRACED = "traced"
    NATIVE = "native"


def may_trace(module: LightningModule, setting: CompileSetting) -> bool:
    """`auto` keeps to code that is known to be a pure function of tensors, and to the device it was tried on."""
    if setting == "auto":
        return module.device.type == "cpu" and is_traceable(module)
    return setting and module.device.type in ("cpu", "cuda")


def choose_mode(module: LightningModule, setting: CompileSetting, updates: int, large: bool) -> Mode:
    """Decided by the config and never by a clock, so that a run can be repeated.

    A `large` network spends its time in matrix products, which native code does not speed up.
    """
    if not may_trace(module, setting):
        return Mode.EAGER
    if obstacle := _obstacle(module):
        if setting is True:
            log.warning("Updates are not compiled, because %s needs Lightning's own optimizer step.", obstacle)
        return Mode.EAGER
    # Native code cannot call back to exchange gradients, and on a GPU the traced graph becomes a CUDA graph.
    if is_ddp(module.trainer) or module.device.type != "cpu":
        return Mode.TRACED
    native = setting is True or (updates >= NATIVE_FROM_UPDATES and not large and has_cpp_compiler())
    return Mode.NATIVE if native else Mode.TRACED


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler  # only now: the import takes a while

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def _obstacle(module: LightningModule) -> str | None:
    trainer = module.trainer
    obstacles = loop.user_hooks(trainer, loop.GRADIENT_HOOKS)
    obstacles += [type(each).__name__ for each in trainer.optimizers if not GraphOptimizer.supports(each)]
    if trainer.precision == "16-mixed":
        obstacles.append(f"precision {trainer.precision}")
    if torch.is_anomaly_enabled():
        obstacles.append("detect_anomaly")
    if module.device.type != "cpu" and not isinstance(trainer.strategy, SingleDeviceStrategy):
        obstacles.append(f"{type(trainer.strategy).__name__} on a GPU")
    return next(iter(obstacles), None)


def baked_in(module: LightningModule) -> list[Any]:
    """The values that a graph holds as constants. If a callback changes one of them, the graph is out of date."""
    settings = [v for name, v in vars(module).items() if name[0] != "_" and isinstance(v, float | int | str | None)]
    groups = [group | {"lr": None, "params": None} for each in module.trainer.optimizers for group in each.param_groups]
    weights = [(parameter.data_ptr(), parameter.requires_grad) for parameter in module.parameters()]
    return [settings, groups, weights]
