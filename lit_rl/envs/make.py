"""Building a user's environment, alone or as a vector."""

import importlib
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from lit_rl.envs import hooks
from lit_rl.envs.carryover import layers
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.errors import ConfigError, blamed_on_settings
from lit_rl.redaction import reveal
from lit_rl.seeds import seed_globals
from lit_rl.specs import ClassSpec, require_saved, resolve

# A Gymnasium id, `module:Id`, `module:EnvClass`, or a function that returns an environment.
EnvSpec = str | Callable[..., gym.Env]


class EnvFactory:
    """Makes any number of copies of one environment, with its arguments and wrappers."""

    def __init__(self, env: EnvSpec, env_kwargs: dict[str, Any] | None, wrappers: Sequence[ClassSpec]) -> None:
        if isinstance(env, gym.Env | VectorEnv):
            raise ConfigError(
                "env must be an id or a function that returns one new environment, such as `lambda: MyEnv()`, "
                "because training and evaluation each make their own."
            )
        require_saved("env_kwargs", env_kwargs)
        self.env = env if isinstance(env, str) else resolve("env", env, gym.Env)
        self.env_kwargs = reveal(env_kwargs or {})
        self.wrappers = [resolve("wrappers", wrapper, gym.Wrapper) for wrapper in wrappers]

    def __call__(self, render_mode: str | None = None) -> gym.Env:
        if isinstance(self.env, str):
            env = _from_id(self.env, self.env_kwargs, render_mode)
        else:
            env = self.env(**self.env_kwargs)
        if not isinstance(env, gym.Env):
            old = f" {hooks.OLD_GYM}" if _is_old_gym(type(env)) else ""
            raise ConfigError(f"env must give a single gymnasium.Env, but gave a {type(env).__qualname__}.{old}")
        if render_mode and env.render_mode != render_mode:  # A function or a class may not take it as an argument.
            env.unwrapped.render_mode = render_mode
        for wrapper in self.wrappers:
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
        return env

    def own_vector_form(self) -> Callable[..., VectorEnv] | None:
        """The environment's registered vector class, if it resets within the same step and nothing must wrap it."""
        spec = gym.registry.get(self.env.rpartition(":")[2]) if isinstance(self.env, str) else None
        if spec is None or spec.vector_entry_point is None or spec.additional_wrappers or self.wrappers:
            return None
        entry = spec.vector_entry_point
        make: Any = load_env_creator(entry) if isinstance(entry, str) else entry
        same_step = getattr(make, "metadata", {}).get("autoreset_mode") == AutoresetMode.SAME_STEP
        limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}  # as `make_vec` does
        takes_limit = limit or "max_episode_steps" not in self.env_kwargs
        return partial(make, **spec.kwargs | limit | self.env_kwargs) if same_step and takes_limit else None

    def vector(
        self,
        num_envs: int,
        enrol: Callable[[gym.Env, int], gym.Env],
        subprocesses: bool = False,
        evaluation: bool = False,
        max_steps: int | None = None,
    ) -> VectorEnv:
        """Copies that reset within the step that ends an episode, so that every step is a real transition.

        `enrol` wraps each single copy, given its index.
        """
        if not subprocesses and max_steps is None and (make := self.own_vector_form()):
            envs = make(num_envs=num_envs)
            if evaluation:
                hooks.set_evaluation(envs, 0, 1)
            return envs
        owner, seed = os.getpid(), int(torch.randint(2**62, (), generator=torch.default_generator.clone_state()))

        def member(index: int) -> gym.Env:
            if os.getpid() != owner:
                _settle_worker(np.random.SeedSequence([seed, index]).generate_state(1).item())
            env = self()
            if evaluation:
                hooks.set_evaluation(env, index, num_envs)
            return enrol(env if max_steps is None else TimeLimit(env, max_steps), index)

        vector_class = AsyncVectorEnv if subprocesses else InProcessEnvs
        members = [partial(member, index) for index in range(num_envs)]
        return vector_class(members, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)


def has_wrapper(env: gym.Env, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))


def _settle_worker(seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer, which then closes its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fork inherits Lightning's handler, which does not exit.
    torch.set_num_threads(1)  # A forked process hangs in torch's thread pool.
    seed_globals(seed)  # or all forks would draw the same numbers from them


def _is_old_gym(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] == "gym" for base in cls.__mro__)


def _from_id(env_id: str, kwargs: dict[str, Any], render_mode: str | None) -> gym.Env:
    module, _, name = env_id.rpartition(":")
    with blamed_on_settings(failure := f"Cannot make the environment {env_id!r}"):
        named = getattr(importlib.import_module(module), name, None) if module else None
        if isinstance(named, type) and issubclass(named, gym.Env):
            return named(**kwargs)
        if isinstance(named, type) and _is_old_gym(named):
            raise ConfigError(f"{failure}: it is a gym.Env. {hooks.OLD_GYM}")
        try:
            return gym.make(env_id, **dict(kwargs, render_mode=render_mode) if render_mode else kwargs)
        except gym.error.UnregisteredEnv as error:
            hint = "For an environment of your own, write module:Id or module:EnvClass."
            raise ConfigError(f"{failure}: {error} {hint}") from error
