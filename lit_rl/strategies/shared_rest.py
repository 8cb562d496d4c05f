"""What a model learns besides the weights that optimizers step: target networks, buffers and running statistics."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.nn.normalizers import Moments, RunningMoments
from lit_rl.strategies.shared_model import shared_copy
from lit_rl.strategies.shared_statistics import SharedStatistics, make_table


class Rest(NamedTuple):
    """Those parts in shared memory, by their names in the model."""

    tensors: dict[str, Tensor]
    statistics: dict[str, tuple[Tensor, Moments]]


def share_rest(model: nn.Module, optimized: Collection[Tensor], workers: int) -> Rest:
    statistics = {name: part for name, part in model.named_modules() if isinstance(part, RunningMoments)}
    local = [name for name, part in model.named_modules() if getattr(part, "worker_local", False)]
    apart, saved = tuple(f"{name}." for name in (*statistics, *local)), model.state_dict().keys()
    tensors = {
        name: shared_copy(tensor)
        for name, tensor in _tensors(model).items()
        if tensor not in optimized and name in saved and not name.startswith(apart)
    }
    return Rest(tensors, {name: (make_table(each, workers), each.moments) for name, each in statistics.items()})


class SharedRest:
    """Joins one worker's model to a `Rest`.

    A tensor moves into the shared memory itself, so whatever changes it in place, such as a Polyak average, does so for
    all workers. Two kinds stay local and are exchanged instead: those on another device, and those in a network that is
    optimized, such as a batch norm's statistics, since a policy must change only when its weights do.
    """

    def __init__(self, model: nn.Module, optimized: Collection[Tensor], rest: Rest, rank: int) -> None:
        networks = [child for child in model.children() if any(each in optimized for each in child.parameters())]
        with_weights = {buffer for network in networks for buffer in network.buffers()}
        tensors = _tensors(model)
        self._moved: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor, Tensor]] = []  # local, shared, and as of the last exchange
        for name, shared in rest.tensors.items():
            if (local := tensors[name]).is_cpu and local not in with_weights:
                local.data = shared
                self._moved.append(local)
            else:
                local.detach().copy_(last := shared.clone())
                self._copies.append((local, shared, last))
        parts: dict = dict(model.named_modules())
        self._statistics = [
            SharedStatistics(parts[name], table, rank, start) for name, (table, start) in rest.statistics.items()
        ]

    def exchange_statistics(self) -> None:
        for statistics in self._statistics:
            statistics.exchange()

    def exchange_copies(self) -> None:
        """Where both sides have changed they meet half-way, as under ddp. A sum of the changes could overshoot."""
        for local, shared, last in self._copies:
            ours, value = local.detach().cpu(), shared.clone()
            if not torch.equal(ours, last):
                if torch.equal(value, last):
                    value = ours
                else:
                    value = (ours + value) / 2 if value.is_floating_point() else torch.maximum(ours, value)
                shared.copy_(value)
            local.detach().copy_(last.copy_(value))

    def remove(self) -> None:
        for tensor in self._moved:
            tensor.data = tensor.data.clone()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
