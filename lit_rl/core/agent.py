"""A module's settings, networks and way of acting: all that is needed of it outside a fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from gymnasium import Space
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_rl.core.inference import InferenceCache, to_device
from lit_rl.core.saving import private_config
from lit_rl.core.update.compilation import CompileSetting
from lit_rl.core.update.optimizers import make_optimizer
from lit_rl.data.batches import B, map_tensors
from lit_rl.data.collector import Collector
from lit_rl.data.restorers import Restorer, restorer_for
from lit_rl.envs import probe
from lit_rl.envs.actions import Actions
from lit_rl.envs.make import EnvFactory, EnvSpec
from lit_rl.envs.spaces.action_kinds import actions_for
from lit_rl.envs.spaces.observations import Arrays, FrameStack
from lit_rl.envs.spaces.sizes import require_room
from lit_rl.envs.vector.make import make_vector
from lit_rl.envs.vector.restorable import RestorableSubEnv
from lit_rl.envs.vector.sub_env import SubEnv
from lit_rl.envs.vector.worker import Blank
from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.functional.weights import clip_gradients
from lit_rl.nn.encoders import NAMED, make_encoder
from lit_rl.nn.networks import ACTIVATIONS, Network, Trunk
from lit_rl.nn.normalizers import RewardNormalizer
from lit_rl.nn.preprocess import Observation, Preprocessor
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, hide_secrets
from lit_rl.utils.specs import ClassSpec, resolve, to_plain


class Agent(LightningModule, ABC):
    """The settings that every algorithm takes.

    Args:
        env: A Gymnasium id, `module:Id` or `module:EnvClass`. From Python, also a function that returns an environment.
        env_kwargs: Arguments for the environment, such as `max_episode_steps`.
        wrappers: Gymnasium wrappers, innermost first, each by its `class_path` and `init_args`.
        num_envs: How many environments to step together.
        subprocesses: Run each copy of the environment in a process of its own, which pays for slow ones.
        frame_stack: How many of the latest observations the networks see.
        observe_action: Let them see the last action too, which a memory cannot infer where it was drawn at random.
        total_steps: Environment steps to train for, over all environments.
        stop_at_return: Stop once the last 100 training episodes average this return.
        gamma: The discount for each step.
        normalize_observations: Standardise each element of a Box observation by running statistics.
        normalize_rewards: Scale rewards by the running spread of their discounted sum. Reported returns stay raw.
        clip_rewards: Learn from rewards clipped to plus or minus this, after any normalising.
        hidden_sizes: The widths of each network's hidden layers.
        activation: The function between those layers.
        encoder: `conv`, `embedding`, `flat`, or a torch module by its `class_path` and `init_args`. By default images
            go through convolutions, and all else is flattened.
        optimizer: A torch optimizer by its `class_path` and `init_args`.
        learning_rate: The optimizer's step size at the start.
        lr_schedule: How the learning rate falls to 0 over `total_steps`, if it does.
        max_grad_norm: Scale each network's gradient down to this norm.
        max_grad_value: Clip each element of a gradient to this size.
        compile: `true` traces acting and the whole update into graphs, or says why it cannot. `false` runs them
            eagerly. `auto` traces lit_rl's own algorithms and torch's common layers, on the CPU.
        init_from: A run folder or a checkpoint, whose weights and normalisers a new run starts from.
        eval_interval: Environment steps between evaluations, which make one epoch. A tenth of `total_steps` by default.
        eval_episodes: Episodes in each evaluation. 0 turns evaluation off.
        eval_num_envs: How many environments evaluation steps together. `num_envs` by default.
        eval_max_steps: Where evaluation cuts an episode. By default at the environment's time limit, or else at
            twice the longest training episode, and at least 10,000.
        log_interval: Environment steps between rows of metrics. A hundredth of `total_steps` by default, up to 10,000.
    """

    action_kinds: ClassVar[tuple[type[Actions], ...]]
    # If true, `act` also takes the memory of each environment, [N, memory_size], and also returns the new one.
    has_memory: ClassVar[bool] = False
    memory_size = 0

    def __init__(
        self,
        env: EnvSpec,
        *,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[ClassSpec] = (),
        num_envs: int = 1,
        subprocesses: bool = False,
        frame_stack: int = 1,
        observe_action: bool = False,
        total_steps: int = 100_000,
        stop_at_return: float | None = None,
        gamma: float = 0.99,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        clip_rewards: float | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Literal["relu", "tanh", "elu", "silu"] = "relu",
        encoder: ClassSpec | None = None,
        optimizer: ClassSpec = "torch.optim.Adam",
        learning_rate: float = 1e-3,
        lr_schedule: Literal["constant", "linear", "cosine"] = "constant",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        compile: CompileSetting = "auto",
        init_from: str | None = None,
        eval_interval: int | None = None,
        eval_episodes: int = 5,
        eval_num_envs: int | None = None,
        eval_max_steps: int | None = None,
        log_interval: int | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.save_hyperparameters()

        self.num_envs, self.subprocesses = checks.count("num_envs", num_envs), subprocesses
        self.frames = FrameStack(checks.count("frame_stack", frame_stack))
        self.total_steps = checks.count("total_steps", total_steps)
        self.stop_at_return = checks.optional(checks.finite, "stop_at_return", stop_at_return)
        self.gamma = checks.fraction("gamma", gamma)
        self.clip_rewards = checks.optional(checks.positive, "clip_rewards", clip_rewards)
        self.hidden_sizes = checks.counts("hidden_sizes", hidden_sizes)
        self.activation = checks.one_of("activation", activation, ACTIVATIONS)
        encoder = NAMED.get(encoder, encoder) if isinstance(encoder, str) else encoder
        self.encoder: Any = encoder if encoder in (None, "flat") else resolve("encoder", encoder, torch.nn.Module)
        self.build_optimizer = resolve("optimizer", optimizer, torch.optim.Optimizer)
        self.learning_rate = checks.positive("learning_rate", learning_rate)
        make_optimizer(self.build_optimizer, [torch.nn.Parameter()], self.learning_rate)  # refuses bad arguments now
        self.lr_schedule = checks.one_of("lr_schedule", lr_schedule, LR_SCHEDULES)
        self.max_grad_norm = checks.optional(checks.positive, "max_grad_norm", max_grad_norm)
        self.max_grad_value = checks.optional(checks.positive, "max_grad_value", max_grad_value)
        self.compile_setting = checks.one_of("compile", compile, ("auto", True, False))
        self.init_from = init_from
        tenth, hundredth = math.ceil(self.total_steps / 10), math.ceil(self.total_steps / 100)
        self.eval_interval = checks.optional(checks.count, "eval_interval", eval_interval) or tenth
        self.eval_episodes = checks.count("eval_episodes", eval_episodes, minimum=0)
        self.eval_num_envs = checks.optional(checks.count, "eval_num_envs", eval_num_envs) or self.num_envs
        self.eval_max_steps = checks.optional(checks.count, "eval_max_steps", eval_max_steps)
        self.log_interval = checks.optional(checks.count, "log_interval", log_interval) or min(hundredth, 10_000)

        self.make_env = EnvFactory(env, env_kwargs, wrappers)
        if self.num_envs > self.total_steps and not self.make_env.stands_in:
            raise ConfigError(
                f"num_envs is {self.num_envs:,}, so one step of all environments is more than total_steps, which is "
                f"{self.total_steps:,}. Lower num_envs, or raise total_steps."
            )
        found = probe.examine(self.make_env, self._actions_for, subprocesses)
        self.layout, self.actions, self.render_modes = found.layout, found.actions, found.render_modes
        self.observation_space, self.action_space = self.layout.space, self.actions.space
        first_layer = self.hidden_sizes[0] if self.hidden_sizes and self.encoder in (None, "flat") else 0
        require_room("observation", self.observation_space, first_layer * self.frames.size)
        self.make_env.changes_folder, self.make_env.asks_for_masks = found.changes_folder, found.asks_for_masks
        self.time_limited = found.time_limited or bool(self.make_env.own_vector_form())
        self.saved_env_kwargs = found.saved_kwargs
        if self.saved_env_kwargs:
            self.make_env.update_kwargs(self.saved_env_kwargs)
            self._set_hparams({"env_kwargs": (env_kwargs or {}) | self.saved_env_kwargs})
        if observe_action:
            self.layout.add_last_action(self.actions.choices, self.actions.continuous)
        self.preprocess = Preprocessor(self.layout, self.frames.size, normalize_observations)
        self.reward_normalizer = RewardNormalizer(self.num_envs, self.gamma) if normalize_rewards else None
        self._inference = InferenceCache()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Lightning's, with a check for damage and the doubtful settings that only the run folder keeps."""
        if isinstance(checkpoint_path, str | PathLike) and (file := Path(checkpoint_path)).is_file():
            kwargs = private_config.withheld(file) | kwargs
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @abstractmethod
    def act(self, obs: Observation, *args: Any, **kwargs: Any) -> Any:
        """The best action for each preprocessed observation, without exploration."""

    def trunk(self, extra_inputs: int = 0) -> Trunk:
        """A new encoder and hidden layers over this environment's observations, shaped by the settings."""
        return Trunk(make_encoder(self.preprocess, self.encoder), self.hidden_sizes, self.activation, extra_inputs)

    def network(self, outputs: int, extra_inputs: int = 0) -> Network:
        return Network(self.trunk(extra_inputs), outputs)

    def legal(self, obs: Observation) -> Tensor | None:
        """The action mask that came with preprocessed observations, if the environment gives one."""
        return obs[-1] if self.layout.mask_size else None

    def infer(self, method: Callable[..., Any], obs: Arrays, memory: np.ndarray | None = None) -> np.ndarray:
        """Run a method such as `act` on raw observations. It advances `memory` in place."""
        inference = self._inference.get(self, method)
        return inference(obs, memory if self.has_memory else None)

    def greedy(self, obs: Arrays, memory: np.ndarray | None = None) -> np.ndarray:
        return self.infer(self.act, obs, memory)

    def place(self, batch: B) -> B:
        """A batch on the module's device, with all its floats in the module's precision."""
        return map_tensors(lambda tensor: to_device(tensor, self), batch)

    def prepare(self, batch: B) -> B:
        """A batch as losses see it: placed, and with its observations preprocessed."""
        fields = self.place(batch)
        return type(batch)(*[self.preprocess(field, self.dtype) if type(field) is tuple else field for field in fields])

    def clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        return clip_gradients(gradients, self.max_grad_norm, self.max_grad_value)

    def new_collector(self, num_envs: int, evaluation: bool = False, max_steps: int | None = None) -> Collector:
        enrol = partial(SubEnv if evaluation else RestorableSubEnv, layout=self.layout, actions=self.actions)
        blank = Blank(self.observation_space, self.action_space)
        envs = make_vector(self.make_env, blank, num_envs, enrol, self.subprocesses, evaluation, max_steps)
        history = Restorer(envs) if evaluation else restorer_for(envs)
        return Collector(envs, self.layout, self.actions, self.frames, self.gamma, self.memory_size, history)

    def _actions_for(self, space: Space) -> Actions:
        require_room("action", space, self.hidden_sizes[-1] if self.hidden_sizes else 0)
        return actions_for(space, type(self).__name__, self.action_kinds)

    def _set_hparams(self, hp: Any) -> None:
        """Plain, or `weights_only` loading would refuse them, and before Lightning tries to copy a live object."""
        private = hide_secrets(to_plain(self._to_hparams_dict(hp)))
        self.private_settings = getattr(self, "private_settings", {}) | private  # for the run folder's config alone
        super()._set_hparams(hide(private))

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._inference.clear()  # A move or a cast replaces the tensors that traced graphs are bound to.
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_inference": InferenceCache()}
