"""Bringing environments back to where they were, without pickling them."""

from typing import Any, NamedTuple

import numpy as np

from lit_rl.data.step_log import StepLog
from lit_rl.envs.generators import decode_states, encode_states
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout
from lit_rl.envs.vector.access import Assignment
from lit_rl.envs.vector.checksums import digests
from lit_rl.envs.vector.restorable import CHECKSUM, START, EpisodeStart, Recording

# The actions of longer episodes are not kept, so that memory stays flat in one that never ends.
MAX_EPISODE_STEPS = 100_000


class Position(NamedTuple):
    """Where the environments were when they were saved."""

    frames: Arrays  # their latest observations
    returns: np.ndarray  # of the episodes under way
    started: np.ndarray  # the step at which each of those began
    assignments: list[Assignment]
    mid_step: bool  # whether they had been given an action, and had not answered
    replay: bool  # If false, only the state that outlasts an episode is restored.


class Restorer:
    """The interface, and the form for environments that are never restored."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs

    def begin(self, seeds: list[int], info: dict[str, Any]) -> None:
        """Called after a reset of all environments."""

    def add(self, frames: Arrays, step: Any, info: dict[str, Any], started: np.ndarray) -> None:
        """Called after each step, with the frames that it acted on."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any], layout: ObservationLayout, position: Position) -> bool:
        """Returns whether the environments are back at that position. If not, they need a reset."""
        return False


class ReplayRestorer(Restorer):
    """Restores single environments by recording how each episode began and its steps, and replaying them."""

    def begin(self, seeds: list[int], info: dict[str, Any]) -> None:
        self.starts, self.steps = info[START], StepLog()

    def add(self, frames: Arrays, step: Any, info: dict[str, Any], started: np.ndarray) -> None:
        log = self.steps
        log.append(step.action, *digests(frames), step.reward + info[CHECKSUM] if CHECKSUM in info else step.reward)
        if len(ended := step.ended):
            self.starts[ended], log.start = info[START][ended], max(log.start, int(started.min()))
        if len(log) > MAX_EPISODE_STEPS:
            log.start += 1

    def get_state(self) -> dict[str, Any]:
        starts = [vars(start) | {"generators": encode_states(start.generators)} for start in self.starts]
        return {"starts": starts, "actions": self.steps.get_state()}

    def restore(self, state: dict[str, Any], layout: ObservationLayout, position: Position) -> bool:
        if "starts" not in state:
            return False
        starts = [EpisodeStart(**each | {"generators": decode_states(each["generators"])}) for each in state["starts"]]
        self.begin([], {START: np.array(starts)})
        self.steps.set_state(state["actions"])
        if position.started.min() < self.steps.start or not position.replay:
            self.envs.call("load_state_dicts", starts)
            return False
        replayed = self.envs.call("replay", [self._recording(env, position) for env in range(len(starts))])
        if None in replayed:
            return False
        observations, totals, seen = zip(*replayed, strict=True)
        self._complete_log(position.started, seen, position.frames[: len(layout.parts)])
        reached = (np.array(totals), *layout.stack(observations))
        return all(map(np.array_equal, reached, (position.returns, *position.frames)))

    def _recording(self, env: int, position: Position) -> Recording:
        first = int(position.started[env])
        actions, *results = self.steps.read(np.arange(first, self.steps.end), env) or [np.zeros(0)]
        steps = [list(step) for step in zip(*results, strict=True)]
        own = [each for each in position.assignments if each.indices is None or env in each.indices]
        return Recording(self.starts[env], actions, steps, [each._replace(step=each.step - first) for each in own])

    def _complete_log(self, first_steps: np.ndarray, steps: Any, frames: Arrays) -> None:
        """A log of format 2 has only actions. It gains the other columns from the replay."""
        if len((saved := self.steps).columns) == 1:
            likes = (*digests(frames), np.zeros(len(first_steps)))
            saved.columns += [np.zeros((saved.capacity, *like.shape), like.dtype) for like in likes]
            for env, first in enumerate(first_steps):
                for at, step in enumerate(steps[env], first):
                    for column, value in zip(saved.columns[1:], step, strict=True):
                        column[at % saved.capacity, env] = value
