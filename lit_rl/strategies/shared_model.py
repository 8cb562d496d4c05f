"""One set of weights and optimizer state in shared memory, which each worker's optimizers step without locks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.graph.optimizer import initial_state, parameters_of
from lit_rl.utils.errors import ConfigError

# For each parameter of each group of an optimizer: its shared weights and its shared state.
Shares = list[tuple[Tensor, dict[str, Tensor]]]


def shared_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).share_memory_()


def share(optimizers: Sequence[Optimizer]) -> list[Shares]:
    """Copies of the optimizers' weights and state, in shared memory."""
    import resource  # which Windows lacks

    # Each shared tensor holds a file descriptor, and the usual soft limit is enough for only about 120 parameters.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    copy = cache(shared_copy)  # A parameter may be in several optimizers.

    def state_of(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
        state = initial_state(optimizer, group, parameter) | optimizer.state.get(parameter, {})
        return {name: copy(value) for name, value in state.items()}

    return [
        [(copy(p), state_of(optimizer, group, p)) for group in optimizer.param_groups for p in group["params"]]
        for optimizer in optimizers
    ]


class SharedStep:
    """Redirects an optimizer's `step` to the shared weights, and pulls them into the local ones afterwards.

    Outside `step` the optimizer holds the local parameters, so clipping, gradient scaling, schedulers and checkpoints
    work as they always do. `after` is called at the end of each step.
    """

    def __init__(self, optimizer: Optimizer, shares: Shares, after: Callable[[], None]) -> None:
        self.optimizer, self._after, local = optimizer, after, parameters_of(optimizer)
        self.shared_of = {parameter: weights for parameter, (weights, _) in zip(local, shares, strict=True)}
        self._shared_state = defaultdict(dict, shares)
        for parameter, (_, state) in zip(local, shares, strict=True):
            optimizer.state[parameter] = state
        self._hooks = [optimizer.register_step_pre_hook(self._enter), optimizer.register_step_post_hook(self._leave)]
        self.pull()

    @torch.no_grad()
    def pull(self) -> None:
        torch._foreach_copy_(list(self.shared_of), list(self.shared_of.values()))

    def adopt_state(self) -> None:
        """If a callback has cleared or replaced the optimizer's state, that becomes the shared one."""
        states = self.optimizer.state
        for group in self.optimizer.param_groups:
            for local in group["params"]:
                shared = self._shared_state[self.shared_of[local]] if local in self.shared_of else None
                if shared is not None and (new := states.get(local, {})) is not shared:
                    for name, tensor in shared.items():
                        tensor.copy_(new[name]) if name in new else tensor.zero_()
                    states[local] = shared

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if len(parameters_of(optimizer)) != len(self.shared_of):
            raise ConfigError("Under hogwild, an optimizer needs all its parameters from the start, even frozen ones.")
        # Lightning hands over the forward and backward passes as a closure. They must see the local parameters.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        loss = None if closure is None else closure()
        for local, shared in self.shared_of.items():
            shared.grad = None if local.grad is None else local.grad.cpu()  # A tensor's `grad` is not shared with it.
        self._local = optimizer.state, [group["params"] for group in optimizer.param_groups]
        optimizer.state = self._shared_state
        for group in optimizer.param_groups:
            group["params"] = [self.shared_of[parameter] for parameter in group["params"]]
        return args[:1], kwargs | {"closure": lambda: loss}

    def _leave(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        optimizer.state, parameters = self._local
        for group, local in zip(optimizer.param_groups, parameters, strict=True):
            group["params"] = local
        self.pull()
        self._after()
