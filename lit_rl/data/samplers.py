"""Choosing which transitions of a replay buffer go into a minibatch."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Transitions
from lit_rl.data.clock import Clock
from lit_rl.data.readers import NStepReader
from lit_rl.data.replay import IDLE
from lit_rl.data.sum_tree import SumTree
from lit_rl.functional.schedules import linear
from lit_rl.utils.errors import ConfigError

TD_ERRORS = "train/td_errors"  # their key in the results of an update
LEAST_ERROR = 1e-6  # added to each TD error, so that every transition can be drawn


class Sampler:
    """Draws transitions uniformly and with replacement. A subclass overrides `draw`, or if it is adaptive `sample`.

    Attributes:
        adaptive: Whether each minibatch depends on the updates before it. If so, `after_update` is called. If not, the
            dataset may `draw` and read several minibatches at once.
    """

    adaptive = False

    def __init__(self, reader: NStepReader) -> None:
        self.reader, self.buffer = reader, reader.buffer

    @property
    def readers(self) -> list[NStepReader]:
        """One for each buffer that it draws from."""
        return [self.reader]

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        buffer = self.buffer
        positions = (rng.random(count) * buffer.size).astype(np.int64)  # three times as fast as `rng.integers`
        unchecked = np.arange(count if buffer.has_idle else 0)
        while len(unchecked):
            unchecked = unchecked[buffer.final.take(positions[unchecked] + (buffer.cursor - buffer.size)) == IDLE]
            positions[unchecked] = rng.random(len(unchecked)) * buffer.size
        return positions

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        return self.reader.read(self.draw(batch_size, rng))

    def after_update(self, results: dict[str, Tensor]) -> None:
        """Called with the results of the update on the latest minibatch. It removes those that are not metrics."""

    def get_state(self) -> dict[str, Any]:
        """The sampler's state, together with its buffer's."""
        return self.buffer.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.buffer.set_state(state)


class PrioritizedSampler(Sampler):
    """Draws each transition in proportion to its latest TD error to the power of `alpha` (Schaul et al. 2016).

    Importance weights correct for that, with an exponent that rises from `beta` to 1 over the run. The largest weight
    in a minibatch is 1. A new transition gets the highest priority so far.
    """

    adaptive = True

    def __init__(self, reader: NStepReader, clock: Clock, alpha: float, beta: float) -> None:
        super().__init__(reader)
        self.clock, self.alpha, self.beta = clock, alpha, beta
        self.tree, self.highest = SumTree(self.buffer.slots), 1.0
        self._added = 0  # the buffer's `added` when priorities were last brought up to date

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        buffer = self.buffer
        self._prioritize_new()
        self._drawn = self.tree.draw(batch_size, rng)
        priorities = self.tree.priorities.take(self._drawn)
        weight = ((priorities.min() / priorities) ** linear(self.beta, 1.0, self.clock.progress)).astype(np.float32)
        return self.reader.read((self._drawn - (buffer.cursor - buffer.size)) % buffer.slots, torch.from_numpy(weight))

    def _prioritize_new(self) -> None:
        """Give new transitions the highest priority, and the spare slots after them none."""
        buffer = self.buffer
        if new := min(buffer.added - self._added, buffer.size):
            slots = np.arange(buffer.cursor - new, buffer.cursor + buffer.slots - buffer.capacity) % buffer.slots
            self.tree.set(slots[:new], self.highest * (buffer.final[slots[:new]] != IDLE))
            self.tree.set(slots[new:], 0.0)
            self._added = buffer.added

    def after_update(self, results: dict[str, Tensor]) -> None:
        if TD_ERRORS not in results:
            raise ConfigError("prioritized_replay needs an algorithm whose loss comes from `self.td_loss`.")
        priorities = (np.abs(results.pop(TD_ERRORS).numpy(force=True), dtype=np.float64) + LEAST_ERROR) ** self.alpha
        if math.isfinite(highest := float(priorities.max())):  # If not, the loss stops the run.
            self.highest = max(self.highest, highest)
            self.tree.set(self._drawn, priorities)

    def get_state(self) -> dict[str, Any]:
        self._prioritize_new()
        return self.buffer.get_state(priority=self.tree.priorities) | {"highest": self.highest}

    def set_state(self, state: dict[str, Any]) -> None:
        """The saved buffer may have had no priorities."""
        buffer, priorities = self.buffer, self.tree.priorities
        self.highest = priorities[:] = state.get("highest", 1.0)
        buffer.set_state(state, priority=priorities)
        slots, self._added = np.arange(buffer.slots), buffer.added
        held = (buffer.cursor - 1 - slots) % buffer.slots < buffer.size
        self.tree.set(slots, priorities * (held & (buffer.final != IDLE)))
