"""Bringing environments back to where they were, without pickling them."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lit_rl.data.step_log import StepLog
from lit_rl.envs.carryover import decode_states, encode_states
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout
from lit_rl.envs.vector.restorable import START, Recording, Start, digests

# The actions of longer episodes are not kept, so that memory stays flat in one that never ends.
MAX_EPISODE_STEPS = 100_000


class Restorer:
    """For a vector environment of its own making, which can be restored if it has a `state_dict`."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs

    def begin(self, info: dict[str, Any]) -> None:
        """After a reset of all environments."""

    def add(
        self, frames: Arrays, action: np.ndarray, reward: np.ndarray, ended: np.ndarray, info: dict[str, Any]
    ) -> None:
        """After each step, with the frames that it acted on."""

    def get_state(self) -> dict[str, Any]:
        return {"own": copy.deepcopy(self.envs.state_dict())} if hasattr(self.envs, "state_dict") else {}

    def restore(self, state: dict[str, Any], layout: ObservationLayout, frames: Arrays, returns: np.ndarray) -> bool:
        """Whether the environments are back at those frames and returns. If not, they need a reset.

        `state["own_episodes"]` is false in a process that takes up only what outlasts an episode.
        """
        if "own" in state:
            self.envs.load_state_dict(state["own"])
        return "own" in state and state["whole"] and state["own_episodes"]


class ReplayRestorer(Restorer):
    """For single environments: how each began its episode, and the steps since. Playing those again restores it."""

    def begin(self, info: dict[str, Any]) -> None:
        self.starts, self.steps = info[START], StepLog()
        self.first_steps = np.zeros(self.envs.num_envs, np.int64)

    def add(
        self, frames: Arrays, action: np.ndarray, reward: np.ndarray, ended: np.ndarray, info: dict[str, Any]
    ) -> None:
        log = self.steps
        log.append(action, *digests(frames), reward)
        if len(ended):
            self.starts[ended], self.first_steps[ended] = info[START][ended], log.end
            log.start = max(log.start, int(self.first_steps.min()))
        if len(log) > MAX_EPISODE_STEPS:
            log.start += 1

    def get_state(self) -> dict[str, Any]:
        starts = [vars(start) | {"generators": encode_states(start.generators)} for start in self.starts]
        return {"starts": starts, "first_steps": self.first_steps.copy(), "actions": self.steps.get_state()}

    def restore(self, state: dict[str, Any], layout: ObservationLayout, frames: Arrays, returns: np.ndarray) -> bool:
        if "starts" not in state:
            return False
        starts = [Start(**start | {"generators": decode_states(start["generators"])}) for start in state["starts"]]
        self.begin({START: np.array(starts)})
        saved, first_steps = StepLog(), state["first_steps"]
        saved.set_state(state["actions"])
        if first_steps.min() < saved.start or not state["own_episodes"]:
            self.envs.call("load_own_states", starts)
            return False
        recordings = []
        for env, first in enumerate(first_steps):
            actions, *results = saved.read(np.arange(first, saved.end), env) or [np.zeros(0)]
            steps = [list(step) for step in zip(*results, strict=True)] if results else None
            recordings.append(Recording(starts[env], actions, steps))
        replayed = self.envs.call("replay", recordings)
        if None in replayed:
            return False
        observations, totals, seen = zip(*replayed, strict=True)
        self._take_up(saved, first_steps, seen, frames[: len(layout.parts)])
        return all(map(np.array_equal, (np.array(totals), *layout.stack(observations)), (returns, *frames)))

    def _take_up(self, saved: StepLog, first_steps: np.ndarray, steps: Any, frames: Arrays) -> None:
        """Go on with the saved log. One of format 2 has only actions, and gains the other columns from the replay."""
        self.steps, self.first_steps = saved, first_steps
        if len(saved.columns) == 1:
            likes = (*digests(frames), np.zeros(len(first_steps)))
            saved.columns += [np.zeros((saved.capacity, *like.shape), like.dtype) for like in likes]
            for env, first in enumerate(first_steps):
                for at, step in enumerate(steps[env], first):
                    for column, value in zip(saved.columns[1:], step, strict=True):
                        column[at % saved.capacity, env] = value


def restorer_for(envs: VectorEnv) -> Restorer:
    return ReplayRestorer(envs) if isinstance(envs, SyncVectorEnv | AsyncVectorEnv) else Restorer(envs)
