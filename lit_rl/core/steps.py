"""The steps that an algorithm's update is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

# A loss alone, or a dict that holds it under "loss", beside other scalars to log.
Loss = Tensor | dict[str, Tensor]


@dataclass
class Descend:
    """One optimizer step on `network`, down the gradient of `loss(batch)`.

    Args:
        name: The loss is logged as `train/<name>_loss`.
        network: The module whose parameters are stepped. It gets an optimizer of its own.
        loss: A pure function of tensors, which may read the batch, weights and buffers.
        learning_rate: The module's by default. The module's schedule applies either way.
        every: Take this step once in this many updates.
    """

    name: str
    network: nn.Module
    loss: Callable[[Any], Loss]
    learning_rate: float | None = None
    every: int = 1
    unit: ClassVar[str] = "updates"

    def evaluate(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the metrics to log."""
        result = self.loss(batch)
        metrics = dict(result) if isinstance(result, dict) else {"loss": result}
        loss = metrics[f"{self.name}_loss"] = metrics.pop("loss")
        return loss, {f"train/{name}": value.detach() for name, value in metrics.items()}


@dataclass
class Follow:
    """Move `target` a fraction `tau` of the way to `source`, once in `every` updates or environment steps."""

    target: nn.Module
    source: nn.Module
    tau: float
    every: int = 1
    unit: Literal["updates", "env_steps"] = "updates"


UpdateStep = Descend | Follow
