"""Stepping an optimizer inside a graph, and the uses of torch's private optimizer names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.adam import adam
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lit_rl.graph.traceable import is_ours
from lit_rl.utils.errors import ConfigError

# The optimizers that a graph can step, each with the options that it does not support.
_UNSUPPORTED_OPTIONS: dict[type, tuple[str, ...]] = {
    Adam: ("amsgrad", "differentiable"),
    AdamW: ("amsgrad", "differentiable"),
    RMSprop: ("momentum", "centered", "weight_decay", "maximize", "differentiable"),
}


def is_contiguous(optimizer: Optimizer) -> bool:
    state = [value for each in optimizer.state.values() if isinstance(each, dict) for value in each.values()]
    return all(each.is_contiguous() for each in (*parameters_of(optimizer), *state) if isinstance(each, Tensor))


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    registries = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks, *own)
    return [hook for hooks in registries for hook in hooks.values()]


def disable_fused_unscaling(optimizer: Optimizer) -> None:
    """Make a gradient scaler unscale before clipping. It would otherwise leave that to a fused optimizer's step."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


@torch.no_grad()
def pull_weights(shared_of: Mapping[Tensor, Tensor]) -> None:
    """Copy the shared weights into their local parameters."""
    torch._foreach_copy_(list(shared_of), list(shared_of.values()))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def initial_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """The state that an optimizer creates at a parameter's first step. Tracing and sharing need it before that."""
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


def _flatten_in_place(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors into one block of memory, and make each a view of it."""
    block = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    for tensor, piece in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = piece.view(tensor.shape)
    return block


class GraphOptimizer:
    """An optimizer's step as plain tensor operations on the optimizer's own state.

    Where it can, it moves the weights and each kind of state into one block of memory, of which they become views. A
    step is then a few operations, and not a few for each tensor.

    Args:
        movable: Whether its parameters may move: no other optimizer has them, and nothing else uses their memory.
        shared_of: Shared weights to step in place of the local parameters, which then become copies of them.
    """

    @staticmethod
    def obstacle(optimizer: Optimizer) -> str | None:
        """The reason why a graph cannot do this optimizer's step, or None if it can."""
        (group, *others), name = optimizer.param_groups, type(optimizer).__name__
        if type(optimizer) not in _UNSUPPORTED_OPTIONS:
            return f"{name} is not Adam, AdamW or RMSprop"
        options = [key for key in _UNSUPPORTED_OPTIONS[type(optimizer)] if group[key]]
        settings = [value for key, value in group.items() if key != "params"] + [*group.get("betas", ())]
        problems = {
            f"the option {', '.join(options)}": options,
            "several groups of parameters": others,
            "a tensor among its settings": any(isinstance(value, Tensor) for value in settings),
            "a hook on its step": not all(map(is_ours, step_hooks(optimizer))),
            "its step wrapped, as by a scheduler": "step" in vars(optimizer),
            "weights or state that are not contiguous": not is_contiguous(optimizer),
            "only frozen weights": not any(parameter.requires_grad for parameter in group["params"]),
        }
        return next((f"{name} has {problem}" for problem, found in problems.items() if found), None)

    def __init__(self, optimizer: Optimizer, movable: bool, shared_of: Mapping[Tensor, Tensor]) -> None:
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
        self._steps_blocks = False
        # Shared weights must stay where they are.
        if movable and not shared_of and len({float(state["step"]) for state in states}) == 1:
            self.blocks = {name: _flatten_in_place([state[name] for state in states]) for name in states[0]}
            self.blocks["weights"] = _flatten_in_place(self.parameters)

    def tensors(self) -> list[Tensor]:
        states = [self.optimizer.state[parameter] for parameter in self.parameters]
        return [self.lr, *self.blocks.values(), *(value for state in states for value in state.values())]

    def is_current(self) -> bool:
        """Whether the traced step is still right. One over whole blocks needs all parameters' step counts equal."""
        if isinstance(self.optimizer.param_groups[0]["lr"], Tensor):
            return False
        return not (self._steps_blocks and self.lr.is_cpu) or len(set(self.blocks["step"].tolist())) == 1

    def read_learning_rate(self) -> None:
        if (lr := self.optimizer.param_groups[0]["lr"]) != self._lr:  # Loading a state replaces the group.
            self._lr = lr
            self.lr.fill_(self._lr)

    @torch.no_grad()
    def step(
        self, gradients: Sequence[Tensor | None], adjust: Callable[[list[Tensor]], list[Tensor]]
    ) -> dict[Tensor, Tensor]:
        """Take a step, and return each parameter's adjusted gradient.

        There is a gradient, or None, for each of `parameters`. `adjust` clips them, and may get them concatenated.
        """
        rule = self._rmsprop if isinstance(self.optimizer, RMSprop) else self._adam
        with_gradient = {p: grad for p, grad in zip(self.parameters, gradients, strict=True) if grad is not None}
        if self.blocks and len(with_gradient) == len(self.parameters):
            self._steps_blocks = True
            (joined,) = adjust([torch.cat([gradient.reshape(-1) for gradient in with_gradient.values()])])
            state = {name: [block] for name, block in self.blocks.items()} | {"step": [self.blocks["step"][0]]}
            self.blocks["step"][1:].add_(1)
            rule(gradients=[joined], **state)
            pieces = joined.split([parameter.numel() for parameter in with_gradient])
            return dict(zip(with_gradient, pieces, strict=True))
        states = [self.optimizer.state[parameter] for parameter in with_gradient]
        weights = [self.shared_of.get(parameter, parameter) for parameter in with_gradient]
        by_name = {name: [state[name] for state in states] for name in states[0]}
        adjusted = [gradient.contiguous() for gradient in adjust(list(with_gradient.values()))]
        rule(weights, adjusted, **by_name)
        if self.shared_of:
            pull_weights(dict(zip(with_gradient, weights, strict=True)))
        return dict(zip(with_gradient, adjusted, strict=True))

    def _adam(self, weights: list[Tensor], gradients: list[Tensor], **state: list[Tensor]) -> None:
        options = {key: self.group[key] for key in "eps weight_decay decoupled_weight_decay amsgrad maximize".split()}
        options["beta1"], options["beta2"] = self.group["betas"]
        moments = state["exp_avg"], state["exp_avg_sq"]
        adam(weights, gradients, *moments, [], state["step"], fused=True, foreach=False, lr=self.lr, **options)

    def _rmsprop(self, weights: list[Tensor], gradients: list[Tensor], **state: list[Tensor]) -> None:
        """torch's functional form reads the learning rate as a Python number, which a trace would make constant."""
        torch._foreach_add_(state["step"], 1)
        torch._foreach_lerp_(state["square_avg"], torch._foreach_mul(gradients, gradients), 1 - self.group["alpha"])
        scales = torch._foreach_sqrt(state["square_avg"])
        torch._foreach_add_(scales, self.group["eps"])
        torch._foreach_div_(scales, self.lr)
        torch._foreach_addcdiv_(weights, gradients, scales, value=-1)
