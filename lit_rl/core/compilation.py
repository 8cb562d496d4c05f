"""What `compile` comes to for a given run: eager, or a traced graph."""

import logging
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_rl.core import loop
from lit_rl.core.graph import is_traceable
from lit_rl.core.optimizers import GraphOptimizer

log = logging.getLogger("lit_rl")

CompileSetting = Literal["auto"] | bool


def may_trace(module: LightningModule, setting: CompileSetting) -> bool:
    """`auto` keeps to code that is known to be a pure function of tensors, and to the device it was tried on."""
    if setting == "auto":
        return module.device.type == "cpu" and is_traceable(module)
    return setting and module.device.type in ("cpu", "cuda")


def traces_updates(module: LightningModule, setting: CompileSetting) -> bool:
    if not may_trace(module, setting):
        return False
    if (obstacle := _obstacle(module)) and setting is True:
        log.warning("Updates are not compiled, because %s needs Lightning's own optimizer step.", obstacle)
    return obstacle is None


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
