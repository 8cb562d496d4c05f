"""Spaces as tensors and plain values, so that a checkpoint can rebuild its networks without the environment."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from lit_rl.envs.masks import MASK
from lit_rl.specs import to_plain

# The constructor arguments of each kind of leaf.
_ARGUMENTS = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}


def save_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [(to_plain(key), save_space(part)) for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [save_space(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": to_plain(space.n)}
    kind = next(kind for kind in _ARGUMENTS if isinstance(space, getattr(spaces, kind)))
    arrays = {name: torch.from_numpy(np.array(getattr(space, name))) for name in _ARGUMENTS[kind]}
    return {"kind": kind, "dtype": str(space.dtype), **arrays}


def load_space(saved: dict[str, Any]) -> spaces.Space:
    kind = saved["kind"]
    if kind == "Dict":
        return spaces.Dict([(key, load_space(part)) for key, part in saved["parts"]])
    if kind == "Tuple":
        return spaces.Tuple([load_space(part) for part in saved["parts"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(saved["n"])
    arguments = {name: saved[name].item() if kind == "Discrete" else saved[name].numpy() for name in _ARGUMENTS[kind]}
    return getattr(spaces, kind)(**arguments, dtype=np.dtype(saved["dtype"]))


class SpacesOnly(gym.Env):
    """Stands in for an environment of which only the spaces are needed."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.observation_space = load_space(saved["observation_space"])
        self.action_space = load_space(saved["action_space"])
        self.action_features = saved.get("action_features")
        self.info = {MASK: np.ones(saved["mask_size"], bool)} if saved["mask_size"] else {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), self.info
