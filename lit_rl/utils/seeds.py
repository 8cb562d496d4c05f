"""Splits one seed into independent random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch


class Stream(IntEnum):
    AGENT = 0  # exploration and replay sampling
    TRAINING_ENVS = 1
    EVALUATION_ENVS = 2  # the periodic evaluation, which picks the best checkpoint
    TEST_ENVS = 3  # `lit-rl evaluate`
    RECORDED_ENVS = 4  # A clone must not be tested on the episodes that it learned from.


def seed_for(seed: int, stream: Stream, *keys: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(stream), *keys))


def env_seeds(seed: np.random.SeedSequence, count: int) -> list[int]:
    """One seed for each of `count` environments. They fit a signed 32-bit integer, which many simulators require."""
    return (seed.generate_state(count) >> 1).tolist()


def global_seed(seed: np.random.SeedSequence) -> int:
    """A seed for `seed_globals` that differs from the first environment's."""
    return int(seed.generate_state(1, np.uint64).item() >> 32)


def seed_globals(seed: int, devices: bool = False) -> None:
    """Seed the global generators of Python, numpy and torch. With `devices`, also those of the GPUs."""
    random.seed(seed)
    np.random.seed(seed)
    (torch if devices else torch.default_generator).manual_seed(seed)


def get_globals() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return state | {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else state


def set_globals(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def globals_kept() -> Iterator[None]:
    """Restore the global generators' states on leaving the block."""
    state = get_globals()
    try:
        yield
    finally:
        set_globals(state)
