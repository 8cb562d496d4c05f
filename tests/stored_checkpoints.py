"""Run this file to store a small checkpoint of each algorithm that has none in the current format.

Stored files are never written again: they stand for users' old runs.
"""

import json
from pathlib import Path

import lightning as L
import numpy as np
from helpers import ALGORITHMS, REPLAY, fit, saved, small

from lit_rl import load_policy
from lit_rl.core.saving.checkpoint import FORMAT

FIXTURES = Path(__file__).parent / "checkpoints"


def outputs(policy):
    """What a policy's network says to a fixed series of observations."""
    said, greedy = [], policy.module.greedy
    policy.module.greedy = lambda *args: said.append(greedy(*args)) or said[-1]
    for step in range(20):
        policy(np.sin(step + np.arange(policy.observation_space.shape[0])))
    return np.ravel(said).tolist()


if __name__ == "__main__":
    for algorithm in ALGORITHMS:
        path = FIXTURES / f"format{FORMAT}" / f"{algorithm.__name__}.ckpt"
        if not path.exists():
            L.seed_everything(0)
            settings = {"prioritized_replay": True} if algorithm in REPLAY else {"recurrent": True, "lstm_size": 3}
            settings |= {"total_steps": 60, "hidden_sizes": [4], "normalize_observations": True, "frame_stack": 2}
            saved(fit(small(algorithm, **settings)), path)
            path.with_suffix(".json").write_text(json.dumps(outputs(load_policy(path))) + "\n")
