"""Building optimizers, and setting their learning rates over a run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from lit_rl.core.steps import Descend, UpdateStep
from lit_rl.graph.optimizer import disable_fused_unscaling, is_contiguous, parameters_of
from lit_rl.utils.errors import ConfigError, blamed_on_settings


def make_optimizer(build: Callable[..., Optimizer], parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
    if "lr" in getattr(build, "keywords", {}):
        raise ConfigError("Set the optimizer's lr through learning_rate, not in its init_args.")
    with blamed_on_settings("The optimizer cannot be built"):
        optimizer = build(list(parameters), lr=lr)
    if isinstance(optimizer, LBFGS):
        raise ConfigError("LBFGS needs to evaluate one loss many times, which an update does not offer. Use Adam.")
    for group in optimizer.param_groups:
        # Fused Adam is the fastest on the CPU. On a GPU, `None` lets torch choose.
        on_cpu = all(parameter.is_cpu for parameter in group["params"])
        if on_cpu and type(optimizer) in (Adam, AdamW) and group["fused"] is None and not group["foreach"]:
            group["fused"] = True
    unfuse_if_strided(optimizer)
    disable_fused_unscaling(optimizer)
    optimizer.register_load_state_dict_pre_hook(_keep_settings)
    optimizer.register_load_state_dict_post_hook(unfuse_if_strided)
    return optimizer


def require_one_for_each_step(optimizers: Sequence[Optimizer], steps: Sequence[UpdateStep]) -> None:
    """Check what an override of `configure_optimizers` has returned."""
    descents = [step for step in steps if isinstance(step, Descend)]
    pairs = zip(optimizers, descents, strict=False)
    if len(optimizers) < len(descents) or any(
        set(parameters_of(optimizer)).isdisjoint(step.network.parameters()) for optimizer, step in pairs
    ):
        names = ", ".join(step.name for step in descents)
        raise ConfigError(f"configure_optimizers must return one optimizer for each of these, in this order: {names}.")


def unfuse_if_strided(optimizer: Optimizer) -> None:
    """Turn fusing off for strided tensors. On the CPU, a fused step ignores strides and pairs the wrong elements."""
    if not is_contiguous(optimizer):
        for group in optimizer.param_groups:
            if group.get("fused"):
                group["fused"] = None


def replace_gradients(parameters: Iterable[Tensor], change: Callable[[list[Tensor]], list[Tensor]]) -> None:
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    for parameter, gradient in zip(gradients, change(list(gradients.values())), strict=True):
        parameter.grad = gradient


def _keep_settings(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """On resume the state comes from the checkpoint and the settings from the config, which may override them."""
    return saved | {"param_groups": optimizer.state_dict()["param_groups"]}


class LearningRates:
    """Each is a base rate times the schedule's factor.

    A rate that a callback writes into an optimizer sets a new base. That base outlasts a resume or a second fit, for
    which Lightning builds new optimizers, unless the model's own setting has changed.
    """

    def __init__(self) -> None:
        self._optimizers: Sequence[Optimizer] = []
        self._settings: list[float] = []  # the model's rate for each optimizer
        self._bases: dict[tuple[int, int], float] = {}  # by the indices of the optimizer and of its parameter group
        self._written: dict[tuple[int, int], float] = {}  # those of them that callbacks have set
        self._factor = 1.0

    def attach(self, optimizers: Sequence[Optimizer], settings: Sequence[float]) -> None:
        """Take over the optimizers of a new fit."""
        self._optimizers, self._settings, self._bases, self._factor = optimizers, self._settings or [*settings], {}, 1.0
        for (index, at), base in self._written.items():
            for group in optimizers[index].param_groups[at : at + 1]:
                group["lr"] = base
        self.set(1.0, settings)

    def detach(self) -> None:
        self.set(self._factor)
        self._optimizers = []

    def set(self, factor: float, settings: Sequence[float] | None = None) -> None:
        """`settings` are the model's rates for each optimizer, if they may have changed."""
        for index, optimizer in enumerate(self._optimizers):
            for at, group in enumerate(optimizer.param_groups):
                base = self._bases.get((index, at), group["lr"])
                if settings is not None and settings[index : index + 1] != self._settings[index : index + 1]:
                    base = settings[index]
                    self._written.pop((index, at), None)
                elif self._factor and group["lr"] != base * self._factor:
                    base = self._written[index, at] = float(group["lr"] / self._factor)
                self._bases[index, at], group["lr"] = base, base * factor
        self._settings, self._factor = list(settings or self._settings), factor

    def get_state(self) -> dict[str, Any]:
        self.set(self._factor)
        return {"settings": self._settings, "written": [(*key, base) for key, base in self._written.items()]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._settings = list(state["settings"])
        self._written = {(index, at): base for index, at, base in state["written"]}
