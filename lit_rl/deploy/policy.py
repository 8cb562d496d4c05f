"""A trained policy, for use outside training."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from lit_rl.core.batch_input import read_batch, read_masks
from lit_rl.core.evaluation import env_settings
from lit_rl.core.inference import evaluation_mode
from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint, private_config
from lit_rl.envs.multi_agent.agents import mask_of
from lit_rl.envs.spaces.observations import Arrays, all_finite
from lit_rl.envs.spaces.saved import SpacesOnly
from lit_rl.functional.values import ILLEGAL
from lit_rl.graph.traceable import is_ours
from lit_rl.nn.networks import ACTIVATIONS
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import reveal
from lit_rl.utils.seeds import globals_kept, seed_globals
from lit_rl.utils.specs import import_class

# torch's layers that act the same in training mode. lit_rl's own modules do too.
_MODELESS = (nn.Linear, nn.Conv2d, nn.LSTMCell, nn.Sequential, nn.ModuleList, nn.ModuleDict, *ACTIVATIONS.values())
_NO_OTHER_ENVS = dict.fromkeys(("eval_env", "eval_env_kwargs", "eval_wrappers", "test_env_kwargs"))
_policies_made = count()


class Policy:
    """Takes raw observations and gives members of the environment's action space.

    It acts with the model's present weights, and changes nothing in the model or in the global random generators.
    """

    def __init__(self, module: RLModule) -> None:
        if not isinstance(module, RLModule):
            raise ConfigError(f"Policy takes a model, not a {type(module).__name__}. For a saved run, use load_policy.")
        self._module = module
        module.load_initial_weights()
        self.observation_space, self.action_space = module.observation_space, module.action_space
        self.takes_mask = bool(module.layout.mask_size)
        self._mode_matters = not all(is_ours(kind) or kind in _MODELESS for kind in map(type, module.modules()))
        space = self.observation_space
        self._box_form = (space.shape, space.dtype) if isinstance(space, Box) else None
        self._rng = np.random.default_rng([torch.initial_seed(), next(_policies_made)])
        self.reset()

    @property
    def module(self) -> RLModule:
        self._module.inference.promise = None  # The caller may change it, so each call must check its graphs again.
        return self._module

    def reset(self, seed: int | None = None) -> None:
        """Forget earlier observations. Call it when an episode starts. `seed` seeds the policy's random draws."""
        self._obs: Arrays | None = None
        self._memory = np.zeros((1, self._module.memory_size), np.float32)
        self._last_action = self._module.layout.no_action(1)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def __call__(self, observation: Any, action_mask: Any = None, *, deterministic: bool = True) -> Any:
        """The action for an episode's next observation: the greedy one, or else a random draw from the policy.

        `action_mask` is that of the observation's `info`, and is needed if the environment gave one in training.
        """
        module, obs = self._module, self._read(observation, action_mask)
        if not deterministic:
            with evaluation_mode(module):
                action = self._sample(module.infer, obs, self._memory)
        elif self._mode_matters and module.training:
            with evaluation_mode(module):
                action = module.greedy(obs, self._memory)
        else:
            action = module.greedy(obs, self._memory)
        self._obs = obs
        if self._last_action:
            self._last_action = module.actions.as_input(action)
        return module.actions.to_single(action)

    def batch(self, observations: Any, action_masks: Any = None, *, deterministic: bool = True) -> Any:
        """The actions for a batch of independent observations, as NumPy arrays nested as the action space is."""
        module, obs = self._module, read_batch(self._module, observations, action_masks)
        action = module.infer_once(module.act, obs) if deterministic else self._sample(module.infer_once, obs, None)
        return module.actions.to_env(action)

    def probabilities(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """The probability of each discrete option, if this were the next observation. The episode does not advance."""
        if not self._module.actions.choices:
            raise ConfigError("Continuous actions have no probabilities. Sample them with deterministic=False.")
        method = self._method("probabilities", "action probabilities")
        return self._module.infer_once(method, self._read(observation, action_mask), self._memory.copy())[0]

    def values(self, observation: Any, action_mask: Any = None) -> Any:
        """The state's value, or each action's, if this were the next observation. The episode does not advance.

        Values are in the units of the environment's rewards. That of an illegal action is minus infinity.
        """
        module, method = self._module, self._method("values", "value estimates")
        values = module.infer_once(method, self._read(observation, action_mask), self._memory.copy())[0]
        normalizer = module.reward_normalizer
        raw = values if normalizer is None else normalizer.offset + normalizer.std * values
        return np.where(values <= ILLEGAL / 2, -np.inf, raw)[()]

    def _method(self, name: str, result: str) -> Callable[..., Any]:
        if not callable(method := getattr(self._module, name, None)):
            raise ConfigError(f"{type(self._module).__name__} gives no {result}: it has no `{name}` method.")
        return method

    def _sample(self, infer: Callable[..., np.ndarray], obs: Arrays, memory: np.ndarray | None) -> np.ndarray:
        method = self._method("sample", "random actions, so leave deterministic true")
        with globals_kept():
            seed_globals(int(self._rng.integers(2**32)), devices=self._module.device.type == "cuda")
            return infer(method, obs, memory)

    def _read(self, observation: Any, mask: Any) -> Arrays:
        """One observation as a batch of one, with its mask, the last action and the earlier frames."""
        module, layout = self._module, self._module.layout
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._box_form:
            frames: Arrays = (observation[None].copy(),)
        else:
            try:
                frames = tuple([leaf[None] for leaf in layout.split(layout.conform(observation))])
            except ConfigError as error:
                raise ConfigError(f"The policy takes one finite observation. {error}") from None
        if not all(map(all_finite, frames)):
            raise ConfigError("The policy takes one finite observation, but this one holds a NaN or an infinity.")
        frames += self._last_action
        if self.takes_mask or mask is not None:
            mask = mask_of(observation, {}) if mask is None else mask
            masks = None if mask is None else [mask]
            frames += read_masks(masks, module.actions, self.takes_mask, 'policy(obs, info["action_mask"])')
        return module.frames.start(frames) if self._obs is None else module.frames.push(self._obs, frames)


def load_policy(path: str | PathLike[str], **overrides: Any) -> Policy:
    """The policy in a checkpoint file, or the best one in a run folder. No environment is built.

    Args:
        path: A run folder or a checkpoint.
        **overrides: Constructor arguments that the checkpoint could not store, such as an `encoder` given as a lambda.
    """
    saved = _read(checkpoint.find_policy(path))
    stand_in = partial(SpacesOnly, saved[checkpoint.KEY])
    unneeded = {"env": stand_in, "env_kwargs": None, "wrappers": (), "optimizer": torch.optim.Adam}
    module = _rebuild(saved, **unneeded | _NO_OTHER_ENVS | overrides)
    module.make_env.ignores_mask_method = saved[checkpoint.KEY]["ignored_mask_method"]
    module.inference.promise = object()  # Nobody can change the module without asking the policy for it.
    return Policy(module)


def load_module(
    path: Path, test_kwargs: dict[str, Any] | None = None, role: str = "test", **overrides: Any
) -> RLModule:
    """The module that wrote a checkpoint file, on the CPU. Its only environment is that of `trainer.test`.

    `test_kwargs` are merged into that environment's arguments. The training environment is never built. With the
    `role` "evaluation", the module is tested where it was evaluated.
    """
    saved = _read(path)
    test_env = env_settings(saved["hyper_parameters"], role)
    if test_kwargs:
        test_env["env_kwargs"] = merged(test_env["env_kwargs"], test_kwargs)
    other_env = "env" in overrides or test_env["env"] != saved["hyper_parameters"]["env"]
    training_only = {"self_play": None} | ({"vectorize": "auto"} if other_env else {})
    return _rebuild(saved, **test_env | _NO_OTHER_ENVS | training_only | overrides)


def merged(old: Any, new: Any) -> Any:
    """`new` laid over `old`, through any nested dicts."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: merged(old.get(name), value) for name, value in new.items()}


def _read(file: Path) -> dict[str, Any]:
    saved = checkpoint.read(file)
    return saved | {"hyper_parameters": private_config.complete(saved["hyper_parameters"], saved)}


def _rebuild(saved: dict[str, Any], **overrides: Any) -> RLModule:
    algorithm = import_class("The checkpoint's algorithm", saved[checkpoint.KEY]["algorithm"], RLModule)
    # Secrets are saved as placeholders. RLModule resolves those in its own settings, but a subclass needs real values.
    shared = signature(RLModule).parameters.keys() | overrides.keys()
    own = reveal({name: value for name, value in saved["hyper_parameters"].items() if name not in shared})
    started = dict.fromkeys(saved["hyper_parameters"].keys() & {"init_from"})  # It may be gone by now.
    with globals_kept():  # Building networks draws random numbers, which the caller would not expect.
        module: RLModule = algorithm(**saved["hyper_parameters"] | own | started | overrides)
    module.on_load_checkpoint(saved)
    module.to(saved["state_dict"][next(module.named_parameters())[0]].dtype)
    module.load_state_dict(saved["state_dict"])
    return module.eval()
