"""Building optimizers, and stepping them inside a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.adam import adam

from lit_rl.errors import ConfigError, blamed_on_settings


def make_optimizer(build: Callable[..., Optimizer], parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
    if "lr" in getattr(build, "keywords", {}):
        raise ConfigError("Set the optimizer's lr through learning_rate, not in its init_args.")
    with blamed_on_settings("The optimizer cannot be built"):
        optimizer = build(list(parameters), lr=lr)
    if isinstance(optimizer, LBFGS):
        raise ConfigError("LBFGS needs to evaluate one loss many times, which an update does not offer. Use Adam.")
    for group in optimizer.param_groups:
        # Only on the CPU: under a GPU's gradient scaler, a fused optimizer would have us clip scaled gradients.
        if type(optimizer) in (Adam, AdamW) and group["fused"] is None and not group["foreach"]:
            group["fused"] = all(parameter.device.type == "cpu" for parameter in group["params"])
    optimizer.register_load_state_dict_pre_hook(_keep_settings)
    return optimizer


def _keep_settings(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """On resume the state comes from the checkpoint and the settings from the config, so that overrides hold."""
    return saved | {"param_groups": optimizer.state_dict()["param_groups"]}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def initial_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """The state that an optimizer would give a parameter at its first step. Graphs and sharing need it sooner."""
    if isinstance(optimizer, Adam):  # AdamW is one too
        wanted = {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": group["amsgrad"]}
    elif isinstance(optimizer, RMSprop):
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
    elif isinstance(optimizer, SGD):
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
    else:
        raise ConfigError(f"The state of {type(optimizer).__name__} cannot be shared. Use Adam, AdamW, RMSprop or SGD.")
    moments = {name: torch.zeros_like(parameter) for name, needed in wanted.items() if needed}
    return {"step": torch.zeros((), dtype=torch.float32), **moments}


def _join(tensors: Sequence[Tensor]) -> Tensor:
    block = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    for tensor, piece in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = piece.view(tensor.shape)
    return block


class GraphOptimizer:
    """An optimizer's step as plain tensor operations on the optimizer's own state.

    Where it can, it moves the weights and each kind of state into one block of memory, of which they become views. A
    step is then a few operations, and not a few for each tensor.

    Args:
        alone: Whether no other optimizer has any of its parameters.
        shared_of: Shared weights to step in place of the local parameters, which then become copies of them.
    """

    @staticmethod
    def supports(optimizer: Optimizer) -> bool:
        group, *others = optimizer.param_groups
        if type(optimizer) is RMSprop:
            return not others and not any(group[key] for key in ("momentum", "centered", "weight_decay", "maximize"))
        return type(optimizer) in (Adam, AdamW) and not others and not group["amsgrad"]

    def __init__(self, optimizer: Optimizer, alone: bool, shared_of: Mapping[Tensor, Tensor]) -> None:
        self.optimizer, self.shared_of = optimizer, shared_of
        (self.group,) = optimizer.param_groups
        self.parameters: list[Tensor] = [p for p in self.group["params"] if p.requires_grad]
        self._lr = self.group["lr"]
        self.lr = self.parameters[0].new_tensor(self._lr, dtype=None if self.parameters[0].is_cpu else torch.float32)
        for parameter in self.parameters:
            state = optimizer.state[parameter]
            state |= initial_state(optimizer, self.group, parameter) | state
            state["step"] = state["step"].to(parameter.device)
        states = [optimizer.state[parameter] for parameter in self.parameters]
        self.blocks: dict[str, Tensor] = {}
        # Shared weights must stay where they are.
        if alone and not shared_of and len({float(state["step"]) for state in states}) == 1:
            self.blocks = {name: _join([state[name] for state in states]) for name in states[0]}
            self.blocks["weights"] = _join(self.parameters)

    def tensors(self) -> list[Tensor]:
        states = [self.optimizer.state[parameter] for parameter in self.parameters]
        return [self.lr, *self.blocks.values(), *(value for state in states for value in state.values())]

    def read_learning_rate(self) -> None:
        if self.group["lr"] != self._lr:
            self._lr = self.group["lr"]
            self.lr.fill_(self._lr)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], adjust: Callable[[list[Tensor]], list[Tensor]]) -> None:
        """There is a gradient, or None, for each of `parameters`. `adjust` clips them, however they are grouped."""
        rule = self._rmsprop if isinstance(self.optimizer, RMSprop) else self._adam
        graded = {p: gradient for p, gradient in zip(self.parameters, gradients, strict=True) if gradient is not None}
        if self.blocks and len(graded) == len(self.parameters):
            joined = torch.cat([gradient.reshape(-1) for gradient in graded.values()])
            state = {name: [block] for name, block in self.blocks.items()} | {"step": [self.blocks["step"][0]]}
            self.blocks["step"][1:].add_(1)
            return rule(gradients=adjust([joined]), **state)
        states = [self.optimizer.state[parameter] for parameter in graded]
        weights = [self.shared_of.get(parameter, parameter) for parameter in graded]
        by_name = {name: [state[name] for state in states] for name in states[0]}
        rule(weights, [gradient.contiguous() for gradient in adjust(list(graded.values()))], **by_name)
        if self.shared_of:
            torch._foreach_copy_(list(graded), weights)

    def _adam(self, weights: list[Tensor], gradients: list[Tensor], **state: list[Tensor]) -> None:
        settings = ("eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
        adam(
            weights,
            gradients,
            state["exp_avg"],
            state["exp_avg_sq"],
            [],
            state["step"],
            fused=True,
            foreach=False,
            lr=self.lr,
            beta1=self.group["betas"][0],
            beta2=self.group["betas"][1],
            **{key: self.group[key] for key in settings},
        )

    def _rmsprop(self, weights: list[Tensor], gradients: list[Tensor], **state: list[Tensor]) -> None:
        """torch's functional form reads the learning rate as a Python number, which a graph would bake in."""
        torch._foreach_add_(state["step"], 1)
        torch._foreach_lerp_(state["square_avg"], torch._foreach_mul(gradients, gradients), 1 - self.group["alpha"])
        scales = torch._foreach_sqrt(state["square_avg"])
        torch._foreach_add_(scales, self.group["eps"])
        torch._foreach_div_(scales, self.lr)
        torch._foreach_addcdiv_(weights, gradients, scales, value=-1)
