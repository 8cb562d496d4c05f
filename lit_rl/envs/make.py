"""Building copies of a user's environment: one at a time, or as the batch that it offers."""

import copy
import inspect
import math
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal
from weakref import WeakValueDictionary

import cloudpickle
import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from lit_rl.envs import forms
from lit_rl.envs.arguments import Snapshot
from lit_rl.envs.creation import LIMIT, create, create_vector
from lit_rl.envs.failures import SharedEnvError, exits_as_errors
from lit_rl.envs.folder import Folder, InFolder, VectorInFolder
from lit_rl.envs.generators import ArgumentGenerators, SeedsArguments
from lit_rl.envs.multi_agent.parallel import ParallelAgents
from lit_rl.envs.persistent_state import layers
from lit_rl.envs.spaces.masks import with_method_masks
from lit_rl.envs.spaces.saved import SpacesOnly
from lit_rl.envs.vector.single_view import SingleView
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, blamed_on_settings
from lit_rl.utils.redaction import reveal
from lit_rl.utils.specs import ClassSpec, require_saved, resolve

# A Gymnasium id, `module:Id`, `module:EnvClass`, or a function that returns an environment.
EnvSpec = str | Callable[..., Any]
Vectorize = bool | Literal["auto"]

_NORMALIZERS = {"NormalizeObservation": "normalize_observations", "NormalizeReward": "normalize_rewards"}


class EnvFactory:
    """Makes any number of copies of one environment, each with arguments, wrappers and spaces of its own.

    Attributes:
        spaces_only: Whether the environment is a placeholder that has only a checkpoint's spaces.
        time_limited: Whether it ends its own episodes after some number of steps.
        render_modes: Those that it offers.
        goal_methods: Those of the goal interface that it offers.
        changes_folder: Whether a copy has been seen to change the working folder.
        asks_for_masks: Whether its masks come from an `action_masks` method.
        ignores_mask_method: Whether that method is left out, for a run that was started without it.
        only_batched: Whether it can only be stepped as a batch.
        prefers_batched: Whether its id has a vector form that plays the same task, as far as is known.
        agents: How many agents each copy has, each of which is stepped as an environment of its own.
        is_game: Whether it is a game for two.
        trains_against_itself: Whether it is one, and has no opponent of its own.
        one_per_process: Whether a second copy could not be opened beside the first.
        in_use: The environments that vectors in this process are stepping, by the id of the unwrapped one.
    """

    def __init__(
        self,
        env: EnvSpec,
        env_kwargs: dict[str, Any] | None,
        wrappers: Sequence[ClassSpec],
        vectorize: Vectorize = "auto",
    ) -> None:
        if isinstance(env, forms.AnyEnv):
            example = "lambda num_envs: MyEnvs(num_envs)" if isinstance(env, VectorEnv) else "lambda: MyEnv()"
            raise ConfigError(
                f"env must be an id or a function that returns one new environment, such as `{example}`, "
                "because training and evaluation each make their own."
            )
        require_saved("env_kwargs", env_kwargs)
        env = reveal(env) if isinstance(env, str) else env
        self.id = env if isinstance(env, str) else None
        self.spaces_only = getattr(env, "func", env) is SpacesOnly
        self._imports = Folder()  # A module may change the folder as it is imported, which happens only once.
        with exits_as_errors():
            find: Any = forms.find if isinstance(env, str) else partial(resolve, "env", base=(gym.Env, forms.AnyEnv))
            creator = self._imports.run(find, env)
            resolved = [self._imports.run(resolve, "wrappers", each, (gym.Wrapper, VectorWrapper)) for each in wrappers]
        if self.spaces_only:  # Its argument is a whole checkpoint. As a method, it is shared instead of copied.
            creator = partial(creator).__call__
        self._recipe = Snapshot((creator, dict(reveal(env_kwargs or {})), resolved))
        self.time_limited = self.changes_folder = self.asks_for_masks = self.ignores_mask_method = False
        self.is_game = self.trains_against_itself = self.one_per_process = False
        self.render_modes: list[str] = []
        self.goal_methods: set[str] = set()
        self._choose_form(
            creator, env_kwargs or {}, resolved, checks.one_of("vectorize", vectorize, ("auto", True, False))
        )
        self._forget_copies()

    def _choose_form(self, creator: Any, kwargs: dict[str, Any], wrappers: list[Any], vectorize: Vectorize) -> None:
        self._by_id, self._vectorize, self.agents = getattr(creator, "func", None) is gym.make, vectorize, 1
        spec = forms.registered_spec(self.id) if self._by_id else None
        kinds = [getattr(each, "func", each) for each in wrappers]
        asked = vectorize is True or any(isinstance(kind, type) and issubclass(kind, VectorWrapper) for kind in kinds)
        no_single_form = spec.entry_point is None if spec else forms.takes_num_envs(creator)
        self._takes_count = not self.spaces_only and (no_single_form or (asked and self._by_id))
        self.only_batched = self._takes_count
        changed = bool(wrappers) or self._recipe.has_generators or kwargs.get(LIMIT, 1) in (None, -1)
        own = forms.own_vector_form(spec)
        if own and spec and (spec.max_episode_steps or LIMIT in kwargs):  # A `**kwargs` might swallow the limit.
            changed = changed or LIMIT not in inspect.signature(own).parameters
        self.prefers_batched, self.vector_package = bool(own and vectorize and not changed), forms.package_of(own)

    def is_batched(self, count: int, evaluation: bool = False) -> bool:
        """Whether that many copies are stepped by the environment's own vector form.

        Those of Gymnasium's tasks share one generator, so in evaluation each policy would get other episodes.
        """
        pays = self.vector_package != "gymnasium" or (count >= forms.GYMNASIUM_BATCH and not evaluation)
        return self.only_batched or (self.prefers_batched and pays)

    def check_form(self, subprocesses: object) -> None:
        """Refuse settings that cannot take effect, now that a copy has been seen."""
        if self._vectorize == (not self.only_batched) and not self.spaces_only:
            has = "only a vector form" if self.only_batched else "no vector form"
            raise ConfigError(f"The environment has {has}, so leave vectorize at auto.")
        if subprocesses and self.only_batched:
            raise ConfigError("A vector environment steps its copies itself, so leave subprocesses false.")
        if subprocesses and self.trains_against_itself:
            raise ConfigError("In self-play the opponents are in the trainer's process, so leave subprocesses false.")

    def _forget_copies(self) -> None:
        self.in_use: WeakValueDictionary[int, gym.Env] = WeakValueDictionary()
        self._spaces: WeakValueDictionary[int, gym.Space] = WeakValueDictionary()

    def update_kwargs(self, changes: dict[str, Any]) -> None:
        creator, kwargs, wrappers = self._recipe.copy()
        self._recipe = Snapshot((creator, kwargs | changes, wrappers))

    def __call__(self, render_mode: str | None = None, training: bool = False, index: int = 0) -> gym.Env:
        """`training` and `index` tell copies apart, so that each gets random streams of its own."""
        if self.only_batched:
            return SingleView(self.vector(1, render_mode, training))
        folder = Folder(self._imports.path)
        (creator, kwargs, wrappers), generators = self._own_recipe(training, index)
        with exits_as_errors():
            env = folder.run(self._create, create, creator, kwargs, render_mode)
            if not isinstance(env, gym.Env):
                self.only_batched, self.agents = True, len(env.possible_agents)
                return SingleView(self._wrap(ParallelAgents([env]), wrappers))
            self._separate(env.unwrapped)
            if render_mode and env.render_mode != render_mode:
                env.unwrapped.render_mode = render_mode
            env = folder.run(self._wrap, env, wrappers)
        if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
            raise ConfigError(f"{env} must set observation_space and action_space in its constructor.")
        env = env if self.ignores_mask_method else with_method_masks(env)
        env = SeedsArguments(env, generators) if generators.generators else env
        return InFolder(env, folder) if folder.path or self.changes_folder else env

    def vector(self, count: int, render_mode: str | None = None, training: bool = False) -> VectorEnv:
        """The environment's own vector form. With several agents, `count` is rounded up to whole copies."""
        folder = Folder(self._imports.path)
        with exits_as_errors():
            if self._takes_count or not self.only_batched:
                (creator, kwargs, wrappers), _ = self._own_recipe(training, 0)
                creator = partial(forms.make_vec, self.id) if self._by_id else creator
                envs = folder.run(self._create, create_vector, creator, kwargs, count, render_mode)
            else:
                recipes = [self._own_recipe(training, index)[0] for index in range(math.ceil(count / self.agents))]
                copies = [folder.run(self._create, create, *recipe[:2], render_mode) for recipe in recipes]
                envs, wrappers = ParallelAgents(copies), recipes[0][2]
            envs = folder.run(self._wrap, envs, wrappers)
        return VectorInFolder(envs, folder) if folder.path else envs

    def _own_recipe(self, training: bool, index: int) -> tuple[Any, ArgumentGenerators]:
        recipe, found = self._recipe.copy_with_generators()
        generators = ArgumentGenerators(found)
        generators.seed(training, index)
        return recipe, generators

    def _create(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.id is None:
            return function(*arguments)
        with blamed_on_settings(failure := f"Cannot make the environment {self.id!r}"):
            try:
                return function(*arguments)
            except gym.error.UnregisteredEnv as error:
                hint = "For an environment of your own, write module:Id or module:EnvClass."
                raise ConfigError(f"{failure}: {error} {hint}") from error

    @staticmethod
    def _wrap(env: Any, wrappers: list[Any]) -> Any:
        hint = ", which takes those of gymnasium.wrappers.vector" * isinstance(env, VectorEnv)
        for wrapper in wrappers:
            with blamed_on_settings(f"A wrapper refused {env}{hint}"):
                env = wrapper(env)
        for kind in (kind for layer in layers(env) for kind in type(layer).__mro__):
            if forms.package_of(kind) == "gymnasium" and (setting := _NORMALIZERS.get(kind.__name__)):
                raise ConfigError(
                    f"The statistics of the {kind.__name__} wrapper would be neither saved nor shared with evaluation. "
                    f"Use {setting} in its place."
                )
        return env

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
                Folder().run(forms.find, self.id)
            for name, spec in state["registry"].items():
                if name == self.id or name not in gym.registry:
                    with suppress(Exception):
                        gym.registry[name] = pickle.loads(spec)
