"""One model in shared memory, whose weights and optimizer state each worker steps without locks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rl.graph.optimizer import initial_state, parameters_of, pull_weights
from lit_rl.strategies.processes import Worker
from lit_rl.strategies.shared_buffers import SharedBuffers, share_buffers, shared_copy
from lit_rl.utils.errors import ConfigError

# The shared weights and the shared state for each parameter of an optimizer, in order.
SharedState = list[tuple[Tensor, dict[str, Tensor]]]


class SharedModel:
    """Attaches a worker's model and optimizers to shared copies of worker 0's. All workers must build one."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], worker: Worker) -> None:
        optimized = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        states, buffers = worker.broadcast(
            lambda: (share_optimizers(optimizers), share_buffers(model, optimized, len(worker.counters)))
        )
        self._worker, self.buffers = worker, SharedBuffers(model, optimized, worker.rank, *buffers)
        pairs = zip(optimizers, states, strict=True)
        self.optimizers = [SharedOptimizer(*pair, self.buffers.exchange_copies) for pair in pairs]
        self.shared_of = {local: shared for each in self.optimizers for local, shared in each.shared_of.items()}

    def finish(self, stop_all: bool) -> None:
        """End this worker's training. Worker 0 first waits for the others, so that it pulls the final weights."""
        if stop_all:
            self._worker.stop_all()
        self._worker.wait_for_others()
        for optimizer in self.optimizers:
            pull_weights(optimizer.shared_of)
        self.buffers.exchange_statistics()
        self.buffers.exchange_copies()

    def detach(self) -> None:
        self.buffers.detach()
        for optimizer in self.optimizers:
            optimizer.detach()


def share_optimizers(optimizers: Sequence[Optimizer]) -> list[SharedState]:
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


class SharedOptimizer:
    """Redirects an optimizer's `step` to the shared weights, and pulls them into the local ones afterwards.

    Outside `step` the optimizer holds the local parameters, so clipping, gradient scaling, schedulers and checkpoints
    work as they always do. `on_step` is called at the end of each step.
    """

    def __init__(self, optimizer: Optimizer, shared: SharedState, on_step: Callable[[], None]) -> None:
        self.optimizer, self._on_step, local = optimizer, on_step, parameters_of(optimizer)
        self.shared_of = {parameter: weights for parameter, (weights, _) in zip(local, shared, strict=True)}
        self._shared_state = defaultdict(dict, shared)
        optimizer.state.update({each: self._shared_state[weights] for each, weights in self.shared_of.items()})
        self._hooks = optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)
        pull_weights(self.shared_of)

    def adopt_state(self) -> None:
        """If a callback has cleared or replaced the optimizer's state, that becomes the shared one."""
        states = self.optimizer.state
        for local, weights in self.shared_of.items():
            if (new := states.get(local, {})) is not (shared := self._shared_state[weights]):
                for name, tensor in shared.items():
                    tensor.copy_(new[name]) if name in new else tensor.zero_()
                states[local] = shared

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if len(parameters_of(optimizer)) != len(self.shared_of):
            raise ConfigError("Under hogwild, an optimizer needs all its parameters from the start, even frozen ones.")
        # Lightning hands over the forward and backward passes as a closure. They must see the local parameters.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        loss = None if closure is None else closure()
        for local, shared in self.shared_of.items():
            shared.grad = None if local.grad is None else local.grad.cpu()  # `grad` is each process's own.
        self._local = optimizer.state, [group["params"] for group in optimizer.param_groups]
        optimizer.state = self._shared_state
        for group in optimizer.param_groups:
            group["params"] = [self.shared_of[parameter] for parameter in group["params"]]
        return args[:1], kwargs | {"closure": lambda: loss}

    def _after(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        optimizer.state, parameters = self._local
        for group, local in zip(optimizer.param_groups, parameters, strict=True):
            group["params"] = local
        pull_weights(self.shared_of)
        self._on_step()
