"""What `compile` comes to for a given run: eager, or a traced graph."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.core.trainer import loop
from lit_rl.graph.optimizer import GraphOptimizer
from lit_rl.graph.traceable import has_gradient_hook, hooks_on, is_known

log = logging.getLogger("lit_rl")

CompileSetting = Literal["auto"] | bool

# How often a graph that has gone out of date is traced again. What changes more often than that runs eagerly.
RETRACES = 10


def may_trace(module: LightningModule, setting: CompileSetting) -> bool:
    """`auto` keeps to code that is known to be a pure function of tensors, and to the device it was tried on."""
    if setting == "auto":
        return module.device.type == "cpu" and is_known(module)
    return setting and module.device.type in ("cpu", "cuda")


def traces_acting(module: LightningModule, setting: CompileSetting) -> bool:
    return may_trace(module, setting) and _is_clear(module, "Acting", hooks_on(module))


def traces_updates(module: LightningModule, setting: CompileSetting) -> bool:
    return may_trace(module, setting) and _is_clear(module, "The update", _update_obstacles(module))


def explain(module: Any, what: str, reason: object) -> None:
    """Say once why something runs eagerly: as a warning, if the user asked for a graph."""
    said = vars(module).setdefault("_explained", set())
    if (message := f"{what} is not compiled, because {reason}.") not in said:
        said.add(message)
        log.log(logging.WARNING if module.compile_setting is True else logging.DEBUG, message)


def _is_clear(module: LightningModule, what: str, obstacles: Iterable[str]) -> bool:
    if obstacle := next(iter(obstacles), None):
        explain(module, what, obstacle)
    return obstacle is None


def _update_obstacles(module: LightningModule) -> Iterator[str]:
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
    if module.device.type != "cpu" and not isinstance(trainer.strategy, SingleDeviceStrategy):
        needs.append(f"{type(trainer.strategy).__name__} on a GPU")
    yield from (f"{each} needs Lightning's own optimizer step" for each in needs)
