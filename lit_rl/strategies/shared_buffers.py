"""Sharing what a model learns besides the weights that optimizers step: targets, buffers and running statistics."""

import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.nn.moments import Moments, RunningMoments, merged, without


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


def make_table(statistics: RunningMoments, workers: int) -> Tensor:
    """A row in shared memory for each worker: a checksum, and the moments of the values that this worker has seen."""
    return torch.zeros(workers, 2 + 2 * statistics.mean.size, dtype=torch.float64).share_memory_()


class SharedStatistics:
    """A worker adds its own values to its statistics at once, and those of the others at each `exchange`.

    Each writes only its own row, so no count is lost. A half-written row fails its checksum, and its previous version
    is used instead. So there is no lock that a hung worker could keep.
    """

    def __init__(self, statistics: RunningMoments, rank: int, table: Tensor, start: Moments) -> None:
        self.statistics, self.table, self.rank = statistics, table.numpy(), rank
        self._start = self._total = start
        self._parts: list[Moments] = [(0, start[1], start[2])] * len(table)
        if start[0]:
            statistics.set_moments(start)

    def exchange(self) -> None:
        if self.statistics.count > self._total[0]:
            new = without(self.statistics.moments, self._total)
            count, mean, var = self._parts[self.rank] = merged(self._parts[self.rank], new)
            values = np.concatenate([[count], mean.ravel(), var.ravel()])
            self.table[self.rank] = np.append(zlib.crc32(values.data), values)
        total = self._start
        for rank, shared in enumerate(self.table):
            if shared[1] > self._parts[rank][0] and (row := shared.copy())[0] == zlib.crc32(row[1:].data):
                mean, var = row[2:].reshape(2, *np.shape(total[1]))
                self._parts[rank] = int(row[1]), mean, var
            total = merged(total, self._parts[rank])
        if total[0] > self.statistics.count:
            self.statistics.set_moments(total)
        self._total = self.statistics.moments
