"""Reading, restoring and seeding the random generators of NumPy, Python and torch."""

import json
import random
import zlib
from typing import Any

import gymnasium as gym
import numpy as np
import torch

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):  # Python's
        version, words, gaussian = generator.getstate()
        return version, np.array(words, np.uint32), gaussian
    return generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, gaussian = state
        generator.setstate((version, tuple(map(int, words)), gaussian))
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state))
    else:
        generator.set_state(tuple(state) if isinstance(state, list) else state)


def encode_states(states: Any) -> str:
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


class ArgumentGenerators:
    """The generators among the arguments of one copy of an environment. They start as the same in all copies."""

    def __init__(self, generators: list[Any]) -> None:
        self.generators = generators
        self._entropy = [zlib.crc32(encode_states(get_state(generator)).encode()) for generator in generators]

    def seed(self, *keys: int) -> None:
        """Give each generator a stream that depends on `keys` and on the state in which the user passed it."""
        for generator, entropy in zip(self.generators, self._entropy, strict=True):
            seed = np.random.SeedSequence(entropy, spawn_key=keys)
            if isinstance(generator, np.random.Generator):  # Setting `state` would leave what `spawn` draws from.
                bits: Any = generator.bit_generator
                bits.__setstate__(type(bits)(seed).__getstate__())
            else:
                reseed = generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed
                reseed(seed.generate_state(1).item())


class SeedsArguments(gym.Wrapper):
    """Makes the seed of a reset apply to the generators among the environment's arguments too."""

    def __init__(self, env: gym.Env, arguments: ArgumentGenerators) -> None:
        super().__init__(env)
        self._arguments = arguments

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._arguments.seed(seed)
        return self.env.reset(seed=seed, options=options)
