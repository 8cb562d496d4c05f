"""Matching an algorithm to an action space."""

from collections.abc import Sequence

from gymnasium import spaces

from lit_rl.envs.actions import Actions, BoundedBoxActions, BoxActions, DiscreteActions
from lit_rl.envs.spaces.compound_actions import CompoundActions, HybridActions
from lit_rl.utils.errors import ConfigError

# What a stochastic policy can give.
ANY_ACTIONS = (DiscreteActions, BoxActions, CompoundActions)

_ADVICE: dict[type[Actions], str] = {
    DiscreteActions: "Use DQN, DiscreteDDPG, PPO, A2C or REINFORCE.",
    BoundedBoxActions: "Use SAC, TD3, DDPG, PPO, A2C or REINFORCE.",
    BoxActions: "Give the space finite bounds, or use PPO, A2C or REINFORCE.",
    HybridActions: "Use PDQN, HybridDDPG, PPO, A2C or REINFORCE.",
    CompoundActions: "Use PPO, A2C or REINFORCE.",
}


def actions_for(space: spaces.Space, algorithm: str, supported: Sequence[type[Actions]]) -> Actions:
    """The first of an algorithm's kinds of action that fits `space`."""
    for kind in supported:
        if kind.fits(space):
            return kind(space)  # type: ignore[call-arg]
    wrap = "Convert them in a wrapper, such as gymnasium.wrappers.TransformAction."
    advice = next((advice for kind, advice in _ADVICE.items() if kind.fits(space)), wrap)
    kinds = " or ".join(kind.kind for kind in supported)
    raise ConfigError(f"{algorithm} needs {kinds} actions, but this environment has {space}. {advice}")
