"""Learning from recorded episodes: beside an agent's own replay, or with no environment at all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Transitions, flatten, unflatten
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.data.demonstrations import RecordedEpisode
from lit_rl.data.replay import ReplayBuffer
from lit_rl.data.samplers import TD_ERRORS, Sampler
from lit_rl.nn.preprocess import Observation


def fill_buffer(episodes: Sequence[RecordedEpisode], algorithm: Any) -> ReplayBuffer:
    """A buffer that holds just these episodes. Normalisers that have seen nothing yet get their statistics."""
    buffer = ReplayBuffer(
        sum(len(each.reward) for each in episodes), 1, algorithm.layout, algorithm.actions, algorithm.frames
    )
    for episode in episodes:
        discount = np.full(len(episode.reward), algorithm.gamma)
        discount[-1] *= not episode.terminated
        buffer.add_episode(episode.frames, episode.action, episode.reward, discount)
    algorithm.preprocess.start_from([episode.frames for episode in episodes])
    if algorithm.reward_normalizer is not None:
        algorithm.reward_normalizer.start_from(
            buffer.reward[: buffer.size], buffer.discount[: buffer.size], buffer.final != 0
        )
    return buffer


class MixedSampler(Sampler):
    """Takes a share of each minibatch from demonstrations, which have a buffer of their own and so are never lost."""

    adaptive = True

    def __init__(self, own: Sampler, recorded: Sampler, algorithm: Any) -> None:
        super().__init__(own.reader)
        self.own, self.recorded, self.algorithm = own, recorded, algorithm

    @property
    def readers(self) -> list[Any]:
        return [self.own.reader, self.recorded.reader]

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        self._own_rows = batch_size - round(self.algorithm.demonstration_share * batch_size)
        if self._own_rows in (0, batch_size):
            return (self.own if self._own_rows else self.recorded).sample(batch_size, rng)
        own, recorded = self.own.sample(self._own_rows, rng), self.recorded.sample(batch_size - self._own_rows, rng)
        if own.weight is not None:
            recorded = recorded._replace(weight=torch.ones_like(recorded.reward))
        pairs = zip(flatten(own), flatten(recorded), strict=True)
        return unflatten([torch.cat([first, second.to(first.device)]) for first, second in pairs], like=own)

    def after_update(self, results: dict[str, Tensor]) -> None:
        if self._own_rows and self.own.adaptive:
            errors = {TD_ERRORS: results.pop(TD_ERRORS)[: self._own_rows]} if TD_ERRORS in results else {}
            self.own.after_update(errors)

    def get_state(self) -> dict[str, Any]:
        return self.own.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.own.set_state(state)


class OfflineDataset(ExperienceDataset):
    """Minibatches of recorded steps. With no environment to step, the clock counts one step for each update."""

    def __init__(self, algorithm: Any, sampler: Any) -> None:
        super().__init__(algorithm)
        self.sampler, self._due = sampler, False
        self.apply_settings()

    def apply_settings(self) -> None:
        super().apply_settings()
        self.batch_size = self.algorithm.batch_size
        for reader in self.sampler.readers:
            reader.n_steps = self.algorithm.n_steps

    def change_discounts(self, gamma: float) -> None:
        for reader in self.sampler.readers:
            reader.buffer.change_discounts(gamma)

    @property
    def waiting(self) -> bool:
        return False

    def open(self) -> Any:
        return None

    def act(self) -> None:
        self.count(1)
        self._due = True
        self.algorithm.observe(None)

    def ready(self) -> bool:
        return self._due

    def take(self) -> Any:
        self._due = False
        return self.sampler.sample(self.batch_size, self.algorithm.rng)

    def get_state(self) -> dict[str, Any]:
        return {"due": self._due}

    def set_state(self, state: dict[str, Any]) -> None:
        self._due = state["due"]

    start = add = None  # type: ignore[assignment]


class Examples(NamedTuple):
    """B steps, [B, ...], or for a recurrent policy E whole episodes, [T, E, ...]."""

    obs: Observation
    action: Tensor
    weight: Tensor  # each step's share of the loss: 0 on padding
    memory: Tensor


class ExampleSampler:
    """Draws the recorded steps that a policy is to imitate."""

    readers = ()

    def __init__(self, buffer: ReplayBuffer, memory_size: int) -> None:
        self.buffer, self.memory_size = buffer, memory_size
        ends = np.flatnonzero(buffer.final) + 1
        self.lengths = np.diff(ends, prepend=0)
        self.starts = ends - self.lengths

    def sample(self, batch_size: int, rng: np.random.Generator) -> Examples:
        """A recurrent policy gets as many episodes as hold `batch_size` steps on average."""
        if not self.memory_size:
            return self._read(slots := rng.integers(self.buffer.size, size=batch_size), np.ones(len(slots), bool))
        return self.episodes(rng.integers(len(self.starts), size=max(round(batch_size / self.lengths.mean()), 1)))

    def episodes(self, chosen: np.ndarray) -> Examples:
        """Padded to a power of two, which keeps the number of shapes, and so of compiled graphs, small."""
        lengths = self.lengths[chosen]
        steps = np.arange(1 << (int(lengths.max()) - 1).bit_length())[:, None]
        return self._read(self.starts[chosen] + steps % lengths, steps < lengths)

    def _read(self, slots: np.ndarray, real: np.ndarray) -> Examples:
        obs = tuple(leaf.unflatten(0, slots.shape) for leaf in self.buffer.obs(slots.ravel()))
        action, weight = self.buffer.action[slots], (real / real.sum()).astype(np.float32)
        return Examples(
            obs, torch.from_numpy(action), torch.from_numpy(weight), torch.zeros(slots.shape[-1], self.memory_size)
        )
