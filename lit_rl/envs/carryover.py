"""What an environment carries from one episode into the next, and so needs in order to start one over."""

import copy
import json
import pickle
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.envs.spaces.nesting import walk

_GLOBALS = {"numpy": np.random, "python": random}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# How deep the search for generators goes into an environment's attributes, and the largest collection that it enters.
DEPTH, WIDTH = 4, 200


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """An environment's wrappers, outermost first, and then the environment."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


class Carryover:
    """What outlasts an episode: the random generators that an environment may use, and any `state_dict` of its own."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.owners: list[Any] = [
            layer for layer in layers(env) if hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")
        ]
        self.generators: dict[str, Any] = dict(_GLOBALS)
        self._at_first: dict[str, bytes] = {}

    def find_generators(self) -> None:
        """Call it after a reset with a seed, which makes them."""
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
        """Call it just before a reset."""
        states = {name: _get_state(generator) for name, generator in self.generators.items()}
        if seeded:
            self._at_first = {name: pickle.dumps(states[name]) for name in _GLOBALS.keys() & states.keys()}
        while not seeded and self._at_first:
            name, first = self._at_first.popitem()
            if pickle.dumps(states[name]) == first:  # Unused in a whole episode, and as slow to read as a step is.
                del self.generators[name], states[name]
        return states

    def set_generators(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self.generators.keys():
            _set_state(self.generators[name], states[name])

    def own_states(self) -> list[Any]:
        return [copy.deepcopy(owner.state_dict()) for owner in self.owners]

    def set_own(self, states: list[Any]) -> None:
        for owner, state in zip(self.owners, states, strict=False):
            owner.load_state_dict(copy.deepcopy(state))


def encode_states(states: dict[str, Any]) -> str:
    """Generators' states as one string. With a thousand environments, saving each number by itself takes seconds."""

    def encode(value: np.ndarray | bytes) -> dict[str, Any]:
        if isinstance(value, bytes):
            return {"hex": value.hex()}
        return {"hex": value.tobytes().hex(), "dtype": value.dtype.str}

    return json.dumps(states, default=encode)


def decode_states(text: str) -> dict[str, Any]:
    def decode(value: dict[str, Any]) -> Any:
        if "hex" not in value:
            return value
        data = bytes.fromhex(value["hex"])
        return np.frombuffer(data, value["dtype"]) if "dtype" in value else data

    return json.loads(text, object_hook=decode)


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
    parts = dict(enumerate(owner)) if isinstance(owner, list | tuple) else getattr(owner, "__dict__", owner)
    for key, part in parts.items() if isinstance(parts, dict) and len(parts) <= WIDTH else ():
        if id(part) not in seen and not isinstance(part, ModuleType | FunctionType | type | gym.Space):
            seen.add(id(part))
            if isinstance(part, _GENERATORS) and not isinstance(part, random.SystemRandom):
                yield f"{name}.{key}", part
            elif depth > 1:
                yield from _search(f"{name}.{key}", part, depth - 1, seen)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):  # Python's
        version, words, gaussian = generator.getstate()
        return version, np.array(words, np.uint32), gaussian
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, gaussian = state
        generator.setstate((version, tuple(map(int, words)), gaussian))
    else:
        generator.set_state(tuple(state) if isinstance(state, list) else state)
