"""Running normalisation of observations and rewards. The statistics are part of a module's state dict.

Each has a classic form, as in OpenAI's Baselines, which adds a fixed epsilon to the variance. The unit-free forms add
nothing, so they give the same results in any units.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.graph.moving import Movable
from lit_rl.nn.moments import Moments, RunningMoments

CLIP = 10.0  # in standard deviations
EPSILON = 1e-8
MERGE_PERIOD = 128  # the most steps between two merges of a unit-free normaliser


class ObservationNormalizer(RunningMoments, Movable):
    """Shifts and scales each element to zero mean and unit variance."""

    shift: Tensor
    scale: Tensor
    _arrays: list[np.ndarray] | None = None  # the buffers, for `on_array`

    def __init__(self, shape: tuple[int, ...], period: int = 1) -> None:
        super().__init__(shape, period)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.holds = False  # A failed lookup of `held` would be slow.

    def hold_what_has_varied(self) -> None:
        """Keep the statistics of those elements for good. The others start afresh, or they would stay 0."""
        varied = np.asarray((self.var > 0) & bool(self.count))
        self.held = nn.Buffer(torch.from_numpy(varied).to(self.shift.device))
        self.holds, self.count = True, min(self.count, 1)

    def set_moments(self, moments: Moments) -> None:
        if self.holds:
            mask = self.held.cpu().numpy()
            moments = moments[0], np.where(mask, self.mean, moments[1]), np.where(mask, self.var, moments[2])
        super().set_moments(moments)
        self.shift.copy_(torch.from_numpy(np.asarray(self.mean)))
        self.scale.copy_(torch.from_numpy(np.asarray(self.inverse_std())))

    def inverse_std(self) -> np.ndarray:
        return (self.var + EPSILON) ** -0.5

    def forward(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        return ((obs.to(dtype) - self.shift) * self.scale).clamp(-CLIP, CLIP)

    @np.errstate(over="ignore")  # The clip deals with it.
    def on_array(self, obs: np.ndarray) -> np.ndarray:
        """`forward` for a NumPy array, with exactly the same result."""
        if (arrays := self._arrays) is None:
            arrays = vars(self)["_arrays"] = [each.cpu().numpy() for each in self.buffers()]
        return np.minimum(np.maximum(self.centred(obs, arrays) * arrays[1], -CLIP), CLIP)

    def centred(self, obs: np.ndarray, buffers: list[np.ndarray]) -> np.ndarray:
        return obs.astype(buffers[0].dtype, copy=False) - buffers[0]

    def on_change(self) -> None:
        vars(self)["_arrays"] = None

    on_move = on_change


class UnitFreeNormalizer(ObservationNormalizer):
    """An element that has never varied becomes 0."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape, max(min(MERGE_PERIOD, 2**14 // max(int(np.prod(shape)), 1)), 1))
        self.scale.zero_()

    def inverse_std(self) -> np.ndarray:
        return np.where(self.var > 1e-74, self.var, np.inf) ** -0.5  # A smaller variance would overflow float32.


class DoubleNormalizer(UnitFreeNormalizer):
    """For 64-bit numbers, such as a time stamp, whose offset would swamp their variation in float32.

    It subtracts before it casts. `remainder` is the part of the mean that `shift` has lost to rounding.
    """

    remainder: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("remainder", torch.zeros(shape))

    def set_moments(self, moments: Moments) -> None:
        super().set_moments(moments)
        self.remainder.copy_(torch.from_numpy(np.asarray(self.mean - self.shift.cpu().numpy())))

    def forward(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        wide = obs if obs.is_mps else obs.double()
        return (((wide - self.shift.to(wide.dtype)).to(dtype) - self.remainder) * self.scale).clamp(-CLIP, CLIP)

    def centred(self, obs: np.ndarray, buffers: list[np.ndarray]) -> np.ndarray:
        return (obs.astype(np.float64, copy=False) - buffers[0]).astype(buffers[0].dtype) - buffers[2]


class RewardNormalizer(RunningMoments):
    """Scales rewards so that their discounted sum has unit variance, and clips them.

    A value `v` that is learned from them stands for `offset + std * v` in the environment's units.
    """

    offset, std = 0.0, 1.0

    def __init__(self, num_envs: int, gamma: float, shape: tuple[int, ...] = (), period: int = 1) -> None:
        super().__init__(shape, period)
        self.gamma, self.sums = gamma, np.zeros(num_envs)

    def values_of(self, steps: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        """Each step is its rewards, its discounts, the indices of the episodes that ended, and those of the idle."""
        return self.running_sums([step[0] for step in steps], steps)[self.real(steps)]

    def start_from(self, reward: np.ndarray, discount: np.ndarray, ends: np.ndarray) -> None:
        """Take the statistics of one environment's recorded steps, unless some have been seen already."""
        if not self.count:
            ended, sums, self.sums = (np.zeros(0, int), np.zeros(1, int)), self.sums, np.zeros(1)
            steps = zip(reward[:, None], discount[:, None], [ended[each] for each in ends.tolist()], strict=False)
            self.update(self.values_of(list(steps)))
            self.sums = sums

    def real(self, steps: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        """Whether each environment's step was not idle, [steps, N]."""
        real = np.ones((len(steps), len(self.sums)), bool)
        for row, step in enumerate(steps):
            if len(step) > 3:
                real[row, step[3]] = False
        return real

    def running_sums(self, rewards: Any, steps: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        """The discounted sum of each episode's rewards up to each step, [steps, N]."""
        rows, sums = np.empty((len(steps), len(self.sums))), self.sums
        if len(sums) == 1:  # For one environment, Python's floats are ten times as fast as arrays.
            total, gamma, totals = float(sums[0]), self.gamma, []
            for reward, step in zip(np.ravel(rewards).tolist(), steps, strict=True):
                totals.append(total := total * gamma + reward)
                total = 0.0 if len(step[2]) else total
            sums[0], rows[:, 0] = total, totals
            return rows
        for row, reward, step in zip(rows, rewards, steps, strict=True):
            sums *= self.gamma
            sums += reward
            row[:] = sums
            if len(step[2]):
                sums[step[2]] = 0.0
        return rows

    def on_change(self) -> None:
        vars(self)["std"] = float(self.var + EPSILON) ** 0.5

    def normalize(self, reward: np.ndarray, discount: np.ndarray) -> np.ndarray:
        return np.clip(reward / np.float32(self.std), -CLIP, CLIP)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"sums": self.sums.copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state({name: value for name, value in state.items() if name != "sums"})
        self.sums[:] = state["sums"]


class CentredRewardNormalizer(RewardNormalizer):
    """Gives values a mean near 0 and a spread near 1, in any units, and leaves the best policy as it is.

    Subtracting `offset * (1 - discount)` from each reward subtracts `offset` from every value, also where episodes
    terminate. The offset is the constant value that makes the mean TD error 0. A rare, large reward raises `std`,
    so that the clip hardly applies once the statistics have seen it.
    """

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__(num_envs, gamma, (3,), MERGE_PERIOD)
        self._gain = 0.0  # 1 / std, or 0 while every reward has been 0

    def values_of(self, steps: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        """The rewards, one minus the discounts, and the squares of the centred rewards' discounted sums."""
        real, reward = self.real(steps), np.array([step[0] for step in steps], np.float64)
        leak = (1 - np.array([step[1] for step in steps], np.float32).astype(np.float64)) * real
        totals = self.count * self.mean[:2] + (reward.sum(), leak.sum())
        sums = self.running_sums(reward - leak * _ratio(*totals), steps)
        return np.column_stack([reward[real], leak[real], sums[real] ** 2])

    def on_change(self) -> None:
        offset, square = _ratio(*self.mean[:2]), float(self.mean[2])
        # However rare the large sums are, this is about their size. For a Gaussian it is 1.7 standard deviations.
        large = _ratio(self.var[2] + square**2, square) ** 0.5
        # Where all rewards are the same, the last term keeps rounding errors from being scaled up.
        std = max(square**0.5, large / 3, 1e-4 * abs(offset))
        vars(self).update(offset=offset, std=std, _gain=min(_ratio(1, std), 1e37))

    def normalize(self, reward: np.ndarray, discount: np.ndarray) -> np.ndarray:
        centred = (reward - self.offset * (1 - discount)) * self._gain
        return np.minimum(np.maximum(centred, -CLIP), CLIP)


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else 0.0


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
