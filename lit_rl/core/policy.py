"""A trained policy, for use outside training."""

from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from lit_rl.core import checkpoint
from lit_rl.core.module import RLModule
from lit_rl.envs.observations import Arrays, all_finite
from lit_rl.envs.saved_spaces import SpacesOnly
from lit_rl.errors import ConfigError
from lit_rl.specs import import_class


class Policy:
    """Takes one raw observation and gives a member of the environment's action space, without exploration."""

    def __init__(self, module: RLModule) -> None:
        self.module = module
        self.observation_space, self.action_space = module.observation_space, module.action_space
        self._shapes = [leaf.shape for leaf in module.layout.leaves]
        self._obs: Arrays | None = None
        self._memory = np.zeros((1, module.memory_size), np.float32)

    def reset(self) -> None:
        """Forget earlier observations. Call it when an episode starts."""
        self._obs, self._memory[:] = None, 0.0

    def __call__(self, observation: Any) -> Any:
        module = self.module
        frames = tuple([leaf[None] for leaf in self._split(observation)])
        self._obs = module.frames.start(frames) if self._obs is None else module.frames.push(self._obs, frames)
        action = module.actions.to_env(module.greedy(self._obs, self._memory))
        return action.item() if action.ndim == 1 and action.dtype.kind != "f" else action[0, ...]

    def _split(self, observation: Any) -> Arrays:
        try:
            leaves = self.module.layout.split(observation)
            if [leaf.shape for leaf in leaves] == self._shapes and all(map(all_finite, leaves)):
                return leaves
        except (LookupError, TypeError, ValueError):
            pass
        given = np.array2string(observation, threshold=8) if isinstance(observation, np.ndarray) else observation
        raise ConfigError(
            f"The policy takes one finite observation from {self.observation_space}, but was given {given}."
        )


def load_policy(path: str | PathLike[str], **overrides: Any) -> Policy:
    """The policy in a checkpoint file, or the best one in a run folder. No environment is built.

    Args:
        path: A run folder or a checkpoint.
        **overrides: Constructor arguments that the checkpoint could not store, such as an `encoder` given as a lambda.
    """
    saved = checkpoint.read(checkpoint.find_policy(path))
    stand_in = partial(SpacesOnly, saved[checkpoint.KEY])
    unneeded = {"env": stand_in, "env_kwargs": None, "wrappers": (), "optimizer": torch.optim.Adam}
    return Policy(load_module(saved, **unneeded | overrides))


def load_module(saved: dict[str, Any], **overrides: Any) -> RLModule:
    """The module that wrote a checkpoint, on the CPU and with its weights."""
    algorithm = import_class("The checkpoint's algorithm", saved[checkpoint.KEY]["algorithm"], RLModule)
    with torch.random.fork_rng([]):  # Building networks draws random numbers, which the caller would not expect.
        module: RLModule = algorithm(**saved["hyper_parameters"] | overrides)
    module.on_load_checkpoint(saved)
    module.to(saved["state_dict"][next(module.named_parameters())[0]].dtype)
    module.load_state_dict(saved["state_dict"])
    return module.eval()
