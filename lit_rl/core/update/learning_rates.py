"""The optimizers' learning rates over a fit."""

from collections.abc import Sequence

from torch.optim import Optimizer


class LearningRates:
    """Each is a base rate times the schedule's factor. A rate that a callback writes into an optimizer is kept."""

    def __init__(self, optimizers: Sequence[Optimizer], settings: Sequence[float]) -> None:
        self.optimizers, self.settings, self.factor = optimizers, list(settings), 1.0
        self.bases: dict[tuple[int, int], float] = {}  # by the indices of the optimizer and of its group

    def set(self, factor: float, settings: Sequence[float] | None = None) -> None:
        """`settings` are the model's rates for each optimizer, if they may have changed."""
        for index, optimizer in enumerate(self.optimizers):
            for at, group in enumerate(optimizer.param_groups):
                base = self.bases.get((index, at), group["lr"])
                if settings is not None and settings[index : index + 1] != self.settings[index : index + 1]:
                    base = settings[index]
                elif self.factor and group["lr"] != base * self.factor:
                    base = group["lr"] / self.factor
                self.bases[index, at], group["lr"] = base, base * factor
        self.settings, self.factor = list(settings or self.settings), factor
