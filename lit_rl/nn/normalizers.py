"""Running normalisation of observations and rewards. The statistics are part of a module's state dict."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CLIP = 10.0  # in standard deviations
EPSILON = 1e-8

Moments = tuple[int, np.ndarray, np.ndarray]  # the count, mean and variance of some values


def merged(first: Moments, second: Moments) -> Moments:
    """The moments of both sets of values together, by Chan's parallel formula."""
    (count, mean, var), (more, their_mean, their_var) = first, second
    weight, shift = more / max(count + more, 1), their_mean - mean
    return count + more, mean + weight * shift, (1 - weight) * (var + weight * shift * shift) + weight * their_var


def without(whole: Moments, part: Moments) -> Moments:
    """The inverse of `merged`: the moments of the values that are not in `part`, of which there must be some."""
    (count, mean, var), (fewer, their_mean, their_var) = whole, part
    weight = (count - fewer) / count
    shift = (mean - their_mean) / weight
    rest_var = (var - (1 - weight) * (their_var + weight * shift * shift)) / weight
    return count - fewer, their_mean + shift, np.maximum(rest_var, 0.0)


class RunningMoments(nn.Module):
    """The mean and variance of all values seen, kept in float64 whatever the module's precision."""

    volatile = True  # Changes to its statistics do not make a traced graph stale. See `Snapshot`.
    gather: Callable[[np.ndarray], np.ndarray] | None = None  # joins the batches of all ranks, where there are several

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    @property
    def moments(self) -> Moments:
        return self.count, self.mean, self.var

    def set_moments(self, moments: Moments) -> None:
        vars(self).update(count=moments[0], mean=moments[1], var=moments[2])  # A module's `__setattr__` is slow.

    def update(self, batch: np.ndarray) -> None:
        """Merge in a batch, [N, *shape]."""
        if self.gather is not None:
            batch = self.gather(batch)
        count = len(batch)
        mean = batch.sum(0, dtype=np.float64) / count
        self.set_moments(merged(self.moments, (count, mean, np.square(batch - mean).sum(0) / count)))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(np.stack([np.full_like(self.mean, self.count), self.mean, self.var]))

    def set_extra_state(self, state: Tensor) -> None:
        count, self.mean, self.var = state.cpu().numpy().copy()
        self.count = int(count.max())


class ObservationNormalizer(RunningMoments):
    """Shifts and scales each element to zero mean and unit variance."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def set_moments(self, moments: Moments) -> None:
        super().set_moments(moments)
        shift, scale = self._shift_and_scale()
        shift.copy_(torch.from_numpy(np.asarray(self.mean)))
        scale.copy_(torch.from_numpy(np.asarray((self.var + EPSILON) ** -0.5)))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.shift) * self.scale).clamp(-CLIP, CLIP)

    @np.errstate(over="ignore")  # The clip deals with it.
    def on_array(self, obs: np.ndarray) -> np.ndarray:
        """`forward` for a NumPy array, with exactly the same result."""
        shift, scale = [each.cpu().numpy() for each in self._shift_and_scale()]
        return np.minimum(np.maximum((obs.astype(shift.dtype, copy=False) - shift) * scale, -CLIP), CLIP)

    def _shift_and_scale(self) -> Any:
        return self.shift, self.scale


class RewardNormalizer(RunningMoments):
    """Scales rewards so that their discounted sum has unit variance. It does not shift them: that changes the task."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__(())
        self.gamma = gamma
        self.sums = np.zeros(num_envs)

    def observe(self, reward: np.ndarray, ended: np.ndarray) -> None:
        self.sums = self.gamma * self.sums + reward
        self.update(self.sums)
        self.sums[ended] = 0.0

    def get_state(self) -> np.ndarray:
        return self.sums.copy()

    def set_state(self, state: np.ndarray) -> None:
        self.sums[:] = state

    @property
    def std(self) -> float:
        return float(self.var + EPSILON) ** 0.5

    def forward(self, reward: Tensor) -> Tensor:
        return (reward / self.std).clamp(-CLIP, CLIP)


class MovingMean(nn.Module):
    """An exponentially weighted mean of scalars, corrected for its start at 0 as Adam's moments are."""

    total: Tensor
    weight: Tensor

    def __init__(self, rate: float = 0.1) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("weight", torch.zeros(()))

    def forward(self, value: Tensor) -> Tensor:
        """Return the mean of the earlier values, and then add `value` to them."""
        mean = self.total / self.weight.clamp(min=EPSILON)
        self.total.lerp_(value, self.rate)
        self.weight.lerp_(torch.ones_like(value), self.rate)
        return mean
