"""A first look at an environment, which finds what would go wrong before any training."""

import inspect

import gymnasium as gym

from lit_rl.envs import hooks
from lit_rl.envs.actions import Actions
from lit_rl.envs.carryover import Carryover
from lit_rl.envs.masks import MASK, read_mask
from lit_rl.envs.observations import ObservationLayout
from lit_rl.errors import ConfigError
from lit_rl.packing import pack
from lit_rl.seeds import globals_kept


def layout_of(env: gym.Env, actions: Actions) -> ObservationLayout:
    """Only a reset can tell whether action masks come with the observations."""
    layout = ObservationLayout(env.observation_space)
    parameters = inspect.signature(env.unwrapped.reset).parameters.values()
    if not (any(p.kind is p.VAR_KEYWORD for p in parameters) or {"seed", "options"} <= {p.name for p in parameters}):
        raise ConfigError(f"The environment's reset does not take seed and options. {hooks.OLD_GYM}")
    with globals_kept():
        result = env.unwrapped.reset(seed=0)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ConfigError(f"The environment's reset does not return an observation and an info. {hooks.OLD_GYM}")
        obs, info = result if env is env.unwrapped else env.reset()
    layout.conform(obs)
    try:
        pack(Carryover(env).get(seeded=True))
    except TypeError as error:
        raise ConfigError(
            f"The environment's state_dict must hold only numbers, text, arrays, lists and dicts: {error}."
        ) from error
    if actions.choices and info.get(MASK) is not None:
        layout.mask_size = len(read_mask(info[MASK], actions))
    return layout
