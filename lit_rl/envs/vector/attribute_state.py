"""The state of a batched simulator that is written in Python, read from its attributes."""

import copy
import pickle
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import isclass, ismodule, isroutine
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from lit_rl.envs.generators import GENERATORS, decode_states, encode_states, get_state, set_state

_CONSTANTS = (gym.Space, EnvSpec, Enum, PurePath, np.dtype, torch.device, torch.dtype)
_NOT_STATE = ("metadata", "spec", "closed")


class HiddenStateError(Exception):
    """An attribute holds something whose state cannot be read, such as a compiled simulator."""


class AttributeState:
    """Saves the attributes of one layer of an environment that have changed since it was built.

    The others, such as its arguments and tables, are kept only as a checksum. So no secret reaches a checkpoint, and a
    state is not loaded into an environment that has been built differently. A layer's `state_dict` takes the place of
    all this, unless it is that of a torch module, which holds only tensors.
    """

    def __init__(self, layer: VectorEnv) -> None:
        self.layer: Any = layer
        self.has_state_dict = hasattr(layer, "state_dict") and not isinstance(layer, torch.nn.Module)
        self._as_built: dict[str, int] = {}
        with suppress(HiddenStateError):  # `get_state` raises it again.
            self._as_built = {} if self.has_state_dict else _checksums(self._attributes())

    def get_state(self) -> dict[str, Any]:
        if self.has_state_dict:
            return {"own": copy.deepcopy(self.layer.state_dict())}
        attributes = self._attributes()
        generators = {
            name: attributes.pop(name) for name, each in [*attributes.items()] if isinstance(each, GENERATORS)
        }
        same = dict(_checksums(attributes).items() & self._as_built.items())
        changed = {name: value for name, value in attributes.items() if name not in same}
        return {
            "same": same,
            "changed": {name: _plain(value, text=False) for name, value in changed.items()},
            "generators": encode_states({name: get_state(each) for name, each in generators.items()}),
        }

    def set_state(self, state: dict[str, Any]) -> bool:
        """Returns whether the state fits. Call it after a reset, which is where many attributes are made."""
        if "own" in state:
            self.layer.load_state_dict(state["own"])
            return True
        attributes, generators = vars(self.layer), decode_states(state["generators"])
        if not state["same"].items() <= self._as_built.items() or not generators.keys() <= attributes.keys():
            return False
        for name, value in state["changed"].items():
            attributes[name] = _written_over(attributes.get(name), value)
        for name, value in state["changed"].items():  # Two names for one array may have parted since the reset.
            if _checksum(attributes[name]) != _checksum(value):
                attributes[name] = _written_over(copy.deepcopy(attributes[name]), value)
        for name, generator in generators.items():
            set_state(attributes[name], generator)
        return _checksums({name: attributes.get(name) for name in state["same"]}) == state["same"]

    def _attributes(self) -> dict[str, Any]:
        inner = getattr(self.layer, "env", None) if isinstance(self.layer, gym.vector.VectorWrapper) else self.layer
        return {
            name: value
            for name, value in vars(self.layer).items()
            if not (name in _NOT_STATE or value is inner or isinstance(value, _CONSTANTS) or _is_code(value))
        }


def _is_code(value: Any) -> bool:
    return isroutine(value) or isinstance(value, partial) or isclass(value) or ismodule(value)


def _plain(value: Any, text: bool = True) -> Any:
    """A copy that a checkpoint can store."""
    if value is None or isinstance(value, (bool, int, float, np.number, np.bool_, *([str] if text else []))):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {key: _plain(part, text) for key, part in value.items()}
    if type(value) in (list, tuple, deque):
        parts = [_plain(part, text) for part in value]
        return deque(parts, value.maxlen) if type(value) is deque else type(value)(parts)
    if text and isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    raise HiddenStateError(type(value).__qualname__)


def _checksums(attributes: dict[str, Any]) -> dict[str, int]:
    return {name: _checksum(value) for name, value in attributes.items() if not isinstance(value, GENERATORS)}


def _checksum(value: Any) -> int:
    value = _plain(value)
    if isinstance(value, torch.Tensor):
        value = value.double().numpy()
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes(), zlib.crc32(repr(value.shape).encode()))
    if isinstance(value, dict | list | tuple | deque):
        parts = value.items() if isinstance(value, dict) else value
        return zlib.crc32(repr([_checksum(part) for part in parts]).encode())
    return zlib.crc32(pickle.dumps(value, protocol=5))


def _written_over(old: Any, new: Any) -> Any:
    """`new`, in the memory of `old` if it fits, since other attributes may be views of that."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        fits = (old.shape, old.dtype) == (new.shape, new.dtype) and 0 not in old.stride() and not old.requires_grad
        return old.copy_(new) if fits else new.to(old.device, copy=True)
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        if (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable:
            old[...] = new
            return old
    elif isinstance(old, dict) and isinstance(new, dict):
        return {key: _written_over(old.get(key), part) for key, part in new.items()}
    elif type(old) is type(new) and type(new) in (list, tuple) and len(old) == len(new):
        return type(new)(map(_written_over, old, new))
    return copy.deepcopy(new)
