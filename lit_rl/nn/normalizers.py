"""Running normalisation of observations and rewards. The statistics are part of a module's state dict."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

CLIP = 10.0  # in standard deviations
EPSILON = 1e-8


class RunningMoments(nn.Module):
    """The mean and variance of all values seen, kept in float64 whatever the module's precision."""

    gather: Callable[[np.ndarray], np.ndarray] | None = None  # joins the batches of all ranks, where there are several

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    def update(self, batch: np.ndarray) -> None:
        """Merge in a batch, [N, *shape], by Chan's parallel formula."""
        if self.gather is not None:
            batch = self.gather(batch)
        self.count += len(batch)
        weight, centred = len(batch) / self.count, batch - self.mean
        shift = centred.sum(0) / len(batch)
        batch_var = np.square(centred - shift).sum(0) / len(batch)
        self.mean = self.mean + weight * shift
        self.var = (1 - weight) * (self.var + weight * shift * shift) + weight * batch_var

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

    def update(self, batch: np.ndarray) -> None:
        super().update(batch)
        self.shift.copy_(torch.from_numpy(np.asarray(self.mean)))
        self.scale.copy_(torch.from_numpy(np.asarray((self.var + EPSILON) ** -0.5)))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.shift) * self.scale).clamp(-CLIP, CLIP)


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

    def forward(self, reward: Tensor) -> Tensor:
        return (reward / float(self.var + EPSILON) ** 0.5).clamp(-CLIP, CLIP)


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
        """Count `value` in, and return the mean of the values before it."""
        mean = self.total / self.weight.clamp(min=EPSILON)
        self.total.lerp_(value, self.rate)
        self.weight.lerp_(torch.ones_like(value), self.rate)
        return mean
