"""The optimizers' learning rates over a run."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class LearningRates:
    """Each is a base rate times the schedule's factor.

    A rate that a callback writes into an optimizer sets a new base. That base outlasts a resume or a second fit, for
    which Lightning builds new optimizers, unless the model's own setting has changed.
    """

    def __init__(self) -> None:
        self._optimizers: Sequence[Optimizer] = []
        self._settings: list[float] = []  # the model's rate for each optimizer
        self._bases: dict[tuple[int, int], float] = {}  # by the indices of the optimizer and of its parameter group
        self._written: dict[tuple[int, int], float] = {}  # those of them that callbacks have set
        self._factor = 1.0

    def attach(self, optimizers: Sequence[Optimizer], settings: Sequence[float]) -> None:
        """Take over the optimizers of a new fit."""
        self._optimizers, self._settings, self._bases, self._factor = optimizers, self._settings or [*settings], {}, 1.0
        for (index, at), base in self._written.items():
            for group in optimizers[index].param_groups[at : at + 1]:
                group["lr"] = base
        self.set(1.0, settings)

    def detach(self) -> None:
        self.set(self._factor)
        self._optimizers = []

    def set(self, factor: float, settings: Sequence[float] | None = None) -> None:
        """`settings` are the model's rates for each optimizer, if they may have changed."""
        for index, optimizer in enumerate(self._optimizers):
            for at, group in enumerate(optimizer.param_groups):
                base = self._bases.get((index, at), group["lr"])
                if settings is not None and settings[index : index + 1] != self._settings[index : index + 1]:
                    base = settings[index]
                    self._written.pop((index, at), None)
                elif self._factor and group["lr"] != base * self._factor:
                    base = self._written[index, at] = float(group["lr"] / self._factor)
                self._bases[index, at], group["lr"] = base, base * factor
        self._settings, self._factor = list(settings or self._settings), factor

    def get_state(self) -> dict[str, Any]:
        self.set(self._factor)
        return {"settings": self._settings, "written": [(*key, base) for key, base in self._written.items()]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._settings = list(state["settings"])
        self._written = {(index, at): base for index, at, base in state["written"]}
