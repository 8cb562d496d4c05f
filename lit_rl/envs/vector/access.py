"""Getting and setting attributes, and calling methods, of the environments in a vector."""

import copy
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lit_rl.envs.persistent_state import layers
from lit_rl.envs.vector.batched import BatchedEnvs
from lit_rl.utils.errors import ConfigError, did_you_mean

Operation = Literal["get", "set", "call"]


class Assignment(NamedTuple):
    """A value that was assigned to an attribute after `step` steps, or at -1 before the first reset."""

    step: int
    name: str
    value: Any
    indices: list[int] | None

    def apply(self, envs: VectorEnv) -> None:
        reach(envs, "set", self.name, self.value, self.indices)


def reach(envs: VectorEnv, operation: Operation, name: str, argument: Any, indices: Collection[int] | None) -> list:
    count = 1 if isinstance(envs, BatchedEnvs) else envs.num_envs
    if not set(chosen := range(count) if indices is None else list(indices)) <= set(range(count)):
        raise ConfigError(f"indices must be from 0 to {count - 1}, but are {indices}.")
    if isinstance(envs, BatchedEnvs):
        return [reach_one(envs.env, operation, name, argument) for _ in chosen]
    results = envs.call("reach", chosen, operation, name, argument)  # type: ignore[attr-defined]
    return [results[index] for index in chosen]


def reach_one(env: gym.Env | VectorEnv, operation: Operation, name: str, argument: Any) -> Any:
    """Act on the outermost layer that has the attribute. Gymnasium's setter would create a misspelt one."""
    owner = next((layer for layer in layers(env) if hasattr(layer, name)), None)
    if owner is None:
        raise ConfigError(f"The environment has no attribute {name}.{did_you_mean(name, dir(env.unwrapped))}")
    if operation == "set":
        return setattr(owner, name, copy.deepcopy(argument))
    return getattr(owner, name) if operation == "get" else getattr(owner, name)(*argument[0], **argument[1])
