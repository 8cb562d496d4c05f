"""Converting between NumPy and the arrays of a batched environment, which may be tensors on any device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to everything inside nested dicts and tuples."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, part) for key, part in value.items()}
    return tuple(map_leaves(function, part) for part in value) if type(value) is tuple else function(value)


def to_numpy(value: Any) -> Any:
    """The same nesting, with a NumPy array for each array of another library. It may share their memory."""
    return value if type(value) is np.ndarray else map_leaves(_leaf_to_numpy, value)


def _leaf_to_numpy(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    return np.asarray(leaf) if hasattr(leaf, "__dlpack__") else leaf


def device_of(value: Any) -> torch.device | None:
    """The device of the first tensor in a nested value, if it has one."""
    devices: list[torch.device] = []
    map_leaves(lambda leaf: isinstance(leaf, torch.Tensor) and devices.append(leaf.device), value)  # type: ignore[func-returns-value]
    return devices[0] if devices else None


def on_device(value: Any, device: torch.device | None) -> Any:
    """NumPy arrays as tensors on a device, or as they are if there is none."""
    return value if device is None else map_leaves(lambda leaf: torch.as_tensor(leaf, device=device), value)


def rows_of(batch: Any, rows: Any) -> Any:
    return map_leaves(lambda leaf: leaf[rows], batch)


def as_batch(space: Space, members: list[Any]) -> Any:
    empty: Any = create_empty_array(space, len(members))
    return concatenate(space, members, empty)
