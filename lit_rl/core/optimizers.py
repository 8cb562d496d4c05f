"""Building optimizers, and stepping them inside a graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from lit_rl.errors import ConfigError


def make_optimizer(build: Callable[..., Optimizer], parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
    if "lr" in getattr(build, "keywords", {}):
        raise ConfigError("Set the optimizer's lr through learning_rate, not in its init_args.")
    try:
        optimizer = build(list(parameters), lr=lr)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"optimizer: {error}") from error
    for group in optimizer.param_groups:
        # Only on the CPU: under a GPU's gradient scaler, a fused optimizer would have us clip scaled gradients.
        if type(optimizer) in (Adam, AdamW) and group["fused"] is None and not group["foreach"]:
            group["fused"] = all(parameter.device.type == "cpu" for parameter in group["params"])
    optimizer.register_load_state_dict_pre_hook(_keep_settings)
    return optimizer


def _keep_settings(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """On resume the state comes from the checkpoint and the settings from the config, so that overrides hold."""
    return saved | {"param_groups": optimizer.state_dict()["param_groups"]}


class GraphOptimizer:
    """An optimizer's step as plain tensor operations on the optimizer's own state."""

    @staticmethod
    def supports(optimizer: Optimizer) -> bool:
        groups = optimizer.param_groups
        return type(optimizer) in (Adam, AdamW) and len(groups) == 1 and not groups[0]["amsgrad"]

    def __init__(self, optimizer: Optimizer, native: bool) -> None:
        self.optimizer, self.native = optimizer, native
        (self.group,) = optimizer.param_groups
        self.parameters: list[Tensor] = [p for p in self.group["params"] if p.requires_grad]
        self._lr = self.group["lr"]
        self.lr = self.parameters[0].new_tensor(self._lr)
        for parameter in self.parameters:
            state = optimizer.state[parameter]
            state["step"] = state.get("step", torch.zeros((), dtype=torch.float32)).to(parameter.device)
            state.setdefault("exp_avg", torch.zeros_like(parameter))
            state.setdefault("exp_avg_sq", torch.zeros_like(parameter))

    def tensors(self) -> list[Tensor]:
        return [self.lr, *(value for p in self.parameters for value in self.optimizer.state[p].values())]

    def read_learning_rate(self) -> None:
        if self.group["lr"] != self._lr:
            self._lr = self.group["lr"]
            self.lr.fill_(self._lr)

    @torch.no_grad()
    def step(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        states = [self.optimizer.state[parameter] for parameter in parameters]
        adam(
            parameters,
            [gradient.contiguous() for gradient in gradients],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            # Inductor fuses the plain form itself. `differentiable` picks the form that keeps `step` a tensor.
            fused=not self.native,
            differentiable=self.native,
            foreach=False,
            lr=self.lr,
            beta1=self.group["betas"][0],
            beta2=self.group["betas"][1],
            **{
                key: self.group[key] for key in ("eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
            },
        )
