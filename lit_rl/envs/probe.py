"""A first look at an environment, which finds what would go wrong before any training."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from lit_rl.envs import failures, hooks
from lit_rl.envs.actions import Actions
from lit_rl.envs.carryover import Carryover, layers
from lit_rl.envs.folder import Folder, InFolder
from lit_rl.envs.make import EnvFactory, has_wrapper
from lit_rl.envs.spaces.masks import MASK, MethodMasks, read_mask
from lit_rl.envs.spaces.observations import ObservationLayout
from lit_rl.envs.vector.subprocesses import forks, run_in_subprocess
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.packing import pack
from lit_rl.utils.seeds import globals_kept


@dataclass
class Findings:
    layout: ObservationLayout
    actions: Actions
    time_limited: bool
    saved_kwargs: dict[str, Any]
    render_modes: list[str]
    changes_folder: bool
    asks_for_masks: bool


def examine(factory: EnvFactory, actions_for: Callable[[gym.Space], Actions], subprocesses: bool) -> Findings:
    """Open a copy, reset it and close it. Forks would inherit a process's one simulator, so for them a fork does it."""
    look = partial(_examine, factory, actions_for)
    return run_in_subprocess(look) if subprocesses and forks() and not factory.stands_in else look()


def _examine(factory: EnvFactory, actions_for: Callable[[gym.Space], Actions]) -> Findings:
    env, folder = factory(), Folder()
    try:
        with failures.exits_as_errors():
            actions = actions_for(env.action_space)
            actions.features = hooks.action_features(env)
            layout = folder.run(_layout_of, env, actions)
            saved_kwargs = hooks.saved_kwargs(env) if factory.id else {}
            render_modes = list(env.metadata.get("render_modes") or [])
    finally:
        folder.run(failures.close, env)
    changes_folder = isinstance(env, InFolder) or folder.path is not None
    time_limited, asks_for_masks = has_wrapper(env, TimeLimit), has_wrapper(env, MethodMasks)
    return Findings(layout, actions, time_limited, saved_kwargs, render_modes, changes_folder, asks_for_masks)


def _layout_of(env: gym.Env, actions: Actions) -> ObservationLayout:
    """Only a reset can tell whether action masks come with the observations."""
    layout = ObservationLayout(env.observation_space)
    with globals_kept():
        obs, info = _reset(env)
    layout.conform(obs)
    try:
        pack(Carryover(env).own_states())
    except TypeError as error:
        raise ConfigError(
            f"The environment's state_dict must hold only numbers, text, arrays, lists and dicts: {error}."
        ) from error
    if actions.choices and info.get(MASK) is not None:
        layout.mask_size = len(read_mask(info[MASK], actions))
    return layout


def _reset(env: gym.Env) -> tuple[Any, dict[str, Any]]:
    """A wrapper may make up for an old interface inside it, so that is blamed only if the reset fails."""
    no_pair = f"The environment's reset does not return an observation and an info. {hooks.OLD_GYM}"
    try:
        result = env.reset(seed=0, options=None)
    except (AssertionError, TypeError, ValueError) as error:
        if "keyword argument" in str(error) and not all(map(_takes_seed, layers(env))):
            raise ConfigError(f"The environment's reset does not take seed and options. {hooks.OLD_GYM}") from error
        if _in_wrapper(error) and any(sign in str(error) for sign in ("unpack", "returned by `env.reset()`")):
            raise ConfigError(no_pair) from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ConfigError(no_pair)
    return result


def _takes_seed(env: gym.Env) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(p.kind is p.VAR_KEYWORD for p in parameters) or {"seed", "options"} <= {p.name for p in parameters}


def _in_wrapper(error: Exception) -> bool:
    """Whether a wrapper raised it, or Gymnasium's checker, and not the environment's own code."""
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    frame = trace.tb_frame
    return isinstance(frame.f_locals.get("self"), gym.Wrapper) or frame.f_globals["__name__"].endswith("env_checker")
