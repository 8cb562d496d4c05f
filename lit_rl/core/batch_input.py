"""Reading and checking the batches of raw observations that users give a model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl.envs.actions import Actions
from lit_rl.envs.spaces.masks import has_legal_action, read_mask
from lit_rl.envs.spaces.nesting import part_at, show
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout, all_finite
from lit_rl.utils.errors import ConfigError

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule


def read_batch(module: RLModule, observations: Any, masks: Any) -> Arrays:
    """The arrays that `infer` takes. With `frame_stack`, each observation must be a stack, oldest frame first."""
    if module.memory_size or module.layout.sees_action:
        raise ConfigError(
            "With recurrent or observe_action, an action depends on the episode so far, which a batch does not hold. "
            "Call a Policy with an episode's observations, one at a time."
        )
    layout, stack = module.layout, (module.frames.size,) * (module.frames.size > 1)
    by_part = _has_a_batch_for_each_part(observations, layout.space)
    arrays = []
    for path, leaf in layout.parts:
        found = ""
        try:
            given = _array(part_at(observations, path) if by_part else [part_at(each, path) for each in observations])
            found = f", but has the shape {list(given.shape)} and the dtype {given.dtype}"
            arrays.append(_conform(given, leaf, stack))
        except LookupError, TypeError, ValueError:
            shape = ", ".join(map(str, ["batch", *stack, *leaf.shape]))
            raise ConfigError(
                f"The batch of observations{show(path)} must hold {'stacks of ' * len(stack)}finite members of {leaf} "
                f"in the shape [{shape}]{found}. For a single observation, call a Policy."
            ) from None
    if isinstance(masks, Tensor | list):
        masks = [_array(mask) if isinstance(mask, Tensor) else mask for mask in masks]
    for legal in read_masks(masks, module.actions, bool(layout.mask_size), "model(observations, action_masks)"):
        arrays.append(legal[:, None] if stack else legal)
    if len(set(sizes := [len(array) for array in arrays])) > 1:
        raise ConfigError(f"The parts of a batch, and its action masks, must have one length, but have {sizes}.")
    return tuple(arrays)


def read_masks(masks: Any, actions: Actions, needed: bool, usage: str) -> Arrays:
    """One boolean array of all masks, or nothing for a policy that was trained without them."""
    if not needed:
        if masks is not None and actions.choices:
            raise ConfigError("This policy was trained without action masks, so it cannot take one.")
        return ()
    if masks is None:  # The networks' outputs for illegal actions have never been trained.
        raise ConfigError(f"This policy was trained with action masks. Call {usage}.")
    legal = np.array([read_mask(mask, actions) for mask in masks]).reshape(-1, sum(actions.choices))
    if not has_legal_action(legal, actions).all():
        raise ConfigError("The action_mask allows no action.")
    return (legal,)


def from_loader(batch: Any, space: spaces.Space | None = None) -> Any:
    """Undo a DataLoader's collation of lists, which gives one tensor for each index with the batch inside it.

    A TensorDataset's list of one tensor becomes an axis of size 1, which `read_batch` ignores.
    """
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {key: from_loader(part, space.spaces.get(key)) for key, part in batch.items()}
    if not isinstance(batch, list) or not _is_collated(batch):
        return batch
    if isinstance(space, spaces.Tuple):
        return tuple(map(from_loader, batch, space))
    parts = [from_loader(part) for part in batch]
    return torch.stack(parts, dim=1) if all(getattr(part, "ndim", 0) for part in parts) else batch


def _has_a_batch_for_each_part(batch: Any, space: spaces.Space) -> bool:
    """Otherwise it is a sequence of whole observations."""
    if isinstance(space, spaces.Tuple):
        return isinstance(batch, tuple) or (isinstance(batch, list) and _is_collated(batch))
    return isinstance(batch, Mapping) or not isinstance(space, spaces.Dict)


def _is_collated(batch: Any) -> bool:
    """A DataLoader gives tensors in dicts and lists, and never in tuples."""
    if isinstance(batch, Mapping | list) and batch:
        return _is_collated(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))
    return isinstance(batch, Tensor)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        return np.array([_array(each) for each in value])
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def _conform(given: np.ndarray, leaf: Any, stack: tuple[int, ...]) -> np.ndarray:
    """A copy in the leaf's dtype and shape. Raises a ValueError if its rows are not members of the leaf."""
    shape = (*stack, *leaf.shape)
    if [size for size in given.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise ValueError
    rows = given.reshape(-1, *leaf.shape)
    if not isinstance(leaf, spaces.Box) or (leaf.dtype.kind != "f" and rows.dtype != leaf.dtype):
        rows = np.array(list(map(ObservationLayout(leaf).conform, rows)))  # This checks categories and whole numbers.
    if not all_finite(rows := rows.astype(leaf.dtype, order="C")):
        raise ValueError
    return rows.reshape(len(given), *shape)
