"""Deciding, from the `compile` setting and the run, whether to trace or to run eagerly."""

import logging
from collections.abc import Iterator
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.core.trainer import loop
from lit_rl.graph.optimizer import GraphOptimizer
from lit_rl.graph.traceable import has_gradient_hook, hooks_on, is_known
from lit_rl.utils.errors import log

CompileSetting = Literal["auto"] | bool

# How many times a graph that has gone out of date is traced again. After that, its function runs eagerly.
RETRACES = 10


def may_trace(module: LightningModule, setting: CompileSetting) -> bool:
    """`auto` traces only code that is known to be a pure function of tensors, and only on the CPU."""
    if setting == "auto":
        return module.device.type == "cpu" and is_known(module)
    return setting and module.device.type in ("cpu", "cuda")


def traces_acting(module: LightningModule, setting: CompileSetting) -> bool:
    return may_trace(module, setting) and _no_obstacle(module, "Acting", hooks_on(module))


def traces_updates(module: LightningModule, setting: CompileSetting) -> bool:
    return may_trace(module, setting) and _no_obstacle(module, "The update", _update_obstacles(module))


def explain(module: Any, what: str, reason: object) -> None:
    """Log once why something runs eagerly. It is a warning if the user asked for compilation."""
    said = vars(module).setdefault("_explained", set())
    if (message := f"{what} is not compiled, because {reason}.") not in said:
        said.add(message)
        log.log(logging.WARNING if module.compile_setting is True else logging.DEBUG, message)


def _no_obstacle(module: LightningModule, what: str, obstacles: Iterator[str]) -> bool:
    if obstacle := next(obstacles, None):
        explain(module, what, obstacle)
    return obstacle is None


def _update_obstacles(module: Any) -> Iterator[str]:
    trainer = module.trainer
    yield from hooks_on(module)
    yield from (f"{name} has a hook" for name, each in module.named_parameters() if has_gradient_hook(each))
    yield from filter(None, map(GraphOptimizer.obstacle, trainer.optimizers))
    needs = loop.user_hooks(trainer, loop.GRADIENT_HOOKS)
    needs += [name for name in ("backward", "manual_backward") if is_overridden(name, module, LightningModule)]
    plugins = (type(trainer.strategy), type(trainer.precision_plugin))
    needs += [kind.__name__ for kind in plugins if not kind.__module__.startswith(("lightning.", "lit_rl."))]
    if trainer.precision == "16-mixed":
        needs.append(f"precision {trainer.precision}")
    if torch.is_anomaly_enabled():
        needs.append("detect_anomaly")
    if module.device.type != "cpu" and not module.peers.allows_cuda_graphs:
        needs.append(f"{type(trainer.strategy).__name__} on a GPU")
    yield from (f"{each} needs Lightning's own optimizer step" for each in needs)
