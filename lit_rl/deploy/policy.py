"""A trained policy, for use outside training."""

from functools import partial
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint, private_config
from lit_rl.envs.spaces.masks import leaves_a_choice, read_mask
from lit_rl.envs.spaces.observations import Arrays, all_finite
from lit_rl.envs.spaces.saved import SpacesOnly
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import reveal
from lit_rl.utils.seeds import globals_kept
from lit_rl.utils.specs import import_class


class Policy:
    """Takes one raw observation and gives a member of the environment's action space, without exploration."""

    def __init__(self, module: RLModule) -> None:
        self.module = module
        self.observation_space, self.action_space = module.observation_space, module.action_space
        self.takes_mask = bool(module.layout.mask_size)
        self._obs: Arrays | None = None
        self._memory = np.zeros((1, module.memory_size), np.float32)
        self.reset()

    def reset(self) -> None:
        """Forget earlier observations. Call it when an episode starts."""
        self._obs, self._memory[:] = None, 0.0
        self._last_action = self.module.layout.no_action(1)

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """`action_mask` is that of the observation's `info`, and is needed if the environment gave one in training."""
        module = self.module
        frames = (*self._split(observation), *self._last_action, *self._legal(action_mask))
        self._obs = module.frames.start(frames) if self._obs is None else module.frames.push(self._obs, frames)
        action = module.greedy(self._obs, self._memory)
        if self._last_action:
            self._last_action = module.actions.as_seen(action)
        return module.actions.to_member(action)

    def _split(self, observation: Any) -> Arrays:
        layout = self.module.layout
        try:
            leaves = tuple([leaf[None] for leaf in layout.split(layout.conform(observation))])
        except ConfigError as error:
            raise ConfigError(f"The policy takes one finite observation. {error}") from None
        if not all(map(all_finite, leaves)):
            raise ConfigError("The policy takes one finite observation, but this one holds a NaN or an infinity.")
        return leaves

    def _legal(self, mask: Any) -> Arrays:
        if not self.takes_mask:
            if mask is not None and self.module.actions.choices:
                raise ConfigError("This policy was trained without action masks, so it cannot take one.")
            return ()
        if mask is None:  # What the networks say of illegal actions has never been trained.
            raise ConfigError('This policy was trained with action masks. Call policy(obs, info["action_mask"]).')
        legal = read_mask(mask, self.module.actions)[None]
        if not leaves_a_choice(legal, self.module.actions)[0]:
            raise ConfigError("The action_mask allows no action.")
        return (legal,)


def load_policy(path: str | PathLike[str], **overrides: Any) -> Policy:
    """The policy in a checkpoint file, or the best one in a run folder. No environment is built.

    Args:
        path: A run folder or a checkpoint.
        **overrides: Constructor arguments that the checkpoint could not store, such as an `encoder` given as a lambda.
    """
    saved = _read(checkpoint.find_policy(path))
    stand_in = partial(SpacesOnly, saved[checkpoint.KEY])
    unneeded = {"env": stand_in, "env_kwargs": None, "wrappers": (), "optimizer": torch.optim.Adam}
    unneeded |= dict.fromkeys(("eval_env", "eval_env_kwargs", "eval_wrappers", "test_env_kwargs"))
    return Policy(_rebuild(saved, **unneeded | overrides))


def load_module(path: Path, **overrides: Any) -> RLModule:
    """The module that wrote a checkpoint file, on the CPU and with its weights and its environment."""
    return _rebuild(_read(path), **overrides)


def _read(file: Path) -> dict[str, Any]:
    saved = checkpoint.read(file)
    return saved | {"hyper_parameters": private_config.complete(saved["hyper_parameters"], file)}


def _rebuild(saved: dict[str, Any], **overrides: Any) -> RLModule:
    algorithm = import_class("The checkpoint's algorithm", saved[checkpoint.KEY]["algorithm"], RLModule)
    # RLModule expands its own settings when it needs them. A subclass must not get a placeholder for one of its own.
    shared = signature(RLModule).parameters.keys() | overrides.keys()
    own = reveal({name: value for name, value in saved["hyper_parameters"].items() if name not in shared})
    with globals_kept():  # Building networks draws random numbers, which the caller would not expect.
        module: RLModule = algorithm(**saved["hyper_parameters"] | own | overrides)
    module.on_load_checkpoint(saved)
    module.to(saved["state_dict"][next(module.named_parameters())[0]].dtype)
    module.load_state_dict(saved["state_dict"])
    return module.eval()
