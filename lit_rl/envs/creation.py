"""Calling what makes an environment, with the arguments that lit_rl applies where that has none."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from lit_rl.envs import forms, hooks
from lit_rl.envs.multi_agent.two_players import GAME_ARGUMENTS, TwoPlayerGame
from lit_rl.envs.persistent_state import has_wrapper
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError

LIMIT = "max_episode_steps"


def create(creator: Callable[..., Any], kwargs: dict[str, Any], render_mode: str | None) -> Any:
    """A single environment, or PettingZoo's parallel one.

    As with `gym.make`, `render_mode` and `max_episode_steps` take effect even if `creator` has no such argument.
    """
    env, taken = _call(creator, kwargs, render_mode, ("render_mode", LIMIT, *GAME_ARGUMENTS))
    if forms.is_pettingzoo(type(env), "AECEnv"):
        env = TwoPlayerGame(env, **{name: kwargs[name] for name in GAME_ARGUMENTS if name in kwargs})
    elif forms.is_pettingzoo(type(env), "ParallelEnv"):
        _require_taken(kwargs, taken, (LIMIT, *GAME_ARGUMENTS))
        return env
    elif isinstance(env, VectorEnv):
        raise ConfigError("env gave a vector environment, so it needs an argument num_envs for the number of copies.")
    elif not isinstance(env, gym.Env):
        old = f" {hooks.OLD_GYM}" if forms.is_old_gym(type(env)) else ""
        raise ConfigError(f"env must give a single gymnasium.Env, but gave a {type(env).__qualname__}.{old}")
    else:
        _require_taken(kwargs, taken, GAME_ARGUMENTS)
    if "render_mode" in kwargs.keys() - taken:
        env.unwrapped.render_mode = kwargs["render_mode"]
    if kwargs.get(LIMIT) in (None, -1) or LIMIT in inspect.signature(creator).parameters:
        return env
    handed_on = LIMIT in taken and has_wrapper(env, TimeLimit)  # through `**kwargs`, which may also swallow it
    return env if handed_on else TimeLimit(env, checks.count(f"env_kwargs.{LIMIT}", kwargs[LIMIT]))


def create_vector(creator: Callable[..., Any], kwargs: dict[str, Any], count: int, render_mode: str | None) -> Any:
    if "num_envs" in kwargs:
        raise ConfigError("Set num_envs on the model and not in env_kwargs, since evaluation needs another number.")
    envs, taken = _call(creator, kwargs | {"num_envs": count}, render_mode, ("render_mode", LIMIT))
    if LIMIT in kwargs.keys() - taken:
        raise ConfigError(f"A vector environment must truncate its own episodes, and this one takes no {LIMIT}.")
    if not isinstance(envs, VectorEnv):
        raise ConfigError(f"env takes num_envs, so it must give a VectorEnv, but gave a {type(envs).__qualname__}.")
    if missing := [n for n in ("num_envs", "single_observation_space", "single_action_space") if not hasattr(envs, n)]:
        raise ConfigError(f"{type(envs).__qualname__} must set {' and '.join(missing)} in its constructor.")
    if envs.num_envs != count:
        raise ConfigError(f"env must give as many copies as num_envs asks for, but gave {envs.num_envs} for {count}.")
    return envs


def _call(
    creator: Callable[..., Any], kwargs: dict[str, Any], render_mode: str | None, optional: tuple[str, ...]
) -> tuple[Any, set[str]]:
    """Call it without those of the `optional` arguments that it refuses. Also returns the names that it took."""
    arguments = kwargs | ({"render_mode": render_mode} if render_mode else {})
    while True:
        try:
            return creator(**arguments), set(arguments)
        except TypeError as error:
            offered = arguments.keys() & optional
            if not (refused := {name for name in offered if f"unexpected keyword argument '{name}'" in str(error)}):
                raise
            arguments = {name: value for name, value in arguments.items() if name not in refused}


def _require_taken(kwargs: dict[str, Any], taken: set[str], names: tuple[str, ...]) -> None:
    for name in kwargs.keys() - taken & set(names):
        raise ConfigError(f"The environment has no argument {name}. Remove it from env_kwargs.")
