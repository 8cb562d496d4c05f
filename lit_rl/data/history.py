"""Bringing environments back to where they were, without pickling them."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lit_rl.data.step_log import StepLog
from lit_rl.envs.observations import Arrays, ObservationLayout
from lit_rl.envs.restorable import START, Start

# The actions of longer episodes are not kept, so that memory stays flat in one that never ends.
MAX_EPISODE_STEPS = 100_000


class History:
    """For a vector environment of its own making, which can be restored if it has a `state_dict`."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs

    def begin(self, info: dict[str, Any]) -> None:
        """After a reset of all environments."""

    def add(self, action: np.ndarray, ended: np.ndarray, info: dict[str, Any]) -> None:
        """After each step."""

    def get_state(self) -> dict[str, Any]:
        return {"own": copy.deepcopy(self.envs.state_dict())} if hasattr(self.envs, "state_dict") else {}

    def restore(self, state: dict[str, Any], layout: ObservationLayout, frames: Arrays, returns: np.ndarray) -> bool:
        """Whether the environments are back at those frames and returns. If not, they need a reset."""
        if "own" in state:
            self.envs.load_state_dict(state["own"])
        return "own" in state and state["whole"]


class MemberHistory(History):
    """For single environments: how each began its episode, and the actions since. Playing those again restores it."""

    def begin(self, info: dict[str, Any]) -> None:
        self.starts, self.actions = info[START], StepLog()
        self.first_steps = np.zeros(self.envs.num_envs, np.int64)

    def add(self, action: np.ndarray, ended: np.ndarray, info: dict[str, Any]) -> None:
        log = self.actions
        log.append(action)
        if len(ended):
            self.starts[ended], self.first_steps[ended] = info[START][ended], log.end
            log.start = max(log.start, int(self.first_steps.min()))
        if len(log) > MAX_EPISODE_STEPS:
            log.start += 1

    def get_state(self) -> dict[str, Any]:
        starts = [vars(start) for start in self.starts]
        return {"starts": starts, "first_steps": self.first_steps.copy(), "actions": self.actions.get_state()}

    def restore(self, state: dict[str, Any], layout: ObservationLayout, frames: Arrays, returns: np.ndarray) -> bool:
        if "starts" not in state:
            return False
        self.begin({START: np.array([Start(**start) for start in state["starts"]])})
        log, self.first_steps = self.actions, state["first_steps"]
        log.set_state(state["actions"])
        complete = bool(self.first_steps.min() >= log.start)
        played = [
            log.read(np.arange(first, log.end), env)[0] if complete and first < log.end else None
            for env, first in enumerate(self.first_steps)
        ]
        results = self.envs.call("replay", list(zip(self.starts, played, strict=True)))
        if not complete or None in results:
            return False
        observations, totals = zip(*results, strict=True)
        return all(map(np.array_equal, (np.array(totals), *layout.stack(observations)), (returns, *frames)))


def history_for(envs: VectorEnv) -> History:
    return MemberHistory(envs) if isinstance(envs, SyncVectorEnv | AsyncVectorEnv) else History(envs)
