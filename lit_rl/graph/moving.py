"""A module whose plain tensor attributes move with it."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


class Movable(nn.Module):
    """`to`, `double` and the like also apply to its tensors that are neither parameters nor buffers.

    Tables of indices are stored that way, because weight averaging would average buffers and round them wrongly.
    """

    def on_move(self) -> None:
        """Called before each move or cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.on_move()
        vars(self).update({name: fn(value) for name, value in vars(self).items() if isinstance(value, Tensor)})
        return super()._apply(fn, *args, **kwargs)
