"""The replay buffer."""

import copy
import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Transitions
from lit_rl.data.collector import Step
from lit_rl.data.device_frames import DeviceFrames
from lit_rl.data.priorities import SumTree
from lit_rl.envs.actions import Actions
from lit_rl.envs.spaces.observations import Arrays, FrameStack, ObservationLayout, assign, select
from lit_rl.functional.schedules import linear

LEAST_ERROR = 1e-6  # added to each TD error, so that every transition can be drawn
COPIED_BYTES = 2**25  # `get_state` copies at least so much of the ring, and gives views of the rest
LARGE_BYTES = 2**10  # in one slot, above which frames count as large


def slot_bytes(layout: ObservationLayout, actions: Actions) -> int:
    """What one transition takes, apart from final frames and priorities. The rings of scalars take 20 bytes."""
    return sum(leaf.nbytes for leaf in layout.allocate(1)) + np.zeros(actions.shape, actions.dtype).nbytes + 20


class ReplayBuffer:
    """A preallocated ring of the latest transitions, which holds each frame once, in its own dtype.

    Step t of environment n lives in slot (t * num_envs + n) mod the ring's length, so a transition's next frame lies
    `num_envs` slots on. Only where an episode ended is it elsewhere: in a pool of final frames that grows as needed.
    A large frame on which an episode terminated is not kept, since it has no value: the one before stands in for it.
    Frame stacks and n-step returns are built when sampling, and rewards are scaled then.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        layout: ObservationLayout,
        actions: Actions,
        stack: FrameStack,
        n_steps: int = 1,
        scale_reward: Callable[[Tensor], Tensor] = lambda reward: reward,
    ) -> None:
        self.num_envs, self.stack, self.n_steps, self.scale_reward = num_envs, stack, n_steps, scale_reward
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        # Spare slots hold the newest transitions' next frames, and the earlier frames of the oldest ones' stacks.
        self.slots = self.capacity + stack.size * num_envs
        self.frames = layout.allocate(self.slots)
        self.action: np.ndarray = np.zeros((self.slots, *actions.shape), actions.dtype)
        self.reward = np.zeros(self.slots, np.float32)
        self.discount = np.zeros(self.slots, np.float32)
        self.history = np.zeros(self.slots, np.int32)  # how many frames of the same episode come before this one
        self.final = np.zeros(self.slots, np.int64)  # where the next frame is in the pool; 0 in the ring; -1 not kept
        self.pool = layout.allocate(1)  # its entry 0 is never used
        self.pool_used = 1
        self.cursor = 0  # the slot of the frame that environment 0 acts on next
        self.size = 0
        self.copied = max(self.slots // 32, COPIED_BYTES // slot_bytes(layout, actions))  # slots, by `get_state`
        self.large_frames = slot_bytes(layout, actions) > LARGE_BYTES
        self.reader: Future[None] | None = None  # whoever is writing out the views that `get_state` gave
        self._room = 0  # how many slots `add` may fill before it reaches those views
        self.on_device: DeviceFrames | None = None

    def __len__(self) -> int:
        return self.size

    def use_device(self, device: torch.device | None) -> None:
        """Keep a copy of large frames on a GPU that has room."""
        if device is None or device.type != "cuda" or not self.large_frames:
            self.on_device = None
        else:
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

    def add(self, step: Step) -> None:
        """Add the step that follows the last one added, or `start`."""
        if self.reader is not None:
            self._room -= self.num_envs
            if self._room < 0:
                self._wait_for_reader()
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
            kept = step.discount[step.ended].nonzero()[0] if self.large_frames else slice(None)
            self._keep_final(first + step.ended[kept], select(self.stack.newest(step.final_obs), kept))
        self.size = min(self.size + self.num_envs, self.capacity)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        return self.gather(self.draw(batch_size, rng))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Positions, uniformly and with replacement."""
        return (rng.random(count) * self.size).astype(np.int64)  # a third of `rng.integers`' time

    def gather(self, positions: np.ndarray) -> Transitions:
        """The transitions at the given positions, counted from the oldest."""
        # Slots may be negative here, which `take` counts from the ring's end.
        slots = last = positions + (self.cursor - self.size)
        if self.n_steps == 1:
            reward, discount = self.scale_reward(torch.from_numpy(self.reward.take(slots))), self.discount.take(slots)
        else:
            reward, discount, last = self._look_ahead(slots)
        return Transitions(
            self._tensors(self._take(self._stack_of(slots, 0))),
            torch.from_numpy(self.action.take(slots, 0)),
            reward,
            torch.from_numpy(discount),
            self._tensors(self._obs_after(last)),
        )

    def _look_ahead(self, slots: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Each window's return, its discount and its last slot. It stops at an episode's end and at the newest step."""
        ahead = np.arange(self.n_steps)
        window = slots[:, None] + ahead * self.num_envs
        stops = (self.final.take(window, mode="wrap") != 0) | (window >= self.cursor - self.num_envs)
        stops[:, -1] = True
        last = stops.argmax(1)
        discounts = self.discount.take(window, mode="wrap").cumprod(1)
        rewards = self.scale_reward(torch.from_numpy(self.reward.take(window, mode="wrap"))).numpy()
        rewards *= ahead <= last[:, None]
        rewards[:, 1:] *= discounts[:, :-1]
        return torch.from_numpy(rewards.sum(1)), discounts[np.arange(len(slots)), last], slots + last * self.num_envs

    def _stack_of(self, slots: np.ndarray, later: int) -> np.ndarray:
        """The slots of the frames that make up the observation `later` steps, 0 or 1, after each of `slots`."""
        if self.stack.size == 1:
            return slots + self.num_envs if later else slots
        back = np.minimum(np.arange(self.stack.size)[::-1] - later, self.history.take(slots)[:, None])
        return slots[:, None] - back * self.num_envs

    def _take(self, slots: np.ndarray) -> tuple[Any, ...]:
        return self.on_device.take(slots) if self.on_device else tuple([leaf.take(slots, 0) for leaf in self.frames])

    def _tensors(self, obs: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return obs if self.on_device else tuple(map(torch.from_numpy, obs))

    def _obs_after(self, slots: np.ndarray) -> tuple[Any, ...]:
        stacks, final = self._stack_of(slots, 1), self.final.take(slots)
        if self.large_frames:
            assign(self.stack.newest((stacks,)), final < 0, (slots[final < 0],))
            final = np.maximum(final, 0)
        obs = self._take(stacks)
        ended: Any = final.nonzero()[0]
        if len(ended):
            frames: Any = select(self.pool, final[ended])
            if self.on_device is not None:
                ended, *frames = map(self.on_device.send, (ended, *frames))
            assign(self.stack.newest(obs), ended, frames)
        return obs

    def _keep_final(self, slots: np.ndarray, frames: Arrays) -> None:
        if self.pool_used + len(slots) > len(self.pool[0]):
            # Drop the frames whose transitions have been overwritten, and leave half as much room again as is in use.
            owners = (self.final > 0).nonzero()[0]
            old, entries, self.pool_used = self.pool, self.final[owners], 1 + len(owners)
            room = 3 * (self.pool_used + len(slots)) // 2 + self.slots // 256
            self.pool = tuple(np.zeros((room, *leaf.shape[1:]), leaf.dtype) for leaf in old)
            self.final[owners] = np.arange(1, self.pool_used)
            for leaf, new in zip(old, self.pool, strict=True):
                leaf.take(entries, 0, out=new[1 : self.pool_used], mode="clip")  # which needs no buffer
        entries = np.arange(self.pool_used, self.pool_used + len(slots))
        assign(self.pool, entries, frames)
        self.final[slots] = entries
        self.pool_used += len(slots)

    def _rings(self) -> dict[str, np.ndarray]:
        rings = {name: getattr(self, name) for name in ("action", "reward", "discount", "history", "final")}
        return rings | {f"frames.{index}": frames for index, frames in enumerate(self.frames)}

    def _wait_for_reader(self) -> None:
        if self.reader is not None:
            wait([self.reader])
        self.reader = None

    def _pieces(self, ring: np.ndarray, begin: int, end: int) -> list[np.ndarray]:
        """Views of the slots from `begin` up to `end`, either of which may be negative."""
        return [ring[self.slots + min(begin, 0) : self.slots + min(end, 0)], ring[max(begin, 0) : max(end, 0)]]

    def get_state(self) -> dict[str, Any]:
        """Each ring as pieces that together run from oldest to newest.

        Most frames come as views, to spare memory. The oldest are copied, so that a `reader` has time to write the
        views out before `add` reaches them.
        """
        self._wait_for_reader()
        begin, end = self.cursor - self.size - (self.stack.size - 1) * self.num_envs, self.cursor + self.num_envs
        middle = min(begin + self.copied, self.cursor)
        self._room = self.slots - (end - middle)
        rings = {}
        for name, ring in self._rings().items():
            oldest, most, newest = (self._pieces(ring, *span) for span in pairwise([begin, middle, self.cursor, end]))
            most = most if name.startswith("frames") else copy.deepcopy(most)
            rings[name] = [piece for piece in (*copy.deepcopy(oldest), *most, *copy.deepcopy(newest)) if len(piece)]
        pool = select(self.pool, slice(self.pool_used))  # Entries are only ever added to it.
        return {"size": self.size, "cursor": self.cursor, "rings": rings, "pool": pool}

    def set_state(self, state: dict[str, Any]) -> None:
        """The saved buffer may have had another capacity. The newest transitions that fit are kept."""
        self.size, self.cursor = min(state["size"], self.capacity), state["cursor"] % self.slots
        self.final[:] = 0
        for name, ring in self._rings().items():
            end = self.cursor + self.num_envs
            left = self.size + self.stack.size * self.num_envs
            for piece in reversed(state["rings"].get(name, [])):
                piece = piece[max(len(piece) - left, 0) :]
                ring[np.arange(end - len(piece), end)] = piece
                end, left = end - len(piece), left - len(piece)
        self.pool = tuple(leaf.copy() for leaf in state["pool"])
        self.pool_used = len(self.pool[0])


class PrioritizedBuffer(ReplayBuffer):
    """Draws each transition in proportion to its latest TD error to the power of `alpha` (Schaul et al. 2016).

    Each batch's weights make up for that, to a power that rises from `beta` to 1 with `progress`. The largest is 1.
    A new transition gets the highest priority so far.
    """

    def __init__(self, *args: Any, alpha: float, beta: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.alpha, self.beta, self.progress = alpha, beta, 0.0
        self.tree, self.highest = SumTree(self.slots), 1.0
        self._envs = np.arange(self.num_envs)

    def add(self, step: Step) -> None:
        if self.size == self.capacity:
            self.tree.set((self.cursor - self.size) % self.slots + self._envs, 0.0)
        self.tree.set(self.cursor + self._envs, self.highest)
        super().add(step)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Transitions:
        self._drawn = self.tree.draw(batch_size, rng)
        priorities = self.tree.priorities.take(self._drawn)
        weight = ((priorities.min() / priorities) ** linear(self.beta, 1.0, self.progress)).astype(np.float32)
        batch = self.gather((self._drawn - (self.cursor - self.size)) % self.slots)
        return Transitions(*batch[:-1], torch.from_numpy(weight))

    def set_errors(self, td_errors: np.ndarray) -> None:
        """Those of the latest batch."""
        priorities = (np.abs(td_errors, dtype=np.float64) + LEAST_ERROR) ** self.alpha
        if math.isfinite(highest := float(priorities.max())):  # If not, the loss stops the run.
            self.highest = max(self.highest, highest)
            self.tree.set(self._drawn, priorities)

    def _rings(self) -> dict[str, np.ndarray]:
        return super()._rings() | {"priority": self.tree.priorities}

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"highest": self.highest}

    def set_state(self, state: dict[str, Any]) -> None:
        """The saved buffer may have had no priorities."""
        self.highest = self.tree.priorities[:] = state.get("highest", 1.0)
        super().set_state(state)
        slots = np.arange(self.slots)
        self.tree.set(slots, self.tree.priorities * ((self.cursor - 1 - slots) % self.slots < self.size))
