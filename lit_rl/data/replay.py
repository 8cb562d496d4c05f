"""The storage of a replay buffer. What is drawn from it, and how, is up to `samplers.py` and `readers.py`."""

import copy
import math
from concurrent.futures import Future, wait
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lit_rl.data.collector import Step
from lit_rl.envs.actions import Actions
from lit_rl.envs.spaces.observations import Arrays, FrameStack, ObservationLayout, assign, select
from lit_rl.nn.preprocess import Observation

COPIED_BYTES = 2**25  # `get_state` copies at least this much of the buffer, and returns views of the rest.
LARGE_BYTES = 2**10  # Frames count as large if a slot takes more than this.
IDLE = -2  # in `final`, for a slot that holds no transition


def slot_bytes(layout: ObservationLayout, actions: Actions) -> int:
    """The size of one transition, apart from final frames and priorities. Its five scalars take 21 bytes."""
    return sum(leaf.nbytes for leaf in layout.allocate(1)) + np.zeros(actions.shape, actions.dtype).nbytes + 21


class ReplayBuffer:
    """A preallocated ring buffer of the latest steps, which stores each frame once, in its own dtype.

    Step t of environment n is in slot (t * num_envs + n) mod `slots`, so its next frame is `num_envs` slots later.
    Only an episode's final frame is elsewhere, in a pool that grows as needed. A large terminal frame is not kept,
    since its discount is 0: the frame before it is returned instead. Frame stacks are built when they are read.

    The steps are in the slots from `cursor - size` up to `cursor`. A negative slot counts from the end of the ring.

    Attributes:
        cursor: The slot of the frame that environment 0 acts on next.
        added: How many transitions `add` has been given.
        history: How many frames of the same episode come before each slot's, up to what a stack needs.
        final: Where each slot's next frame is: 0 in the ring, -1 nowhere, or else at that index of the pool. So it is
            nonzero exactly where an episode ended.
        has_idle: Whether any slot has been `IDLE`. A sampler must never draw those.
        off_policy: Whether exploration replaced each slot's action, so that no earlier step's return may include it.
        saving: A background save that is still reading the views that `get_state` returned.
    """

    def __init__(
        self, capacity: int, num_envs: int, layout: ObservationLayout, actions: Actions, stack: FrameStack
    ) -> None:
        self.num_envs, self.stack = num_envs, stack
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        # Spare slots hold the newest transitions' next frames, and the earlier frames of the oldest ones' stacks.
        self.slots = self.capacity + stack.size * num_envs
        self.frames = layout.allocate(self.slots)
        self.action: np.ndarray = np.zeros((self.slots, *actions.shape), actions.dtype)
        self.reward, self.discount = np.zeros(self.slots, np.float32), np.zeros(self.slots, np.float32)
        self.history, self.final = np.zeros(self.slots, np.int32), np.zeros(self.slots, np.int64)
        self.off_policy = np.zeros(self.slots, bool)
        self.pool, self.pool_used = layout.allocate(1), 1  # Its entry 0 is never used.
        self.cursor = self.size = self.added = 0
        self.has_idle = False
        self.copied_slots = max(self.slots // 32, COPIED_BYTES // slot_bytes(layout, actions))
        self.large_frames = slot_bytes(layout, actions) > LARGE_BYTES
        self.saving: Future[None] | None = None
        self._room = 0  # how many slots `add` may fill before it would overwrite what is being saved
        self.on_device: DeviceFrames | None = None

    def __len__(self) -> int:
        return self.size

    def use_device(self, device: torch.device | None) -> None:
        """Keep a copy of large frames on a GPU that has room."""
        self.on_device = None
        if device is not None and device.type == "cuda" and self.large_frames:
            fits = sum(leaf.nbytes for leaf in self.frames) < torch.cuda.mem_get_info(device)[0] // 2
            self.on_device = DeviceFrames(self.frames, device) if fits else None

    def _write(self, slots: slice, obs: Arrays) -> None:
        assign(self.frames, slots, self.stack.newest(obs))
        if self.on_device is not None:
            self.on_device.refresh(slots)

    def start(self, obs: Arrays) -> None:
        """Begin a new episode in every environment. Episodes under way end where they are, as if at a time limit."""
        here = np.arange(self.cursor, self.cursor + self.num_envs)
        if self.size:
            under_way = here[self.final[here - self.num_envs] == 0]
            self._keep_final(under_way - self.num_envs, select(self.frames, under_way))
        self._write(slice(self.cursor, self.cursor + self.num_envs), obs)
        self.history[here] = 0

    def mark_off_policy(self, replaced: np.ndarray | bool) -> None:
        """Say in which environments the step that is about to be taken is off the policy."""
        self.off_policy[self.cursor : self.cursor + self.num_envs] = replaced

    def add(self, step: Step) -> None:
        """Add the step that follows the last one added, or `start`."""
        if self.saving is not None:
            self._room -= self.num_envs
            if self._room < 0:
                self._wait_for_save()
        first = self.cursor
        self.cursor = (first + self.num_envs) % self.slots
        here, after = slice(first, first + self.num_envs), slice(self.cursor, self.cursor + self.num_envs)
        self.action[here], self.reward[here], self.discount[here] = step.action, step.reward, step.discount
        self.final[here] = 0
        self._write(after, step.next_obs)
        if self.stack.size > 1:
            self.history[after] = np.minimum(self.history[here] + 1, self.stack.size - 1)
        if len(step.ended):
            self.history[self.cursor + step.ended] = 0
            self.final[first + step.ended] = -1
            kept = step.discount[step.ended].nonzero()[0] if self.large_frames else step.real_endings
            self._keep_final(first + step.ended[kept], select(self.stack.newest(step.final_obs), kept))
            if len(step.idle):
                self.final[first + step.idle], self.has_idle = IDLE, True
        self.size = min(self.size + self.num_envs, self.capacity)
        self.added += self.num_envs

    def add_episode(self, frames: Arrays, action: np.ndarray, reward: np.ndarray, discount: np.ndarray) -> None:
        """Add a whole episode to a buffer of one environment that has room for it. `frames` has one more row."""
        here = slice(self.cursor, self.cursor + len(reward))
        assign(self.frames, here, select(frames, slice(-1)))
        self.action[here], self.reward[here], self.discount[here] = action, reward, discount
        self.history[here] = np.minimum(np.arange(len(reward)), self.stack.size - 1)
        self._keep_final(np.array([here.stop - 1]), select(frames, slice(-1, None)))
        self.cursor = self.size = self.added = here.stop

    def change_discounts(self, gamma: float) -> None:
        self.discount[self.discount > 0] = gamma

    def obs(self, slots: np.ndarray) -> Observation:
        """The observations on which the steps in these slots were taken."""
        frames = self._take(slots if self.stack.size == 1 else self._stacks(slots, 0))
        return frames if self.on_device else tuple(map(torch.from_numpy, frames))

    def next_obs(self, slots: np.ndarray) -> Observation:
        """The observations that those steps led to."""
        stacks = slots + self.num_envs if self.stack.size == 1 else self._stacks(slots, 1)
        final = self.final.take(slots)
        if self.large_frames:
            assign(self.stack.newest((stacks,)), final < 0, (slots[final < 0],))
            final = np.maximum(final, 0)
        frames = self._take(stacks)
        ended: Any = final.nonzero()[0]
        if len(ended):
            final_frames: Any = select(self.pool, final[ended])
            if self.on_device is not None:
                ended, *final_frames = map(self.on_device.send, (ended, *final_frames))
            assign(self.stack.newest(frames), ended, final_frames)
        return frames if self.on_device else tuple(map(torch.from_numpy, frames))

    def _stacks(self, slots: np.ndarray, later: int) -> np.ndarray:
        """The slots of the frames that make up the observation `later` steps, 0 or 1, after each of `slots`."""
        back = np.minimum(np.arange(self.stack.size)[::-1] - later, self.history.take(slots)[:, None])
        return slots[:, None] - back * self.num_envs

    def _take(self, slots: np.ndarray) -> tuple[Any, ...]:
        return self.on_device.take(slots) if self.on_device else tuple([leaf.take(slots, 0) for leaf in self.frames])

    def _keep_final(self, slots: np.ndarray, frames: Arrays) -> None:
        if self.pool_used + len(slots) > len(self.pool[0]):
            # Drop the frames whose transitions have been overwritten, and leave half as much room again as is in use.
            owners = (self.final > 0).nonzero()[0]
            old, entries, self.pool_used = self.pool, self.final[owners], 1 + len(owners)
            room = 3 * (self.pool_used + len(slots)) // 2 + self.slots // 256
            self.pool = tuple(np.zeros((room, *leaf.shape[1:]), leaf.dtype) for leaf in old)
            self.final[owners] = np.arange(1, self.pool_used)
            for leaf, new in zip(old, self.pool, strict=True):
                leaf.take(entries, 0, out=new[1 : self.pool_used], mode="clip")  # This mode needs no temporary copy.
        entries = np.arange(self.pool_used, self.pool_used + len(slots))
        assign(self.pool, entries, frames)
        self.final[slots] = entries
        self.pool_used += len(slots)

    def _rings(self) -> dict[str, np.ndarray]:
        names = ("action", "reward", "discount", "history", "final", "off_policy")
        rings = {name: getattr(self, name) for name in names}
        return rings | {f"frames.{index}": frames for index, frames in enumerate(self.frames)}

    def _wait_for_save(self) -> None:
        if self.saving is not None:
            wait([self.saving])
        self.saving = None

    def _pieces(self, ring: np.ndarray, begin: int, end: int) -> list[np.ndarray]:
        """Views of the slots from `begin` up to `end`, either of which may be negative."""
        return [ring[self.slots + min(begin, 0) : self.slots + min(end, 0)], ring[max(begin, 0) : max(end, 0)]]

    def get_state(self, **extra: np.ndarray) -> dict[str, Any]:
        """Each array as pieces that run from oldest to newest. `extra` has a sampler's arrays, with a row per slot.

        Most frames are returned as views, to save memory. The oldest are copied, so that a background save has time to
        write the views before `add` overwrites them.
        """
        self._wait_for_save()
        begin, end = self.cursor - self.size - (self.stack.size - 1) * self.num_envs, self.cursor + self.num_envs
        middle = min(begin + self.copied_slots, self.cursor)
        self._room = self.slots - (end - middle)
        rings = {}
        for name, ring in (self._rings() | extra).items():
            oldest, most, newest = (self._pieces(ring, *span) for span in pairwise([begin, middle, self.cursor, end]))
            most = most if name.startswith("frames") else copy.deepcopy(most)
            rings[name] = [piece for piece in (*copy.deepcopy(oldest), *most, *copy.deepcopy(newest)) if len(piece)]
        pool = select(self.pool, slice(self.pool_used))  # Entries are only ever added to it.
        return {"size": self.size, "cursor": self.cursor, "rings": rings, "pool": pool}

    def set_state(self, state: dict[str, Any], **extra: np.ndarray) -> None:
        """The saved buffer may have had another capacity. The newest transitions that fit are kept."""
        self.size, self.cursor = min(state["size"], self.capacity), state["cursor"] % self.slots
        self.final[:] = 0
        for name, ring in (self._rings() | extra).items():
            end = self.cursor + self.num_envs
            left = self.size + self.stack.size * self.num_envs
            for piece in reversed(state["rings"].get(name, [])):
                piece = piece[max(len(piece) - left, 0) :]
                ring[np.arange(end - len(piece), end)] = piece
                end, left = end - len(piece), left - len(piece)
        self.pool = tuple(leaf.copy() for leaf in state["pool"])
        self.pool_used, self.has_idle = len(self.pool[0]), bool((self.final == IDLE).any())


class DeviceFrames:
    """A copy of the frames on a GPU, so that each is transferred only once. No method waits for the device."""

    def __init__(self, frames: Arrays, device: torch.device) -> None:
        self.frames, self.device = frames, device
        self.copies = [torch.from_numpy(leaf).to(device) for leaf in frames]

    def send(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def refresh(self, slots: slice) -> None:
        for on_device, leaf in zip(self.copies, self.frames, strict=True):
            on_device[slots].copy_(torch.from_numpy(leaf[slots]), non_blocking=True)

    def take(self, slots: np.ndarray) -> tuple[Any, ...]:
        at = self.send(slots)
        return tuple(leaf[at] for leaf in self.copies)
