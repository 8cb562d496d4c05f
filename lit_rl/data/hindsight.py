"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from typing import Any

import numpy as np
import torch

from lit_rl.data.batches import Transitions
from lit_rl.data.readers import NStepReader
from lit_rl.data.samplers import Sampler
from lit_rl.envs.goals import REWARD, TERMINATED, goal_leaves
from lit_rl.utils.errors import ConfigError, blamed_on_settings

STRATEGIES = ("future", "final", "episode")
UNDER_WAY = 2**30  # the steps that are left of an episode that has not ended


class EpisodeBounds:
    """For each slot of a buffer, how many steps of its episode come before it and after it."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self._before, self._after = np.zeros((2, buffer.slots), np.int32)
        self._added: int | None = None  # the buffer's `added` at the latest update

    def around(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only steps that are in the buffer are counted."""
        self._update()
        buffer, slots = self.buffer, positions + (self.buffer.cursor - self.buffer.size)
        older, newer = positions // buffer.num_envs, (buffer.size - 1 - positions) // buffer.num_envs
        return np.minimum(self._before.take(slots), older), np.minimum(self._after.take(slots), newer)

    def forget(self) -> None:
        self._added = None

    def _update(self) -> None:
        buffer, envs = self.buffer, self.buffer.num_envs
        if self._added == buffer.added:
            return
        held = buffer.size // envs
        count = held if self._added is None else min((buffer.added - self._added) // envs + 1, held)
        self._added, slots = buffer.added, self._latest(count)
        if count < held and not buffer.final.take(slots).any():
            self._before[slots], self._after[slots] = self._before[slots[0]] + np.arange(count)[:, None], UNDER_WAY
            return
        # Go back to the start of the oldest episode that was under way.
        slots = self._latest(count := min(count + int(self._before[slots[0]].max()), held))
        rows, ends = np.arange(count)[:, None], buffer.final.take(slots) != 0
        starts = np.maximum.accumulate(np.where(np.roll(ends, 1, 0) & (rows > 0), rows, -UNDER_WAY))
        self._before[slots] = rows - np.maximum(starts, -self._before[slots[0]] * (count < held))
        self._after[slots] = np.minimum.accumulate(np.where(ends, rows, UNDER_WAY)[::-1])[::-1] - rows

    def _latest(self, count: int) -> np.ndarray:
        """The slots of the latest steps, [count, N]."""
        return np.arange(self.buffer.cursor - count * self.buffer.num_envs, self.buffer.cursor).reshape(count, -1)


class HindsightSampler(Sampler):
    """In most transitions of a minibatch, replaces the goal by one that the same episode achieved.

    Only the part of a reward or of a termination that depends on the goal changes, so a crash stays a crash.

    Args:
        algorithm: Gives the settings, and the environment's methods.
    """

    adaptive = True  # Goals are drawn as a minibatch is read, so it cannot be read ahead.

    def __init__(self, reader: NStepReader, algorithm: Any) -> None:
        super().__init__(reader)
        self.algorithm, self.bounds = algorithm, EpisodeBounds(self.buffer)
        self.achieved, self.desired = goal_leaves(algorithm.layout)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        buffer, goals = self.buffer, self.algorithm.n_sampled_goal
        batch = self.reader.read(positions := self.draw(batch_size, rng))
        count = max(round(batch_size * goals / (goals + 1)), 1)
        slots = positions[:count] + (buffer.cursor - buffer.size)
        later = buffer.next_obs(slots + self._offsets(positions[:count], rng) * buffer.num_envs)
        next_obs = [leaf.numpy()[:count] for leaf in batch.next_obs]
        goal, reached, wanted, wanted_before = buffer.stack.newest(
            (
                later[self.achieved].numpy(),
                next_obs[self.achieved],
                next_obs[self.desired],
                batch.obs[self.desired].numpy()[:count],
            )
        )
        # Where the goal changes within a step, nothing says which one was paid for, so only the new goal counts.
        steady = (wanted == wanted_before).reshape(count, -1).all(1)
        # Each method is asked once, about the new goals and then about the real ones.
        pairs = np.concatenate([reached, reached]), np.concatenate([goal, wanted])
        new, real = self._ask(REWARD, *pairs)
        reward = (steady * (buffer.reward.take(slots) - real) + new).astype(np.float32)
        discount = batch.discount.numpy()[:count]
        if TERMINATED in self.algorithm.make_env.goal_methods:
            new, real = self._ask(TERMINATED, *pairs).astype(bool)
            discount[:] = self.algorithm.gamma * ~(new | ((discount == 0) & ~real))
        batch.reward[:count] = torch.from_numpy(self.reader.scale_reward(reward, discount))
        for obs in (batch.obs, batch.next_obs):
            obs[self.desired].numpy()[:count] = goal if buffer.stack.size == 1 else goal[:, None]
        return batch

    def _offsets(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """How many steps after each of these the new goal was achieved."""
        (before, after), strategy = self.bounds.around(positions), self.algorithm.goal_selection_strategy
        if strategy == "final":
            return after
        first = -before if strategy == "episode" else 0
        return first + (rng.random(len(after)) * (after - first + 1)).astype(np.int64)

    def _ask(self, method: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """A method's results, [2, B]. Replay keeps no `info`, so each transition gets an empty one."""
        result = self._call(method, achieved, desired, np.full(len(achieved), {}))
        if result.size != len(achieved) and (method == REWARD or result.any() or self._can_terminate(achieved[0])):
            raise ConfigError(
                f"For her, {method} must give a value for each of a batch of goals, but gave {result!r:.80}."
            )
        return np.resize(result, len(achieved)).reshape(2, -1)

    def _can_terminate(self, goal: np.ndarray) -> bool:
        """One False for a whole batch means never, unless a goal that is met gets another answer."""
        return bool(self._call(TERMINATED, goal, goal, {}).any())

    def _call(self, method: str, *arguments: Any) -> np.ndarray:
        with blamed_on_settings(f"For her, {method} must take batches of goals, and need nothing from info"):
            return np.asarray(self.algorithm.envs.call(method, *arguments, indices=[0])[0])

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.bounds.forget()
