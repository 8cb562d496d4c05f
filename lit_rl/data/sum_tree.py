"""A sum tree, which draws slots in proportion to their priorities."""

import math

import numpy as np

FAN_OUT = 32
TOP = 1024


class SumTree:
    """Sums of priorities, in a wide and shallow tree because each level costs several NumPy calls.

    A million slots need two levels of sums. Each sum is recomputed from its parts, so no rounding builds up.
    """

    def __init__(self, slots: int) -> None:
        depth = max(math.ceil(math.log(slots / TOP, FAN_OUT)), 0)
        top = math.ceil(slots / FAN_OUT**depth)
        self.levels = [np.zeros(top * FAN_OUT**level) for level in range(depth, -1, -1)]
        self.priorities = self.levels[0][:slots]
        self._groups = [level.reshape(-1, FAN_OUT) for level in self.levels[:-1]]
        self._changed: list[np.ndarray] = []

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self.priorities[slots] = priorities
        self._changed.append(slots)
        if len(self._changed) > TOP:
            self._add_up()

    def _add_up(self) -> None:
        nodes, self._changed = np.concatenate(self._changed), []
        for groups, sums in zip(self._groups, self.levels[1:], strict=True):
            nodes = nodes // FAN_OUT
            sums[nodes] = groups.take(nodes, 0).sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw with replacement. Each level takes a new number in (0, 1], so a priority of 0 is never drawn."""
        if self._changed:
            self._add_up()
        shares = 1.0 - rng.random((len(self.levels), count))
        running = self.levels[-1].cumsum()
        nodes = running.searchsorted(shares[0] * running[-1])
        for groups, share in zip(reversed(self._groups), shares[1:], strict=True):
            running = groups.take(nodes, 0).cumsum(1)
            nodes = nodes * FAN_OUT + (running >= (share * running[:, -1])[:, None]).argmax(1)
        return nodes
