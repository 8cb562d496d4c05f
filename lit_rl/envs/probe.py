"""Opening one copy of an environment before training, to learn its spaces and to find mistakes early."""

import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from lit_rl.envs import failures, hooks
from lit_rl.envs.actions import Actions
from lit_rl.envs.folder import Folder, InFolder
from lit_rl.envs.goals import goal_methods
from lit_rl.envs.make import EnvFactory
from lit_rl.envs.multi_agent.two_players import TwoPlayerGame
from lit_rl.envs.persistent_state import PersistentState, has_wrapper, layers
from lit_rl.envs.spaces.masks import MASK, MethodMasks, read_mask, require_unchanged_actions
from lit_rl.envs.spaces.observations import ObservationLayout
from lit_rl.envs.spaces.saved import require_same_features, require_same_masks, require_same_space
from lit_rl.envs.vector.single_view import SingleView
from lit_rl.envs.vector.workers import Subprocesses, forks, run_in_subprocess, worker_count
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.packing import pack
from lit_rl.utils.seeds import globals_kept


@dataclass
class Findings:
    layout: ObservationLayout
    actions: Actions
    saved_kwargs: dict[str, Any]
    traits: dict[str, Any]  # attributes for the factory


def examine(
    factory: EnvFactory, actions_for: Callable[[gym.Space], Actions], subprocesses: Subprocesses, most_copies: int
) -> Findings:
    """Open a copy, reset it and close it. With forked subprocesses a fork does so, or they would inherit its state."""
    look, forked = partial(_examine, factory, actions_for), subprocesses and forks() and not factory.spaces_only
    found = run_in_subprocess(look) if forked else look()
    vars(factory).update(found.traits)
    factory.check_form(subprocesses)
    factory.prefers_batched &= not (
        factory.only_batched or subprocesses or factory.changes_folder or factory.asks_for_masks
    )
    if factory.prefers_batched and factory.vector_package != "lit_rl":
        factory.prefers_batched = _plays_the_same_task(factory, found, actions_for)
    if subprocesses is True and worker_count(True, most_copies) < most_copies and not factory.spaces_only:
        factory.one_per_process = not _opens_twice(factory)
    if found.saved_kwargs:
        factory.update_kwargs(found.saved_kwargs)
    return found


def require_same(layout: ObservationLayout, actions: Actions, new_layout: ObservationLayout, new: Actions) -> None:
    """Refuse an environment whose observations or actions mean something else to a policy."""
    require_same_space("observation", layout.space, new_layout.space)
    require_same_space("action", actions.space, new.space)
    require_same_masks(layout.mask_size, new_layout.mask_size)
    require_same_features(actions.features, new.features)


def _plays_the_same_task(factory: EnvFactory, single: Findings, actions_for: Callable[[gym.Space], Actions]) -> bool:
    """Whether an id's vector form takes the same arguments, and has the same spaces and masks. Atari's does not."""
    try:
        with globals_kept():
            batched = _examine(factory, actions_for, SingleView(factory.vector(1)))
        require_same(single.layout, single.actions, batched.layout, batched.actions)
    except Exception as error:
        log.debug("The vector form of %s is not used: %s", factory.id, error)
        return False
    return True


def _opens_twice(factory: EnvFactory) -> bool:
    def open_two() -> None:
        with closing(factory()) as first, closing(factory(index=1)) as second:
            first.reset(seed=0)
            second.reset(seed=1)

    try:
        run_in_subprocess(open_two)
    except Exception as error:
        log.debug("Each copy of the environment gets a process, since a second one failed: %s", error)
        return False
    return True


def _examine(factory: EnvFactory, actions_for: Callable[[gym.Space], Actions], env: gym.Env | None = None) -> Findings:
    env, folder = env or factory(), Folder()
    try:
        with failures.exits_as_errors():
            actions = actions_for(env.action_space)
            actions.features = hooks.action_features(env)
            layout = folder.run(_layout_of, env, actions)
            saved_kwargs = hooks.saved_kwargs(env) if factory.id else {}
            render_modes = list(env.metadata.get("render_modes") or [])
    finally:
        folder.run(failures.close, env)
    game = env.unwrapped if isinstance(env.unwrapped, TwoPlayerGame) else None
    if game is not None and not game.has_own_opponent:
        game.require_unchanged_by(env)
    traits = {
        "time_limited": has_wrapper(env, TimeLimit),
        "only_batched": factory.only_batched,
        "agents": factory.agents,
        "goal_methods": goal_methods(env.envs if isinstance(env, SingleView) else env),
        "is_game": game is not None,
        "trains_against_itself": game is not None and not game.has_own_opponent,
        "render_modes": render_modes,
        "changes_folder": isinstance(env, InFolder) or folder.path is not None,
        "asks_for_masks": has_wrapper(env, MethodMasks),
    }
    return Findings(layout, actions, saved_kwargs, traits)


def _layout_of(env: gym.Env, actions: Actions) -> ObservationLayout:
    """This resets the environment, since only that shows whether it gives action masks."""
    layout = ObservationLayout(env.observation_space)
    with globals_kept():
        obs, info = _reset(env)
    layout.conform(obs)
    try:
        pack(PersistentState(env).state_dicts())
    except TypeError as error:
        raise ConfigError(
            f"The environment's state_dict must hold only numbers, text, arrays, lists and dicts: {error}."
        ) from error
    if actions.choices and info.get(MASK) is not None:
        with globals_kept():
            require_unchanged_actions(env)
        layout.mask_size = len(read_mask(info[MASK], actions))
    return layout


def _reset(env: gym.Env) -> tuple[Any, dict[str, Any]]:
    """A wrapper may adapt the old gym interface, so that interface is reported only if the reset fails."""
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
