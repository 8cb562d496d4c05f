"""What an environment may offer beyond Gymnasium's interface. docs/configuration.md describes each of these."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from lit_rl.envs.folder import Folder, InFolder
from lit_rl.utils.errors import ConfigError

# The key in an episode's last `info` of a dict: numbers to average into metrics, and text for a table.
SUMMARY = "episode_summary"

OLD_GYM = (
    "That is the old gym interface. Subclass gymnasium.Env, with Gymnasium's spaces; let reset(self, *, seed=None, "
    "options=None) return (observation, info); and let step return (observation, reward, terminated, truncated, info)."
)


def action_features(env: gym.Env) -> np.ndarray | None:
    """One row of features for each Discrete action."""
    features = getattr(env.unwrapped, "action_features", None)
    if features is None or env.action_space != env.unwrapped.action_space:  # A wrapper has changed the actions.
        return None
    features = np.asarray(features)
    if features.ndim != 2 or len(features) != getattr(env.action_space, "n", None):
        raise ConfigError(f"action_features needs a row for each of {env.action_space}, but is {features.shape}.")
    return features


def saved_kwargs(env: gym.Env) -> dict[str, Any]:
    """Arguments that rebuild the environment without the files that it has read."""
    return getattr(env.unwrapped, "saved_kwargs", {})


def set_evaluation(env: gym.Env | VectorEnv, copy: int, copies: int) -> None:
    """Tell an environment that it is for evaluation, and which of how many it is."""
    if hasattr(env.unwrapped, "set_evaluation"):
        folder = env.folder if isinstance(env, InFolder) else Folder()
        folder.run(env.unwrapped.set_evaluation, copy, copies)
