"""Metrics that show how an actor-critic is learning.

Computing them in each update would slow a small network's by a tenth. So a loss only returns their inputs, with
`deferred`, and those of the latest update are reduced to a number when a row of metrics is written.
"""

from typing import Any

import torch
from torch import Tensor

from lit_rl.core.trainer.reporting import Reporter
from lit_rl.data.batches import Minibatch


def explained_variance(advantage: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """1 - Var(return - value) / Var(return), or 0 if the returns do not vary. `value` may have further rows."""
    returns = advantage + value[: len(advantage)]
    error_variance, variance = torch.stack([advantage, returns])[:, weight > 0].var(1, correction=0)
    return (1 - error_variance / variance).nan_to_num(0.0, 0.0, 0.0)


def clip_fraction(ratio: Tensor, clipped_ratio: Tensor, weight: Tensor) -> Tensor:
    return (ratio != clipped_ratio)[weight > 0].float().mean()


# The keys of each function's three inputs among an update's metrics.
_KEYS = {each: [f"train/{each.__name__}:{at}" for at in range(3)] for each in (explained_variance, clip_fraction)}


def deferred(function: Any, *inputs: Tensor) -> dict[str, Tensor]:
    """What a loss returns to have `function(*inputs)` logged under the function's name."""
    return {key.removeprefix("train/"): tensor for key, tensor in zip(_KEYS[function], inputs, strict=True)}


class DiagnosticsReporter(Reporter):
    """Keeps the inputs of deferred metrics out of `losses`, which holds scalars, until the metrics are read."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[Any, list[Tensor]] = {}

    def add_rollout(self, rollout: Minibatch | None) -> None:
        """Take the explained variance from a whole rollout, for an algorithm whose loss sees only minibatches."""
        if rollout is not None:
            self._inputs[explained_variance] = [rollout.advantage, rollout.value, rollout.weight]

    def _set_inputs_aside(self) -> None:
        for function, keys in _KEYS.items():
            if keys[0] in self.losses:
                self._inputs[function] = list(map(self.losses.pop, keys))

    def check_losses(self, env_steps: int) -> None:
        self._set_inputs_aside()
        super().check_losses(env_steps)

    def read_losses(self) -> dict[str, float]:
        self._set_inputs_aside()
        inputs, self._inputs = self._inputs, {}
        self.losses |= {f"train/{function.__name__}": function(*tensors) for function, tensors in inputs.items()}
        return super().read_losses()

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._inputs = {}
