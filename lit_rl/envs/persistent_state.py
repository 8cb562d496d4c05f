"""The state that an environment keeps between episodes, which it needs in order to start one again."""

import copy
import pickle
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from lightning import LightningModule

from lit_rl.envs.generators import GENERATORS, get_state, set_state
from lit_rl.envs.spaces.nesting import walk

_GLOBALS = {"numpy": np.random, "python": random}
# How deep the search for generators goes into an environment's attributes, and the largest collection that it enters.
DEPTH, WIDTH = 4, 200


def layers(env: Any) -> Iterator[Any]:
    """The wrappers of a single or a vector environment, outermost first, and then the environment."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)


def has_wrapper(env: gym.Env, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))


def is_nondeterministic(env: Any) -> bool:
    """Whether the environment says that the same actions may not give the same results, as a live system would."""
    return any(getattr(each, "nondeterministic", False) is True for each in (env.unwrapped.spec, *layers(env)))


class PersistentState:
    """The random generators that an environment may use, and the `state_dict` of each layer that has one."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.owners: list[Any] = [
            layer for layer in layers(env) if hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")
        ]
        self.generators: dict[str, Any] = dict(_GLOBALS)
        self._at_seeding: dict[str, bytes] = {}

    def find_generators(self) -> None:
        """Call it after a seeded reset, since that is where environments create their generators."""
        seen = set(map(id, layers(self.env)))
        for depth, layer in enumerate(layers(self.env)):
            self.generators |= dict(_search(str(depth), layer, DEPTH, seen))
        for height, layer in enumerate(reversed([*layers(self.env)])):
            for name in ("observation_space", "action_space"):
                for at, (_, leaf) in enumerate(walk(getattr(layer, name, None))):  # type: ignore[arg-type]
                    if leaf is not None and id(leaf) not in seen:
                        seen.add(id(leaf))
                        self.generators[f"{'wrapped_' * height}{name}.{at}"] = leaf.np_random
        if type(self.env.unwrapped).__module__.startswith("ale_py"):
            self.generators["emulator"] = _Emulator(self.env.unwrapped)

    def generator_states(self, seeded: bool) -> dict[str, Any]:
        """Call it just before a reset. A global generator that a whole episode did not use is no longer read."""
        states = {name: get_state(generator) for name, generator in self.generators.items()}
        if seeded:
            self._at_seeding = {name: pickle.dumps(states[name]) for name in _GLOBALS.keys() & states.keys()}
        while not seeded and self._at_seeding:
            name, first = self._at_seeding.popitem()
            if pickle.dumps(states[name]) == first:  # Reading it takes as long as a step does.
                del self.generators[name], states[name]
        return states

    def set_generators(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self.generators.keys():
            set_state(self.generators[name], states[name])

    def state_dicts(self) -> list[Any]:
        return [copy.deepcopy(owner.state_dict()) for owner in self.owners]

    def load_state_dicts(self, states: list[Any]) -> None:
        for owner, state in zip(self.owners, states, strict=False):
            owner.load_state_dict(copy.deepcopy(state))


class _Emulator:
    """Atari's sticky actions come from a generator inside the emulator, which can be read only with all the rest."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.kind: Any = type(env.clone_state())

    def get_state(self) -> Any:
        return self.env.clone_state(include_rng=True).__getstate__()

    def set_state(self, state: Any) -> None:
        (snapshot := self.kind.__new__(self.kind)).__setstate__(state)
        self.env.restore_state(snapshot)


def _search(name: str, owner: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A model that the environment can reach, as it can in self-play, saves its own generators."""
    parts = dict(enumerate(owner)) if isinstance(owner, list | tuple) else getattr(owner, "__dict__", owner)
    for key, part in parts.items() if isinstance(parts, dict) and len(parts) <= WIDTH else ():
        if id(part) not in seen and not isinstance(
            part, ModuleType | FunctionType | type | gym.Space | LightningModule
        ):
            seen.add(id(part))
            if isinstance(part, GENERATORS) and not isinstance(part, random.SystemRandom):
                yield f"{name}.{key}", part
            elif depth > 1:
                yield from _search(f"{name}.{key}", part, depth - 1, seen)
