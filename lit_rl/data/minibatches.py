"""Several passes over one rollout, in shuffled minibatches."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import B, Minibatch, Rollout, Stretch, batches_at_once, map_tensors, unstack
from lit_rl.functional.returns import rollout_advantage

ROWS_AT_ONCE = 2_048  # that go through the networks, which bounds the memory of their activations


class Appraiser(Protocol):
    rng: np.random.Generator
    num_envs: int
    memory_size: int
    n_steps: int | None
    gae_lambda: float
    batch_size: int
    n_epochs: int
    sequence_length: int
    target_kl: float | None

    def place(self, batch: B) -> B: ...
    def appraise(self, stretch: Stretch) -> tuple[Tensor, Tensor, Tensor]: ...


class MinibatchSampler:
    """Deals a rollout out in minibatches of one shape. The last of a pass is filled up with steps of no weight.

    For a policy with a memory, runs of `length` steps are shuffled. Otherwise single steps are.
    """

    def __init__(self, agent: Appraiser) -> None:
        self.agent = agent
        self._choose_shape()
        self.clear()

    def _choose_shape(self) -> None:
        agent, steps = self.agent, self.agent.n_steps or self.agent.batch_size
        self.length = min(agent.sequence_length, agent.batch_size, steps) if agent.memory_size else 1
        self.runs = min(agent.batch_size // self.length, math.ceil(steps / self.length) * agent.num_envs)

    def clear(self) -> None:
        self.rollout: Minibatch | None = None  # all its steps in a row, but `memory` only where a run starts
        self.rows = self.weights = np.zeros(0)  # of the minibatches still to come, [count, length, runs]
        self._gathered: deque[Minibatch] = deque()

    def __len__(self) -> int:
        return len(self.rows)

    def begin(self, rollout: Rollout, agree: Callable[[int], int], played: Tensor | None = None) -> None:
        """`agree` takes the number of minibatches that this rollout calls for, and gives the number to make.

        `played` holds the actions' log-probabilities, [T, N], unless the present weights chose them all.
        """
        self._choose_shape()
        real = rollout.weight.numpy() > 0
        steps, envs = real.shape
        first_rows = np.arange(real.size).reshape(real.shape)[:: self.length][real[:: self.length]]
        per_pass = math.ceil(len(first_rows) / self.runs)
        count = agree(self.agent.n_epochs * per_pass)
        firsts = np.full((math.ceil(count / per_pass), per_pass * self.runs), real.size)
        firsts[:, : len(first_rows)] = self.agent.rng.permuted(np.tile(first_rows, (len(firsts), 1)), axis=1)
        rows = firsts.reshape(-1, 1, self.runs)[:count] + envs * np.arange(self.length)[:, None]
        counted = (rows < steps * envs) & real.take(rows, mode="clip")
        self.weights = (counted / counted.sum((1, 2), keepdims=True)).astype(np.float32)
        self.rows = np.where(counted, rows, rows[:, :1, :1])
        self.rollout = self._prepare(self.agent.place(rollout), played)

    def appraise(self, stretch: Stretch) -> tuple[Tensor, ...]:
        """Each step's log-probability and value, and the memory at the start of each run, as acting would have them."""
        obs, action, memory, continues = self.agent.place(stretch)
        span = self.length if self.agent.memory_size else math.ceil(ROWS_AT_ONCE / action.shape[1])
        pieces = []
        with torch.autocast(action.device.type, enabled=False):  # Acting is in full precision.
            for at in (slice(start, start + span) for start in range(0, len(action), span)):
                seen, wipes = tuple(leaf[at] for leaf in obs), None if continues is None else continues[at]
                log_prob, value, after = self.agent.appraise(Stretch(seen, action[at], memory, wipes))
                pieces.append((log_prob, value, memory[None]))
                memory = after
        return tuple(map(torch.cat, zip(*pieces, strict=True)))

    def _prepare(self, rollout: Rollout, played: Tensor | None) -> Minibatch:
        # The observation after the last step is wanted for its value alone, so any action will do there.
        action = torch.cat([rollout.action, rollout.action[:1]])
        continues = rollout.continues if self.agent.memory_size else None
        log_prob, value, memory = self.appraise(Stretch(rollout.obs, action, rollout.memory, continues))
        if played is not None:
            log_prob[:-1] = played
        real = rollout.weight > 0
        advantage = rollout_advantage(rollout.reward, rollout.discount, value, real, self.agent.gae_lambda)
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
        if self.agent.memory_size:
            envs = self.agent.num_envs
            memory = rollout.memory[rows[:, 0] // (envs * self.length) * envs + rows[:, 0] % envs]
        else:
            rows, weights, memory = rows[:, 0], weights[:, 0], rollout.memory.new_zeros(len(rows), self.runs, 0)
        # `memory` has no row for each step, so something that has stands in for it.
        picked = map_tensors(lambda tensor: tensor[rows], rollout._replace(memory=rollout.value))
        self._gathered.extend(unstack(picked._replace(weight=weights, memory=memory)))

    def get_state(self) -> dict[str, Any]:
        if self.rollout is None or not len(self):
            return {}
        arrays = map_tensors(lambda tensor: tensor.numpy(force=True), self.rollout)
        return {"rollout": tuple(arrays), "rows": self.rows, "weights": self.weights}

    def set_state(self, state: dict[str, Any]) -> None:
        """A rollout that was dealt out by other settings is dropped."""
        self.clear()
        if state and state["rows"].shape[1:] == (self.length, self.runs):
            self.rollout = map_tensors(torch.tensor, Minibatch(*state["rollout"]))
            self.rows, self.weights = state["rows"].copy(), state["weights"].copy()
