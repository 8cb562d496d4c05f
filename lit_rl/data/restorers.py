"""Bringing environments back to where they were, without pickling them."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from lit_rl.data.step_log import StepLog
from lit_rl.envs.generators import decode_states, encode_states
from lit_rl.envs.persistent_state import is_nondeterministic, layers
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout
from lit_rl.envs.vector.access import Assignment
from lit_rl.envs.vector.attribute_state import AttributeState, HiddenStateError
from lit_rl.envs.vector.batched import BatchedEnvs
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


class BatchRestorer(Restorer):
    """Restores a vector environment from the state of its layers or, if that is hidden, by replaying the whole run."""

    envs: BatchedEnvs

    def __init__(self, envs: BatchedEnvs) -> None:
        super().__init__(envs)
        self.layers = [AttributeState(layer) for layer in layers(envs.env)]
        self.seed, self.steps = 0, StepLog()
        self._logs = self._may_log = not all(layer.is_readable for layer in self.layers)

    def begin(self, seeds: list[int], info: dict[str, Any]) -> None:
        self.seed, self.steps, self._logs = seeds[0], StepLog(), self._may_log

    def add(self, frames: Arrays, step: Any, info: dict[str, Any], started: np.ndarray) -> None:
        if self._logs:
            self.steps.append(step.action, _checksum(frames), _checksum([step.reward]))
            if len(self.steps) * len(step.action) > MAX_EPISODE_STEPS:
                self.steps, self._logs = StepLog(), False

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"seed": self.seed, "idle": self.envs.idle.copy(), "layers": []}
        for layer in self.layers:
            try:
                state["layers"].append(layer.get_state())
            except HiddenStateError:
                state["layers"].append({})
        return state | ({"steps": self.steps.get_state()} if self._logs else {})

    def restore(self, state: dict[str, Any], layout: ObservationLayout, position: Position) -> bool:
        if len(saved := state.get("layers", [])) != len(self.layers):
            return False
        self.seed, pairs = state["seed"], list(zip(self.layers, saved, strict=True))
        may_go_on = position.replay and not is_nondeterministic(self.envs)
        if may_go_on and all(saved) and not position.mid_step:
            self.envs.reset(seed=[self.seed])
            self.envs.idle, self._logs = state["idle"], False
            return all(layer.set_state(own) for layer, own in pairs)
        if may_go_on and "steps" in state and self._replay(state["steps"], layout, position):
            return True
        for layer, own in pairs:  # What outlasts an episode is kept even so.
            if "own" in own:
                layer.set_state(own)
        return False

    def _replay(self, steps: dict[str, Any], layout: ObservationLayout, position: Position) -> bool:
        """No action is sent unless all before it had the recorded results."""
        self.steps.set_state(steps)
        obs, _ = self.envs.reset(seed=[self.seed])
        for at, (action, seen, paid) in enumerate(zip(*self.steps.read(), strict=True)):
            for each in position.assignments:
                if max(each.step, 0) == at:
                    each.apply(self.envs)
            if _checksum(layout.split(obs)) != seen:
                return False
            obs, reward, *_ = self.envs.step(self.envs.actions.to_env(action))
            if _checksum([reward]) != paid:
                return False
        return all(map(np.array_equal, layout.split(obs), position.frames))


def _checksum(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(sum(zlib.crc32(np.ascontiguousarray(each).data) for each in arrays))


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


def restorer_for(envs: VectorEnv) -> Restorer:
    return BatchRestorer(envs) if isinstance(envs, BatchedEnvs) else ReplayRestorer(envs)
