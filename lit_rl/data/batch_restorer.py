"""Bringing a vector environment back to where it was."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from lit_rl.data import restorers
from lit_rl.data.restorers import Position, ReplayRestorer, Restorer
from lit_rl.data.step_log import StepLog
from lit_rl.envs.forms import package_of
from lit_rl.envs.persistent_state import is_nondeterministic, layers
from lit_rl.envs.spaces.masks import MASK
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout
from lit_rl.envs.vector.attribute_state import AttributeState, HiddenStateError
from lit_rl.envs.vector.batched import BatchedEnvs
from lit_rl.utils.seeds import globals_kept


class BatchRestorer(Restorer):
    """Loads the state of each layer or, if some of it is hidden, replays the whole run while that is short."""

    envs: BatchedEnvs

    def __init__(self, envs: BatchedEnvs) -> None:
        super().__init__(envs)
        self.layers = [AttributeState(layer) for layer in layers(envs.env)]
        self._trusted = (
            package_of(envs.unwrapped) == "lit_rl" and len(self.layers) == 1 and self.layers[0].has_state_dict
        )
        self.seed = 0
        self.steps: StepLog | None = None

    def begin(self, seeds: list[int], info: dict[str, Any]) -> None:
        self.seed, self.steps = seeds[0], None if self._trusted else StepLog()

    def add(self, frames: Arrays, step: Any, info: dict[str, Any], started: np.ndarray) -> None:
        if self.steps is not None:
            self.steps.append(step.action, _checksum(frames), _checksum([step.reward]))
            if len(self.steps) * len(step.action) > restorers.MAX_EPISODE_STEPS:
                self.steps = None

    def get_state(self) -> dict[str, Any]:
        return self._snapshot() | ({} if self.steps is None else {"steps": self.steps.get_state()})

    def restore(self, state: dict[str, Any], layout: ObservationLayout, position: Position) -> bool:
        if len(state.get("layers", [])) != len(self.layers):
            return False
        self.seed, self.steps = state["seed"], StepLog() if "steps" in state else None
        if self.steps is not None:
            self.steps.set_state(state["steps"])
        if position.replay and not is_nondeterministic(self.envs):
            readable = all(state["layers"]) and not position.mid_step
            if readable and (self._trusted or self._snapshots_are_whole()) and self._load(state):
                return True
            if self.steps is not None and self._replay(self.steps, position):
                return True
        for layer, own in zip(self.layers, state["layers"], strict=True):  # What outlasts an episode is kept even so.
            if "own" in own:
                layer.set_state(own)
        return False

    def _snapshot(self) -> dict[str, Any]:
        states = []
        for layer in self.layers:
            try:
                states.append(layer.get_state())
            except HiddenStateError:
                states.append({})
        return {"seed": self.seed, "idle": self.envs.idle.copy(), "layers": states}

    def _load(self, state: dict[str, Any]) -> bool:
        self.envs.reset(seed=[state["seed"]])
        self.envs.idle = state["idle"]
        return all(own and layer.set_state(own) for layer, own in zip(self.layers, state["layers"], strict=True))

    def _snapshots_are_whole(self) -> bool:
        """Try one on a few steps, since state may also be in a global, or be left out of a `state_dict`."""
        envs, rng = self.envs, np.random.default_rng(0)

        def play(info: dict[str, Any], actions: list[Any]) -> tuple[list[np.ndarray], dict[str, Any]]:
            results = []
            for at in range(3):
                if at == len(actions):
                    actions.append(envs.actions.random(rng, envs.count, info.get(MASK)))
                obs, *rest, info = envs.step(envs.actions.to_env(actions[at]))
                results.append(_checksum([*envs.layout.split(obs), *rest]))
            return results, info

        _, info = play(envs.reset(seed=[self.seed])[1], [])
        state, actions = self._snapshot(), list[Any]()
        with globals_kept():
            expected, _ = play(info, actions)
        with globals_kept():
            loaded = self._load(state)
        return loaded and play(info, actions)[0] == expected

    def _replay(self, steps: StepLog, position: Position) -> bool:
        """No action is sent unless all before it had the recorded results."""
        envs = self.envs
        obs, _ = envs.reset(seed=[self.seed])
        for at, (action, seen, paid) in enumerate(zip(*steps.read(), strict=True)):
            for each in position.assignments:
                if max(each.step, 0) == at:
                    each.apply(envs)
            if _checksum(envs.layout.split(obs)) != seen:
                return False
            obs, reward, *_ = envs.step(envs.actions.to_env(action))
            if _checksum([reward]) != paid:
                return False
        return all(map(np.array_equal, envs.layout.split(obs), position.frames))


def _checksum(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(sum(zlib.crc32(np.ascontiguousarray(each).data) for each in arrays))


def restorer_for(envs: VectorEnv) -> Restorer:
    return BatchRestorer(envs) if isinstance(envs, BatchedEnvs) else ReplayRestorer(envs)
