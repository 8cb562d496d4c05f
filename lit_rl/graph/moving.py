"""Modules that hold more than parameters and buffers on their device."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


class Movable(nn.Module):
    """Tensors that are plain attributes follow it to another device or precision.

    Tables of indices are kept so, because weight averaging would treat buffers as weights, and round them wrongly.
    """

    def on_move(self) -> None:
        """Called before each move or cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.on_move()
        vars(self).update({name: fn(value) for name, value in vars(self).items() if isinstance(value, Tensor)})
        return super()._apply(fn, *args, **kwargs)
