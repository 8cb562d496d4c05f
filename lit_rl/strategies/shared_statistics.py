"""Running statistics that count the values of every worker."""

import zlib

import numpy as np
import torch
from torch import Tensor

from lit_rl.nn.normalizers import Moments, RunningMoments, merged, without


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
