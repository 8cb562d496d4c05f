"""Several passes over one rollout, in shuffled minibatches."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Minibatch, Rollout, Segment, batches_at_once, map_tensors, unstack
from lit_rl.functional.returns import rollout_advantage

ROWS_AT_ONCE = 2_048  # steps in one forward pass, which bounds the memory for activations


class MinibatchSampler:
    """Shuffles a rollout and splits it into minibatches of one shape. The last of a pass is padded with zero weights.

    A minibatch has `sequences` sequences of `length` steps. The length is 1 unless the policy is recurrent.
    """

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm
        self._choose_shape()
        self.clear()

    def _choose_shape(self) -> None:
        algorithm, steps = self.algorithm, self.algorithm.n_steps or self.algorithm.batch_size
        self.length = min(algorithm.sequence_length, algorithm.batch_size, steps) if algorithm.memory_size else 1
        self.sequences = min(algorithm.batch_size // self.length, math.ceil(steps / self.length) * algorithm.num_envs)

    def clear(self) -> None:
        self.rollout: Minibatch | None = None  # flattened, with `memory` only for the start of each sequence
        self.rows = self.weights = np.zeros(0)  # of the minibatches still to come, [count, length, sequences]
        self._gathered: deque[Minibatch] = deque()

    def __len__(self) -> int:
        return len(self.rows)

    def begin(self, rollout: Rollout, agree: Callable[[int], int], played: Tensor | None = None) -> None:
        """Plan all passes over a new rollout.

        Args:
            agree: Takes the number of minibatches that this rollout needs, and returns the number that all ranks make.
            played: The actions' log-probabilities, [T, N], unless the present weights chose them all.
        """
        self._choose_shape()
        real = rollout.weight.numpy() > 0
        steps, envs = real.shape
        used = np.logical_or.reduceat(real, np.arange(0, steps, self.length))  # the sequences that have a real step
        used[0, 0] |= not used.any()  # Other ranks may have real steps, and all make the same updates.
        first_rows = np.arange(real.size).reshape(real.shape)[:: self.length][used]
        per_pass = math.ceil(len(first_rows) / self.sequences)
        count = agree(self.algorithm.n_epochs * per_pass)
        firsts = np.full((math.ceil(count / per_pass), per_pass * self.sequences), real.size)
        firsts[:, : len(first_rows)] = self.algorithm.rng.permuted(np.tile(first_rows, (len(firsts), 1)), axis=1)
        rows = firsts.reshape(-1, 1, self.sequences)[:count] + envs * np.arange(self.length)[:, None]
        counted = (rows < steps * envs) & real.take(rows, mode="clip")
        self.weights = (counted / np.maximum(counted.sum((1, 2), keepdims=True), 1)).astype(np.float32)
        self.rows = np.where(counted, rows, rows[:, :1, :1])
        self.rollout = self._prepare(self.algorithm.place(rollout), played)

    def evaluate_actions(self, segment: Segment) -> tuple[Tensor, ...]:
        """Each step's log-probability and value, and the memory at the start of each sequence, as in acting."""
        obs, action, memory, continues = self.algorithm.place(segment)
        span = self.length if self.algorithm.memory_size else math.ceil(ROWS_AT_ONCE / action.shape[1])
        pieces = []
        with torch.autocast(action.device.type, enabled=False):  # Acting is in full precision.
            for at in (slice(start, start + span) for start in range(0, len(action), span)):
                seen, keep = tuple(leaf[at] for leaf in obs), None if continues is None else continues[at]
                log_prob, value, after = self.algorithm.evaluate_actions(Segment(seen, action[at], memory, keep))
                pieces.append((log_prob, value, memory[None]))
                memory = after
        return tuple(map(torch.cat, zip(*pieces, strict=True)))

    def _prepare(self, rollout: Rollout, played: Tensor | None) -> Minibatch:
        # The observation after the last step is wanted for its value alone, so any action will do there.
        action = torch.cat([rollout.action, rollout.action[:1]])
        continues = rollout.continues if self.algorithm.memory_size else None
        log_prob, value, memory = self.evaluate_actions(Segment(rollout.obs, action, rollout.memory, continues))
        if played is not None:
            log_prob[:-1] = played
        real = rollout.weight > 0
        advantage = rollout_advantage(rollout.reward, rollout.discount, value, real, self.algorithm.gae_lambda)
        whole = Minibatch(rollout.obs, action, log_prob, value, advantage, rollout.weight, memory, continues)
        return map_tensors(lambda tensor: tensor.flatten(0, 1), whole)

    def take(self) -> Minibatch:
        if not self._gathered:
            self._gather()
        self.rows, self.weights = self.rows[1:], self.weights[1:]
        return self._gathered.popleft()

    def _gather(self) -> None:
        rollout = self.rollout
        assert rollout is not None
        count = batches_at_once(self.rows[0].size * sum(leaf[0].nbytes for leaf in rollout.obs))
        rows = torch.from_numpy(self.rows[:count]).to(rollout.value.device, non_blocking=True)
        weights = torch.from_numpy(self.weights[:count]).to(rollout.value.device, non_blocking=True)
        if self.algorithm.memory_size:
            envs = self.algorithm.num_envs
            memory = rollout.memory[rows[:, 0] // (envs * self.length) * envs + rows[:, 0] % envs]
        else:
            rows, weights, memory = rows[:, 0], weights[:, 0], rollout.memory.new_zeros(len(rows), self.sequences, 0)
        # `memory` has no row for each step, so `value` takes its place while the rows are picked.
        picked = map_tensors(lambda tensor: tensor[rows], rollout._replace(memory=rollout.value))
        self._gathered.extend(unstack(picked._replace(weight=weights, memory=memory)))

    def get_state(self) -> dict[str, Any]:
        if self.rollout is None or not len(self):
            return {}
        arrays = map_tensors(lambda tensor: tensor.numpy(force=True), self.rollout)
        return {"rollout": tuple(arrays), "rows": self.rows, "weights": self.weights}

    def set_state(self, state: dict[str, Any]) -> None:
        """A rollout whose minibatches have another shape, because settings have changed, is dropped."""
        self.clear()
        if state and state["rows"].shape[1:] == (self.length, self.sequences):
            self.rollout = map_tensors(torch.tensor, Minibatch(*state["rollout"]))
            self.rows, self.weights = state["rows"].copy(), state["weights"].copy()
