"""Spaces as tensors and plain values, so that a checkpoint can rebuild its networks without the environment."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from lit_rl.envs.spaces.masks import MASK
from lit_rl.envs.spaces.nesting import show, walk
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.specs import to_plain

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


def require_same_space(role: str, trained: spaces.Space, present: spaces.Space) -> None:
    """Name the first difference. Gymnasium's `==` would overlook the order of keys, and small changes of bounds."""
    was, now = dict(walk(trained)), dict(walk(present))
    if list(was) != list(now):
        before, after = (", ".join(role + show(path) for path in each) for each in (was, now))
        difference = f"its parts were {before}, and are now {after}"
    elif changed := [path for path in was if _describe(was[path]) != _describe(now[path])]:
        difference = f"{role}{show(changed[0])} was {was[changed[0]]}, and is now {now[changed[0]]}"
    else:
        return
    raise ConfigError(
        f"The {role} space is not the one that the policy was trained on: {difference}. "
        "Give the environment that space again, if need be by a wrapper, or train a new policy."
    )


def require_same_masks(trained: int, present: int) -> None:
    if trained != present:
        was, now = ("with", "none") if trained else ("without", "them")
        raise ConfigError(f"The policy was trained {was} action masks, but this environment gives {now}.")


def require_same_features(trained: Any, present: Any) -> None:
    if not np.array_equal(trained, present):
        raise ConfigError("The environment's action_features are not those that the policy was trained on.")


def _describe(leaf: spaces.Space) -> dict[str, Any]:
    arrays = {name: part.tolist() for name, part in save_space(leaf).items() if isinstance(part, torch.Tensor)}
    return arrays | {"shape": leaf.shape, "dtype": leaf.dtype}


class SpacesOnly(gym.Env):
    """A placeholder environment that has the spaces from a checkpoint, and cannot be stepped."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.observation_space = load_space(saved["observation_space"])
        self.action_space = load_space(saved["action_space"])
        self.action_features = saved.get("action_features")
        self.info = {MASK: np.ones(saved["mask_size"], bool)} if saved["mask_size"] else {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), self.info

    def step(self, action: Any) -> Any:
        raise ConfigError("This model has no environment to play. Give it one, as env, as eval_env or with --env.")
