"""Action masks as one flat array of booleans, with an entry for each option of each discrete part of an action."""

import copy
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import StickyAction

from lit_rl.envs.actions import Actions
from lit_rl.envs.persistent_state import layers
from lit_rl.envs.spaces.compound_actions import CompoundActions
from lit_rl.envs.spaces.nesting import part_at, walk
from lit_rl.utils.errors import ConfigError

MASK = "action_mask"  # its key in `info`


def read_mask(mask: Any, actions: Actions) -> np.ndarray:
    """A flat boolean mask, from a flat one or from one that is nested as the action space is."""
    size = sum(actions.choices)
    try:
        flat = _flatten(mask, actions.space)
        if flat.shape == (size,) and (flat.dtype == bool or ((flat == 0) | (flat == 1)).all()):
            return flat.astype(bool)
    except AttributeError, LookupError, TypeError, ValueError:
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


def with_method_masks(env: gym.Env) -> gym.Env:
    """`env`, wrapped if it or one of its wrappers has an `action_masks` method and there are choices to mask."""
    has_method = env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))
    return MethodMasks(env) if has_method and not isinstance(env.action_space, spaces.Box) else env


class MethodMasks(gym.Wrapper):
    """Puts the result of `action_masks()`, which is sb3-contrib's convention, into `info`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._ask = env.get_wrapper_attr("action_masks")
        self.found_in_info = False  # whether the environment has put a mask there too

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            info = self._with_mask(info)
        elif not terminated:  # Targets use this mask, but sb3-contrib never asks once an episode is over.
            with suppress(Exception):
                info = self._with_mask(info)
        return obs, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if (mask := self._ask()) is None:
            return info
        if info.get(MASK) is not None:  # An action must be legal by both, if they are masks of the same actions.
            self.found_in_info = True
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                mask = np.all([_flatten(each, self.action_space) for each in (mask, info[MASK])], axis=0)
        return {**info, MASK: mask}


def require_unchanged_actions(env: gym.Env) -> None:
    """Refuse a mask that comes from inside an ActionWrapper that gives the actions other meanings.

    This calls the wrappers' `action` methods, which may have side effects, so use it on a copy that will not be played.
    """
    method = next((layer for layer in layers(env) if isinstance(layer, MethodMasks)), None)
    from_method, from_info = method is not None, method is None or method.found_in_info
    for layer in layers(env):  # outermost first, until the layers that may have made the masks
        from_method &= not callable(getattr(layer, "action_masks", None))
        from_info &= type(layer).reset.__module__.startswith(("gymnasium.", "lit_rl."))
        if (from_method or from_info) and isinstance(layer, gym.ActionWrapper) and not _keeps_actions(layer):
            fix = "an action_masks method" if from_method else f'a reset and a step that translate info["{MASK}"]'
            raise ConfigError(
                f"The wrapper {type(layer).__name__} changes the actions, but the action mask comes from inside it, "
                f"and so describes other actions. Give that wrapper {fix}."
            )


def _keeps_actions(wrapper: gym.ActionWrapper) -> bool:
    """Whether the wrapper leaves the discrete choices as they are, judged by all actions or by a sample of them."""
    outer: Any = copy.deepcopy(wrapper.action_space)
    inner = wrapper.env.action_space
    if isinstance(wrapper, StickyAction) or isinstance(inner, spaces.Box):
        return True
    outer.seed(0)
    is_discrete = isinstance(outer, spaces.Discrete)
    actions = outer.start + np.arange(outer.n) if is_discrete else [outer.sample() for _ in range(100)]
    return all(_choices(outer, action) == _choices(inner, wrapper.action(action)) for action in actions)


def _choices(space: spaces.Space, action: Any) -> list[Any]:
    leaves = [(path, leaf) for path, leaf in walk(space) if not isinstance(leaf, spaces.Box)]
    return [(np.ravel(part_at(action, path)) - np.ravel(getattr(leaf, "start", 0))).tolist() for path, leaf in leaves]


def has_legal_action(masks: np.ndarray, actions: Actions) -> Any:
    """For each of a batch of masks, whether every part of the action has a legal option."""
    if len(actions.choices) == 1:
        return masks.any(1)
    return np.logical_or.reduceat(masks, np.cumsum((0, *actions.choices[:-1])), axis=1).all(1)
