"""One copy of an environment inside a vector."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.envs import failures, hooks
from lit_rl.envs.actions import Actions
from lit_rl.envs.persistent_state import layers
from lit_rl.envs.scorekeeper import Scorekeeper
from lit_rl.envs.spaces.masks import MASK, read_mask
from lit_rl.envs.spaces.observations import ObservationLayout
from lit_rl.envs.vector.access import Operation, reach_one
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import env_seeds


class SubEnv(gym.Wrapper):
    """Converts an environment's results into exactly the types and shapes that a vector environment expects.

    An episode's last observation is copied, because in a reused array the reset that follows would overwrite
    it. `info` is cut down to what is used, because merging it is slow, and fails when a key changes its type.

    Args:
        index: This copy's place in the vector.
    """

    def __init__(self, env: gym.Env, index: int, layout: ObservationLayout, actions: Actions) -> None:
        super().__init__(env)
        self.index, self.layout, self.actions = index, layout, actions
        self._scorekeeper = Scorekeeper(env)
        self._plain_box = (layout.space.shape, layout.space.dtype) if isinstance(layout.space, gym.spaces.Box) else None
        self._ever_reset = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_spaces(self.env, seed)
        # Many environments open their simulator only at the first reset.
        with failures.exits_as_errors() if self._ever_reset else failures.blamed_on_copies():
            obs, info = self.env.reset(seed=seed, options=options)
        self._ever_reset = True
        return self.layout.conform(obs), self._reduce_info(info) | self._scorekeeper.after_reset()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except SystemExit as stop:
            raise failures.exit_error(stop) from None
        except ValueError as error:
            if "expected 5, got 4" in str(error):  # from this line, or from the same one in a wrapper
                raise ConfigError(f"The environment's step returns four values. {hooks.OLD_GYM}") from error
            raise
        reward = reward if type(reward) is float else _number(reward)
        if terminated or truncated:
            # Nothing is learned from a terminal observation, and some environments give a made-up category there.
            obs = self.layout.conform(obs, check_categories=not terminated)
            info = SubEnv._reduce_info(self, info) | self._scorekeeper.after_episode(info)
            return obs, reward, bool(terminated), bool(truncated), info
        if type(obs) is not np.ndarray or (obs.shape, obs.dtype) != self._plain_box:
            obs = self.layout.conform(obs)
        return obs, reward, False, False, self._reduce_info(info) if info or self.layout.mask_size else {}

    def reach(self, indices: Collection[int], operation: Operation, name: str, argument: Any) -> Any:
        return reach_one(self.env, operation, name, argument) if self.index in indices else None

    def close(self) -> None:
        failures.close(self.env)

    def _reduce_info(self, info: dict[str, Any]) -> dict[str, Any]:
        mask = info.get(MASK)
        if self.layout.mask_size:
            return {MASK: np.ones(self.layout.mask_size, bool) if mask is None else read_mask(mask, self.actions)}
        if mask is not None and self.actions.choices:
            raise ConfigError("The environment gives an action_mask only at times. Put one in the info of every reset.")
        return {}


def seed_spaces(env: gym.Env, seed: int) -> None:
    """An environment or a wrapper may sample its spaces, which `reset` does not seed."""
    for stream, name in enumerate(("observation_space", "action_space"), 1):
        found = {id(space): space for layer in layers(env) if (space := getattr(layer, name, None)) is not None}
        seeds = env_seeds(np.random.SeedSequence([seed, stream]), len(found))
        for space, own in zip(found.values(), reversed(seeds), strict=True):  # The innermost gets the first seed.
            space.seed(own)


def _number(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"A reward must be one number, but the environment gave {reward!r:.200}.") from error
