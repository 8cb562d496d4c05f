"""The latest steps of all environments, for as far back as they are needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class StepLog:
    """Columns of [steps, N, ...] in a ring that grows as needed. Steps are counted from the first one ever added.

    Attributes:
        start: The oldest step that is still needed. Raise it to free the earlier ones.
        end: The number of the next step.
    """

    def __init__(self) -> None:
        self.columns: list[np.ndarray] = []
        self.start = self.end = self.capacity = 0

    def __len__(self) -> int:
        return self.end - self.start

    def append(self, *row: np.ndarray) -> None:
        if self.end - self.start == self.capacity:
            self._hold(self.read() if self.columns else [value[None][:0] for value in row])
        at = self.end % self.capacity
        for column, value in zip(self.columns, row, strict=True):
            column[at] = value
        self.end += 1

    def read(self, steps: np.ndarray | None = None, envs: Any = None) -> list[np.ndarray]:
        """A copy of each column at those steps and environments, by default at all that are held."""
        at = (np.arange(self.start, self.end) if steps is None else steps) % max(self.capacity, 1)
        return [column.take(at, 0) if envs is None else column[at, envs] for column in self.columns]

    def _hold(self, kept: Sequence[np.ndarray]) -> None:
        self.capacity = max(2 * len(self), 2)
        self.columns = [np.zeros((self.capacity, *column.shape[1:]), column.dtype) for column in kept]
        for column, values in zip(self.columns, kept, strict=True):
            column[np.arange(self.start, self.end) % self.capacity] = values

    def get_state(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "columns": self.read()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.start, self.end, self.capacity, self.columns = state["start"], state["end"], 0, []
        if state["columns"]:
            self._hold(state["columns"])
