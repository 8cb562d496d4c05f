"""Sharing what a model learns besides the weights that optimizers step: targets, buffers and running statistics."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.nn.normalizers import RunningMoments
from lit_rl.strategies.shared_statistics import SharedStatistics, make_table


def shared_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).share_memory_()


def share_buffers(model: nn.Module, optimized: Collection[Tensor], workers: int) -> tuple[dict[str, Any], ...]:
    """Shared copies of the tensors, and a shared table and the starting moments for each normaliser, by name."""
    statistics = {name: part for name, part in model.named_modules() if isinstance(part, RunningMoments)}
    local = [name for name, part in model.named_modules() if getattr(part, "worker_local", False)]
    excluded = tuple(f"{name}." for name in (*statistics, *local))
    saved = model.state_dict().keys()
    tensors = {
        name: shared_copy(tensor)
        for name, tensor in _tensors(model).items()
        if tensor not in optimized and name in saved and not name.startswith(excluded)
    }
    return tensors, {name: (make_table(each, workers), each.moments) for name, each in statistics.items()}


class SharedBuffers:
    """Attaches one worker's model to the result of `share_buffers`.

    Most tensors move into shared memory, so a change in place, such as a Polyak average, reaches all workers. Two kinds
    stay local and are exchanged instead: those on another device, and those in a network that is optimized, such as a
    batch norm's statistics, since a policy must change only when its weights do.
    """

    def __init__(self, model: nn.Module, optimized: Collection[Tensor], rank: int, *shared: dict[str, Any]) -> None:
        networks = [child for child in model.children() if any(each in optimized for each in child.parameters())]
        in_networks = {buffer for network in networks for buffer in network.buffers()}
        (tensors, statistics), own = shared, _tensors(model)
        self._moved: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor, Tensor]] = []  # local, shared, and the value at the last exchange
        for name, tensor in tensors.items():
            if (local := own[name]).is_cpu and local not in in_networks:
                local.data = tensor
                self._moved.append(local)
            else:
                local.detach().copy_(last := tensor.clone())
                self._copies.append((local, tensor, last))
        parts: dict[str, Any] = dict(model.named_modules())
        self._statistics = [SharedStatistics(parts[name], rank, *each) for name, each in statistics.items()]

    def exchange_statistics(self) -> None:
        for statistics in self._statistics:
            statistics.exchange()

    def exchange_copies(self) -> None:
        """If both the local and the shared tensor have changed, take their mean. A sum of changes could overshoot."""
        for local, shared, last in self._copies:
            ours, value = local.detach().cpu(), shared.clone()
            if not torch.equal(ours, last):
                if torch.equal(value, last):
                    value = ours
                else:
                    value = (ours + value) / 2 if value.is_floating_point() else torch.maximum(ours, value)
                shared.copy_(value)
            local.detach().copy_(last.copy_(value))

    def detach(self) -> None:
        for tensor in self._moved:
            tensor.data = tensor.data.clone()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])
