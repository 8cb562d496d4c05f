"""The replay buffer."""

import math
from typing import Any

import numpy as np
import torch

from lit_rl.data.batches import Transitions
from lit_rl.data.collector import Step
from lit_rl.envs.actions import Actions
from lit_rl.envs.observations import Arrays, FrameStack, ObservationLayout, assign, select


class ReplayBuffer:
    """A preallocated ring of the latest transitions, which holds each frame once, in its own dtype.

    Step t of environment n lives in slot (t * num_envs + n) mod the ring's length, so a transition's next frame lies
    `num_envs` slots on. Only where an episode ended is it elsewhere: in a pool of final frames that grows as needed.
    Frame stacks are built when sampling.
    """

    def __init__(
        self, capacity: int, num_envs: int, layout: ObservationLayout, actions: Actions, stack: FrameStack
    ) -> None:
        self.num_envs, self.stack = num_envs, stack
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        # Spare slots hold the newest transitions' next frames, and the earlier frames of the oldest ones' stacks.
        self.slots = self.capacity + stack.size * num_envs
        self.frames = tuple(np.zeros((self.slots, *(leaf.shape or ())), leaf.dtype) for leaf in layout.leaves)
        self.action: np.ndarray = np.zeros((self.slots, *actions.shape), actions.dtype)
        self.reward = np.zeros(self.slots, np.float32)
        self.discount = np.zeros(self.slots, np.float32)
        self.history = np.zeros(self.slots, np.int32)  # how many frames of the same episode come before this one
        self.final = np.zeros(self.slots, np.int64)  # where the next frame is in the pool, or 0 if it is in the ring
        self.pool = select(self.frames, [0])  # its entry 0 is never used
        self.pool_used = 1
        self.cursor = 0  # the slot of the frame that environment 0 acts on next
        self.size = 0

    def __len__(self) -> int:
        return self.size

    def start(self, obs: Arrays) -> None:
        """Begin a new episode in every environment. Episodes under way end where they are, as if at a time limit."""
        here = np.arange(self.cursor, self.cursor + self.num_envs)
        if self.size:
            under_way = here[self.final[here - self.num_envs] == 0]
            self._keep_final(under_way - self.num_envs, select(self.frames, under_way))
        assign(self.frames, here, self.stack.newest(obs))
        self.history[here] = 0

    def add(self, step: Step) -> None:
        """Add the step that follows the last one added, or `start`."""
        first = self.cursor
        self.cursor = (first + self.num_envs) % self.slots
        here, after = slice(first, first + self.num_envs), slice(self.cursor, self.cursor + self.num_envs)
        self.action[here], self.reward[here], self.discount[here] = step.action, step.reward, step.discount
        self.final[here] = 0
        assign(self.frames, after, self.stack.newest(step.next_obs))
        if self.stack.size > 1:
            self.history[after] = np.minimum(self.history[here] + 1, self.stack.size - 1)
        if len(step.ended):
            self.history[self.cursor + step.ended] = 0
            self._keep_final(first + step.ended, self.stack.newest(step.final_obs))
        self.size = min(self.size + self.num_envs, self.capacity)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        """Uniformly, with replacement."""
        return self.gather((rng.random(batch_size) * self.size).astype(np.int64))  # a third of `rng.integers`' time

    def gather(self, positions: np.ndarray) -> Transitions:
        """The transitions at the given positions, counted from the oldest."""
        # Slots may be negative here, which `take` counts from the ring's end.
        slots = positions + (self.cursor - self.size)
        following = slots + self.num_envs
        next_frames = tuple([frames.take(following, 0) for frames in self.frames])
        final = self.final.take(slots)
        ended = final.nonzero()[0]
        if len(ended):
            assign(next_frames, ended, select(self.pool, final[ended]))
        stacks = slots
        if self.stack.size > 1:
            back = np.minimum(np.arange(self.stack.size)[::-1], self.history.take(slots)[:, None])
            stacks = slots[:, None] - back * self.num_envs
        obs = tuple([frames.take(stacks, 0) for frames in self.frames])
        return Transitions(
            tuple(map(torch.from_numpy, obs)),
            torch.from_numpy(self.action.take(slots, 0)),
            torch.from_numpy(self.reward.take(slots)),
            torch.from_numpy(self.discount.take(slots)),
            tuple(map(torch.from_numpy, self.stack.push(obs, next_frames))),
        )

    def _keep_final(self, slots: np.ndarray, frames: Arrays) -> None:
        if self.pool_used + len(slots) > len(self.pool[0]):
            # Drop the frames whose transitions have been overwritten, and leave as much room again as is in use.
            owners = self.final.nonzero()[0]
            kept, self.pool_used = select(self.pool, self.final[owners]), 1 + len(owners)
            room = 2 * (self.pool_used + len(slots))
            self.pool = tuple(np.zeros((room, *leaf.shape[1:]), leaf.dtype) for leaf in kept)
            self.final[owners] = np.arange(1, self.pool_used)
            assign(self.pool, slice(1, self.pool_used), kept)
        entries = np.arange(self.pool_used, self.pool_used + len(slots))
        assign(self.pool, entries, frames)
        self.final[slots] = entries
        self.pool_used += len(slots)

    def _rings(self) -> dict[str, np.ndarray]:
        rings = {name: getattr(self, name) for name in ("action", "reward", "discount", "history", "final")}
        return rings | {f"frames.{index}": frames for index, frames in enumerate(self.frames)}

    def state_dict(self) -> dict[str, Any]:
        """Views of the slots in use. Each ring comes as two pieces that together run from oldest to newest."""
        end = self.cursor + self.num_envs
        begin = end - self.size - self.stack.size * self.num_envs
        pieces = slice(self.slots + min(begin, 0), self.slots), slice(max(begin, 0), end)
        return {
            "size": self.size,
            "rings": {name: [torch.from_numpy(ring[p]) for p in pieces] for name, ring in self._rings().items()},
            "pool": [torch.from_numpy(leaf[: self.pool_used]) for leaf in self.pool],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The saved buffer may have had another capacity. The newest transitions that fit are kept."""
        self.size = min(state["size"], self.capacity)
        used = self.size + self.stack.size * self.num_envs
        self.final[used:] = 0
        for name, ring in self._rings().items():
            ring[:used] = torch.cat(state["rings"][name])[-used:].numpy()
        self.cursor = used - self.num_envs
        self.pool = tuple(leaf.numpy().copy() for leaf in state["pool"])
        self.pool_used = len(self.pool[0])
