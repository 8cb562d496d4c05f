"""The optimizers' learning rates over a fit."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class LearningRates:
    """Each is a base rate times the schedule's factor. A rate that a callback writes into an optimizer is kept."""

    def __init__(self, optimizers: Sequence[Optimizer], settings: Sequence[float]) -> None:
        self.settings, self.factor = list(settings), 1.0
        self.groups: list[tuple[int, dict[str, Any]]] = [
            (index, group) for index, optimizer in enumerate(optimizers) for group in optimizer.param_groups
        ]
        self.bases = [group["lr"] for _, group in self.groups]

    def follow_settings(self, settings: Sequence[float]) -> None:
        """Take up a change of the setting that belongs to each optimizer."""
        self._heed_callbacks()
        for at, (index, group) in enumerate(self.groups):
            if index < len(settings) and settings[index] != self.settings[index]:
                self.bases[at], group["lr"] = settings[index], settings[index] * self.factor
        self.settings = list(settings)

    def scale(self, factor: float) -> None:
        self._heed_callbacks()
        self.factor = factor
        for base, (_, group) in zip(self.bases, self.groups, strict=True):
            group["lr"] = base * factor

    def _heed_callbacks(self) -> None:
        for at, (_, group) in enumerate(self.groups):
            if self.factor and group["lr"] != self.bases[at] * self.factor:
                self.bases[at] = group["lr"] / self.factor
