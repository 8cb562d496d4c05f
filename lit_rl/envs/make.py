"""Building one copy of a user's environment."""

import copy
import importlib
import inspect
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from lit_rl.envs import hooks
from lit_rl.envs.arguments import Snapshot
from lit_rl.envs.failures import SharedEnvError, exits_as_errors
from lit_rl.envs.folder import Folder, InFolder
from lit_rl.envs.generators import ArgumentGenerators, SeedsArguments
from lit_rl.envs.persistent_state import layers
from lit_rl.envs.spaces.masks import with_method_masks
from lit_rl.envs.spaces.saved import SpacesOnly
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, blamed_on_settings
from lit_rl.utils.redaction import reveal
from lit_rl.utils.specs import ClassSpec, require_saved, resolve

# A Gymnasium id, `module:Id`, `module:EnvClass`, or a function that returns an environment.
EnvSpec = str | Callable[..., gym.Env]

LIMIT = "max_episode_steps"


class EnvFactory:
    """Makes any number of copies of one environment, each with arguments, wrappers and spaces of its own.

    Attributes:
        spaces_only: Whether the environment is a placeholder that has only a checkpoint's spaces.
        time_limited: Whether it ends its own episodes after some number of steps.
        render_modes: Those that it offers.
        changes_folder: Whether a copy has been seen to change the working folder.
        asks_for_masks: Whether its masks come from an `action_masks` method.
        ignores_mask_method: Whether that method is left out, for a run that was started without it.
        in_use: The environments that vectors in this process are stepping, by the id of the unwrapped one.
    """

    def __init__(self, env: EnvSpec, env_kwargs: dict[str, Any] | None, wrappers: Sequence[ClassSpec]) -> None:
        if isinstance(env, gym.Env | VectorEnv):
            raise ConfigError(
                "env must be an id or a function that returns one new environment, such as `lambda: MyEnv()`, "
                "because training and evaluation each make their own."
            )
        require_saved("env_kwargs", env_kwargs)
        env = reveal(env) if isinstance(env, str) else env
        self.id = env if isinstance(env, str) else None
        self.spaces_only = getattr(env, "func", env) is SpacesOnly
        self._imports = Folder()  # A module may change the folder as it is imported, which happens only once.
        with exits_as_errors():
            creator = self._imports.run(_find, env) if isinstance(env, str) else resolve("env", env, gym.Env)
            resolved = [self._imports.run(resolve, "wrappers", wrapper, gym.Wrapper) for wrapper in wrappers]
        if self.spaces_only:  # Its argument is a whole checkpoint. As a method, it is shared instead of copied.
            creator = partial(creator).__call__
        self._recipe = Snapshot((creator, dict(reveal(env_kwargs or {})), resolved))
        self.time_limited = self.changes_folder = self.asks_for_masks = self.ignores_mask_method = False
        self.render_modes: list[str] = []
        self._forget_copies()

    def _forget_copies(self) -> None:
        self.in_use: WeakValueDictionary[int, gym.Env] = WeakValueDictionary()
        self._spaces: WeakValueDictionary[int, gym.Space] = WeakValueDictionary()

    def update_kwargs(self, changes: dict[str, Any]) -> None:
        creator, kwargs, wrappers = self._recipe.copy()
        self._recipe = Snapshot((creator, kwargs | changes, wrappers))

    def __call__(self, render_mode: str | None = None, training: bool = False, index: int = 0) -> gym.Env:
        """`training` and `index` tell copies apart, so that each gets random streams of its own."""
        folder = Folder(self._imports.path)
        recipe, found = self._recipe.copy_with_generators()
        generators = ArgumentGenerators(found)
        generators.seed(training, index)
        with exits_as_errors():
            env = folder.run(self._build, *recipe, render_mode)
        env = SeedsArguments(env, generators) if found else env
        return InFolder(env, folder) if folder.path or self.changes_folder else env

    def _build(self, creator: Any, kwargs: dict[str, Any], wrappers: list[Any], render_mode: str | None) -> gym.Env:
        env = _create(creator, kwargs, render_mode) if self.id is None else self._from_id(creator, kwargs, render_mode)
        self._separate(env.unwrapped)
        if render_mode and env.render_mode != render_mode:
            env.unwrapped.render_mode = render_mode
        for wrapper in wrappers:
            with blamed_on_settings(f"A wrapper refused {env}"):
                env = wrapper(env)
        if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
            raise ConfigError(f"{env} must set observation_space and action_space in its constructor.")
        for kind, setting in ((NormalizeObservation, "normalize_observations"), (NormalizeReward, "normalize_rewards")):
            if has_wrapper(env, kind):
                raise ConfigError(
                    f"The statistics of the {kind.__name__} wrapper would be neither saved nor shared with evaluation. "
                    f"Use {setting} in its place."
                )
        return env if self.ignores_mask_method else with_method_masks(env)

    def _from_id(self, creator: Callable[..., gym.Env], kwargs: dict[str, Any], render_mode: str | None) -> gym.Env:
        with blamed_on_settings(failure := f"Cannot make the environment {self.id!r}"):
            try:
                return _create(creator, kwargs, render_mode)
            except gym.error.UnregisteredEnv as error:
                hint = "For an environment of your own, write module:Id or module:EnvClass."
                raise ConfigError(f"{failure}: {error} {hint}") from error

    def _separate(self, env: gym.Env) -> None:
        """Refuse an environment that is in use. Copy a space that another copy has, since a space has a generator."""
        if id(env) in self.in_use:
            raise SharedEnvError(
                f"env gave the same {type(env).__qualname__} object twice, so the copies of training and evaluation "
                "would spoil each other's episodes. Build a new one at each call, as `lambda: MyEnv()` does. If there "
                "can be only one, set num_envs to 1 and eval_episodes to 0."
            )
        for name in ("observation_space", "action_space"):
            if isinstance(space := inspect.getattr_static(env, name, None), gym.Space):
                if id(space) in self._spaces:
                    setattr(env, name, space := copy.deepcopy(space))
                self._spaces[id(space)] = space

    def native_vector_class(self) -> Callable[..., VectorEnv] | None:
        """The environment's registered vector class, if it resets within the same step and nothing must wrap it."""
        spec = gym.registry.get(self.id.rpartition(":")[2]) if self.id else None
        if spec is None or spec.vector_entry_point is None or spec.additional_wrappers:
            return None
        if self.changes_folder or self.asks_for_masks or self._recipe.has_generators:
            return None
        entry = spec.vector_entry_point
        make: Any = load_env_creator(entry) if isinstance(entry, str) else entry
        if isinstance(make, type) and issubclass(make, SyncVectorEnv | AsyncVectorEnv):  # It only wraps single copies.
            return None
        if getattr(make, "metadata", {}).get("autoreset_mode") != AutoresetMode.SAME_STEP:
            return None
        _, kwargs, wrappers = self._recipe.copy()
        limit = {LIMIT: spec.max_episode_steps} if spec.max_episode_steps else {}  # as `make_vec` does
        usable = not wrappers and (limit or LIMIT not in kwargs)
        return partial(make, **Snapshot(spec.kwargs).copy() | limit | kwargs) if usable else None

    def __getstate__(self) -> dict[str, Any]:
        """Gymnasium's registry goes along, because a spawned process lacks the ids that were registered at run time."""
        registry = {}
        for name, spec in gym.registry.items():
            with suppress(Exception):  # It is most likely another environment's.
                registry[name] = cloudpickle.dumps(spec)
        own = {name: value for name, value in vars(self).items() if not isinstance(value, WeakValueDictionary)}
        return {"own": own, "registry": registry, "pid": os.getpid()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["own"])
        self._forget_copies()
        if state["pid"] != os.getpid():
            if self.id:  # Import the module first, or it would find its ids taken.
                Folder().run(_find, self.id)
            for name, spec in state["registry"].items():
                if name == self.id or name not in gym.registry:
                    with suppress(Exception):
                        gym.registry[name] = pickle.loads(spec)


def has_wrapper(env: gym.Env, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))


def _find(env_id: str) -> Callable[..., gym.Env]:
    module, _, name = env_id.rpartition(":")
    with blamed_on_settings(failure := f"Cannot make the environment {env_id!r}"):
        named = getattr(importlib.import_module(module), name, None) if module else None
    if isinstance(named, type) and issubclass(named, gym.Env):
        return named
    if isinstance(named, type) and _is_old_gym(named):
        raise ConfigError(f"{failure}: it is a gym.Env. {hooks.OLD_GYM}")
    return partial(gym.make, env_id)


def _create(creator: Callable[..., gym.Env], kwargs: dict[str, Any], render_mode: str | None) -> gym.Env:
    """As with `gym.make`, `render_mode` and `max_episode_steps` take effect even if `creator` has no such argument."""
    arguments = kwargs | ({"render_mode": render_mode} if render_mode else {})
    while True:
        try:
            env = creator(**arguments)
            break
        except TypeError as error:
            offered = arguments.keys() & {"render_mode", LIMIT}
            if not (refused := {name for name in offered if f"unexpected keyword argument '{name}'" in str(error)}):
                raise
            arguments = {name: value for name, value in arguments.items() if name not in refused}
    if not isinstance(env, gym.Env):
        old = f" {hooks.OLD_GYM}" if _is_old_gym(type(env)) else ""
        raise ConfigError(f"env must give a single gymnasium.Env, but gave a {type(env).__qualname__}.{old}")
    if "render_mode" in kwargs.keys() - arguments.keys():
        env.unwrapped.render_mode = kwargs["render_mode"]
    if kwargs.get(LIMIT) in (None, -1) or LIMIT in inspect.signature(creator).parameters:
        return env
    handed_on = LIMIT in arguments and has_wrapper(env, TimeLimit)  # through `**kwargs`, which may also swallow it
    return env if handed_on else TimeLimit(env, checks.count(f"env_kwargs.{LIMIT}", kwargs[LIMIT]))


def _is_old_gym(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] == "gym" for base in cls.__mro__)
