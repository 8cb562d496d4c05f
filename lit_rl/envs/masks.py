"""Action masks as one flat array of booleans, with an entry for each option of each discrete part of an action."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lit_rl.envs.actions import Actions
from lit_rl.envs.compound_actions import CompoundActions
from lit_rl.errors import ConfigError

MASK = "action_mask"  # its key in `info`


def read_mask(mask: Any, actions: Actions) -> np.ndarray:
    """From a flat mask, or from one that is nested as the action space is."""
    size = sum(actions.choices)
    try:
        flat = _flatten(mask, actions.space)
        if flat.shape == (size,) and (flat.dtype == bool or ((flat == 0) | (flat == 1)).all()):
            return flat.astype(bool)
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"An action_mask for {actions.space} needs {size} values, 1 for each legal option and 0 for each other, "
        f"but is {mask!r:.200}."
    )


def _flatten(mask: Any, space: Any) -> np.ndarray:
    """As for Gymnasium's `sample`, None allows everything in its part."""
    if isinstance(space, spaces.Box):
        return np.zeros(0, bool)
    if mask is None:
        return np.ones(sum(CompoundActions(space).choices), bool)
    if isinstance(mask, dict):
        return np.concatenate([_flatten(mask.get(key), part) for key, part in space.items()])
    if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        parts = space if isinstance(space, spaces.Tuple) else [None] * len(mask)
        return np.concatenate([_flatten(*pair) for pair in zip(mask, parts, strict=True)])
    return np.ravel(mask)


def leaves_a_choice(masks: np.ndarray, actions: Actions) -> Any:
    """For each of a batch of masks, whether every part of the action has a legal option."""
    if len(actions.choices) == 1:
        return masks.any(1)
    return np.logical_or.reduceat(masks, np.cumsum((0, *actions.choices[:-1])), axis=1).all(1)
