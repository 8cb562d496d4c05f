"""Running means and variances."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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


@dataclass
class _Backlog:
    """The steps that are still to be merged. `seen` counts all steps, and the next merge is at `due`."""

    steps: list[tuple[np.ndarray, ...]] = field(default_factory=list)
    seen: int = 0
    due: int = 1


class RunningMoments(nn.Module):
    """The mean and variance of all values seen, kept in float64 whatever the module's precision.

    A merge costs as much as a step of a small environment. So steps are merged in groups, each of at most a sixteenth
    of the steps so far, and of at most `period`.
    """

    volatile = True  # Changes to its statistics do not make a traced graph stale. See `Snapshot`.
    gather: Callable[[np.ndarray], np.ndarray] | None = None  # joins the batches of all ranks, where there are several

    def __init__(self, shape: tuple[int, ...], period: int = 1) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)
        self.period, self._backlog = period, _Backlog()

    def observe(self, *step: np.ndarray) -> None:
        """Count a step, whose arrays must not change afterwards. With none, it is one that only other ranks took."""
        backlog = self._backlog
        backlog.seen += 1
        if step:
            backlog.steps.append(step)
        if backlog.seen >= backlog.due:
            steps, backlog.steps, backlog.due = (
                backlog.steps,
                [],
                backlog.seen + min(1 + backlog.seen // 16, self.period),
            )
            self.update(self.values_of(steps) if steps else np.zeros((0, *self.mean.shape)))

    def values_of(self, steps: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        """The values to merge, [N, *shape]."""
        return np.concatenate([values for (values,) in steps])

    def get_state(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self._backlog))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self._backlog).update(copy.deepcopy(state))

    @property
    def moments(self) -> Moments:
        return self.count, self.mean, self.var

    def set_moments(self, moments: Moments) -> None:
        vars(self).update(count=moments[0], mean=moments[1], var=moments[2])  # A module's `__setattr__` is slow.
        self.on_change()

    def update(self, batch: np.ndarray) -> None:
        """Merge in a batch, [N, *shape]."""
        if self.gather is not None:
            batch = self.gather(batch)
        if not len(batch):
            return
        count, first = len(batch), batch[0].astype(np.float64)
        mean = first + (batch - first).sum(0) / count  # This way, a constant has a variance of exactly 0.
        self.set_moments(merged(self.moments, (count, mean, np.square(batch - mean).sum(0) / count)))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(np.stack([np.full_like(self.mean, self.count), self.mean, self.var]))

    def set_extra_state(self, state: Tensor) -> None:
        count, self.mean, self.var = state.cpu().numpy().copy()
        self.count = int(count.max())
        self.on_change()

    def on_change(self) -> None:
        """Called when the moments have changed or been loaded."""
