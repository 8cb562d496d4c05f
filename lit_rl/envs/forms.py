"""Finding an environment by its name, and telling which forms it comes in."""

import importlib
import inspect
import re
from abc import ABC
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lit_rl.envs import hooks
from lit_rl.envs.spaces.masks import with_method_masks
from lit_rl.utils.errors import ConfigError, blamed_on_settings, import_extra

# A name in a config may come from any file, so it picks only functions that are plainly meant to make environments.
PETTINGZOO_FUNCTIONS = ("env", "raw_env", "parallel_env")
# Below this many copies, the vector forms of Gymnasium's own tasks are no faster than single copies.
GYMNASIUM_BATCH = 8


class AnyEnv(ABC):  # noqa: B024
    """For `isinstance` and `issubclass`: an environment of Gymnasium's, single or batched, or of PettingZoo's."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return issubclass(kind, gym.Env | VectorEnv) or is_pettingzoo(kind, "AECEnv", "ParallelEnv")


def find(env_id: str) -> Callable[..., Any]:
    module, _, name = env_id.rpartition(":")
    if module == "pettingzoo":
        pettingzoo = import_extra("pettingzoo", "games")
        known = re.sub(r"_(?=v\d)", "-", name) in pettingzoo.parallel_registry
        return partial(pettingzoo.make, "parallel" if known else "aec", name)
    with blamed_on_settings(failure := f"Cannot make the environment {env_id!r}"):
        named = getattr(importlib.import_module(module), name, None) if module else None
    if isinstance(named, type):
        if issubclass(named, AnyEnv):
            return named
        if is_old_gym(named):
            raise ConfigError(f"{failure}: it is a gym.Env. {hooks.OLD_GYM}")
    elif callable(named) and (name in PETTINGZOO_FUNCTIONS or takes_num_envs(named)):
        return named
    return partial(gym.make, env_id)


def takes_num_envs(creator: Callable[..., Any]) -> bool:
    """Whether a class or a function makes a vector environment."""
    if isinstance(kind := getattr(creator, "func", creator), type):
        return issubclass(kind, VectorEnv)
    return "num_envs" in inspect.signature(creator).parameters


def registered_spec(env_id: str | None) -> EnvSpec | None:
    return gym.registry.get(env_id.rpartition(":")[2]) if env_id else None


def own_vector_form(spec: EnvSpec | None) -> Callable[..., Any] | None:
    """What an id registers as its vector form, unless that only wraps single copies."""
    if spec is None or spec.vector_entry_point is None or spec.additional_wrappers:
        return None
    make = load_env_creator(entry) if isinstance(entry := spec.vector_entry_point, str) else entry
    return None if isinstance(make, type) and issubclass(make, SyncVectorEnv | AsyncVectorEnv) else make


def make_vec(env_id: Any, **kwargs: Any) -> VectorEnv:
    """`gym.make_vec`. Where that steps single copies, they put their `action_masks()` into `info`."""
    single_copies = (spec := registered_spec(env_id)) is not None and spec.vector_entry_point is None
    wrappers: list[Any] = [with_method_masks] if single_copies else []
    return gym.make_vec(env_id, wrappers=wrappers, **kwargs)


def package_of(thing: Any) -> str:
    return getattr(thing, "__module__", "").partition(".")[0]


def is_pettingzoo(kind: type, *bases: str) -> bool:
    """This goes by name, so that PettingZoo is imported only by those who use it."""
    return any(package_of(base) == "pettingzoo" and base.__name__ in bases for base in kind.__mro__)


def is_old_gym(kind: type) -> bool:
    return any(package_of(base) == "gym" for base in kind.__mro__)
