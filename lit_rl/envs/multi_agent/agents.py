"""What the agents of a PettingZoo environment have in common."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space

from lit_rl.envs.spaces.masks import MASK
from lit_rl.utils.errors import ConfigError


def shared_spaces(env: Any) -> tuple[Space, Space]:
    """The observation space and the action space, which must be the same for all agents."""
    first, *others = env.possible_agents
    for other in others:
        for space_of in (env.observation_space, env.action_space):
            if space_of(other) != space_of(first):
                raise ConfigError(
                    f"One policy plays all agents, so they need the same spaces, but {first} has {space_of(first)} and "
                    f"{other} has {space_of(other)}. SuperSuit's pad_observations_v0 and pad_action_space_v0 help."
                )
    return env.observation_space(first), env.action_space(first)


def mask_of(obs: Any, info: Mapping[str, Any]) -> Any:
    """PettingZoo puts an action mask into the observation, or else into `info`."""
    return obs[MASK] if isinstance(obs, Mapping) and MASK in obs else info.get(MASK)
