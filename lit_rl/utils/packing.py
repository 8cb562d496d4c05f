"""Converts state that holds numpy values to a form that `torch.load(weights_only=True)` reads."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_ARRAY, _SCALAR, _DEQUE = "numpy.ndarray", "numpy.generic", "collections.deque"


@dataclass
class Packed:
    """Marks a value that is packed already, so that `pack` skips it."""

    value: Any


def pack(value: Any) -> Any:
    """Arrays become tensors over the same memory, so that even a large replay is not copied."""
    if value is None or type(value) in (bool, int, float, str, bytes, torch.Tensor):
        return value
    if isinstance(value, Packed):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        # Unpickled empty arrays share one address, and torch refuses to save one memory in two dtypes.
        array = np.require(value, requirements=["C", "W"]) if value.size else np.empty(value.shape, value.dtype)
        return {_ARRAY if isinstance(value, np.ndarray) else _SCALAR: torch.from_numpy(array)}
    if isinstance(value, Mapping):
        return {k.item() if isinstance(k, np.generic) else pack(k): pack(item) for k, item in value.items()}
    if isinstance(value, deque):
        return {_DEQUE: (pack(list(value)), value.maxlen)}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    raise TypeError(f"a checkpoint cannot store a {type(value).__qualname__}")


def unpack(value: Any) -> Any:
    """The inverse of `pack`. Arrays share the tensors' memory, which may be a mapped file."""
    if isinstance(value, list | tuple):
        return type(value)(map(unpack, value))
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return value[_ARRAY].numpy()
    if _SCALAR in value:
        return value[_SCALAR].numpy()[()]
    return deque(*unpack(value[_DEQUE])) if _DEQUE in value else {key: unpack(item) for key, item in value.items()}
