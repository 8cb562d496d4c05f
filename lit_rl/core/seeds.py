"""One seed, split into random streams that have nothing in common."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    AGENT = 0  # exploration and replay sampling
    TRAINING_ENVS = 1
    EVALUATION_ENVS = 2  # the periodic evaluation, which picks the best checkpoint
    TEST_ENVS = 3  # `lit-rl evaluate`


def seed_for(seed: int, stream: Stream, *keys: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(stream), *keys))
