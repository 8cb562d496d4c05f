"""The base of every algorithm: its settings, its parts, and what it gives Lightning."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core import cloning, settings
from lit_rl.core.batch_input import from_loader, read_batch
from lit_rl.core.evaluation import Evaluation, EvaluationDataset, Evaluator
from lit_rl.core.inference import Inference, InferenceCache, evaluation_mode, to_device
from lit_rl.core.peers import Peers
from lit_rl.core.saving import initial_weights
from lit_rl.core.self_play import OpponentPool
from lit_rl.core.steps import Descend, UpdateStep
from lit_rl.core.trainer import loop
from lit_rl.core.trainer.base import TrainerModule
from lit_rl.core.trainer.fit import FitCallback
from lit_rl.core.trainer.reporting import Reporter
from lit_rl.core.update.compilation import CompileSetting
from lit_rl.core.update.optimizers import make_optimizer
from lit_rl.data.batch_restorer import restorer_for
from lit_rl.data.batches import Batch, map_tensors
from lit_rl.data.clock import Clock
from lit_rl.data.collector import Collector, Step
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.data.demonstrations import Demonstrations, Source, folder_of
from lit_rl.data.environments import TrainingEnvironments
from lit_rl.data.episode_tracker import Episode
from lit_rl.data.restorers import Restorer
from lit_rl.envs import probe
from lit_rl.envs.actions import Actions
from lit_rl.envs.make import EnvFactory, EnvSpec
from lit_rl.envs.spaces.action_kinds import actions_for
from lit_rl.envs.spaces.nesting import nest, part_at, walk
from lit_rl.envs.spaces.observations import Arrays, FrameStack
from lit_rl.envs.spaces.sizes import require_room
from lit_rl.envs.vector.make import make_vector
from lit_rl.envs.vector.workers import check_subprocesses
from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.functional.weights import clip_gradients
from lit_rl.nn.encoders import NAMED, make_encoder
from lit_rl.nn.exploration import GaussianNoise
from lit_rl.nn.networks import ACTIVATIONS, Network, Trunk, mlp
from lit_rl.nn.normalizers import CentredRewardNormalizer, RewardNormalizer
from lit_rl.nn.preprocess import Observation, Preprocessor
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.memory import memory_limit
from lit_rl.utils.seeds import Stream, seed_for
from lit_rl.utils.specs import ClassSpec, resolve

AUTO_OR_SWITCH = ("auto", True, False)


class RLModule(TrainerModule):
    """A reinforcement-learning algorithm.

    A subclass builds its networks with `network`, and fills in `act`, `explore`, `update_steps` and `make_dataset`.
    It may add `sample`, `probabilities` and `values`, with the signature of `act`, which `Policy` then offers.

    Args:
        env: A Gymnasium id, `module:Id` or `module:EnvClass`. From Python, also a function that returns an environment.
            It may be a vector environment that takes `num_envs`, or one of PettingZoo's.
        env_kwargs: Arguments for the environment, such as `max_episode_steps`.
        wrappers: Gymnasium wrappers, innermost first, each by its `class_path` and `init_args`.
        eval_env: The environment for evaluation and testing, if it is not `env`. It needs the same spaces.
        eval_env_kwargs: Arguments for evaluation, laid over `env_kwargs`, such as the name of validation data.
        eval_wrappers: The wrappers for evaluation and testing, in place of `wrappers`.
        test_env_kwargs: Arguments for testing, laid over `env_kwargs`. `eval_env_kwargs` by default.
        num_envs: How many environments to step together.
        vectorize: Whether an id's vector form is used. `auto` uses it if it plays the same task as the single form.
        subprocesses: Step the copies in other processes, which pays for slow ones. `true` shares them among one for
            each core, a number among that many, and `each` gives each copy its own.
        self_play: In a game for two, `pool_size`, `interval` and `randomness` of the pool of opponents.
        frame_stack: How many of the latest observations the networks see.
        observe_action: Let them see the last action too, which a recurrent policy cannot infer if it was random.
        total_steps: Environment steps to train for, over all environments.
        stop_at_return: Stop once the last 100 training episodes average this return.
        gamma: The discount for each step.
        normalize_observations: Standardise each element of a Box by running statistics. `auto` works in any units, and
            leaves images alone. `true` is the classic form, for every Box.
        normalize_rewards: Scale rewards by the running spread of their discounted sum. `auto` works in any units,
            also centres the values, and is off with `clip_rewards` or `her`. `true` is the classic form. Reported
            returns stay raw.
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
        init_from: A run folder or a checkpoint, whose weights and normalisers a new run starts from. One of `BC`
            also decides the shape of the networks.
        clone_coef: The weight of a penalty for leaving such a clone. It is 3 by default, and fades over the run.
        eval_interval: Environment steps between evaluations, which make one epoch. A tenth of `total_steps` by default.
        eval_episodes: Episodes in each evaluation. 0 turns evaluation off.
        test_episodes: Episodes in `trainer.test`.
        eval_num_envs: How many environments evaluation steps together. `num_envs` by default.
        eval_max_steps: Where evaluation cuts an episode. By default at the environment's time limit, or else at
            twice the longest training episode, and at least 10,000.
        log_interval: Environment steps between rows of metrics. A hundredth of `total_steps` by default, up to 10,000.
    """

    action_kinds: ClassVar[tuple[type[Actions], ...]]
    # If true, `act` also takes the memory of each environment, [N, memory_size], and also returns the new one.
    has_memory: ClassVar[bool] = False
    memory_size, held_out = 0, 0.0
    # What `lit-rl tune` searches. A subclass adds to this, and takes a setting out with None.
    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
        "hidden_sizes": [[64, 64], [128, 128], [256, 256]],
    }

    def __init__(
        self,
        env: EnvSpec,
        *,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[ClassSpec] = (),
        eval_env: EnvSpec | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_wrappers: Sequence[ClassSpec] | None = None,
        test_env_kwargs: dict[str, Any] | None = None,
        num_envs: int = 1,
        vectorize: bool | Literal["auto"] = "auto",
        subprocesses: bool | int | Literal["each"] = False,
        self_play: dict[str, Any] | None = None,
        frame_stack: int = 1,
        observe_action: bool = False,
        total_steps: int = 100_000,
        stop_at_return: float | None = None,
        gamma: float = 0.99,
        normalize_observations: bool | Literal["auto"] = "auto",
        normalize_rewards: bool | Literal["auto"] = "auto",
        clip_rewards: float | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Literal["relu", "tanh", "elu", "silu"] = "relu",
        encoder: ClassSpec | None = None,
        optimizer: ClassSpec = "torch.optim.Adam",
        learning_rate: float = 1e-3,
        lr_schedule: Literal["constant", "linear", "cosine"] = "linear",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        compile: CompileSetting = "auto",
        init_from: str | None = None,
        clone_coef: float | None = None,
        eval_interval: int | None = None,
        eval_episodes: int = 5,
        test_episodes: int = 100,
        eval_num_envs: int | None = None,
        eval_max_steps: int | None = None,
        log_interval: int | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.save_hyperparameters()
        for name, default in settings.built_in(type(self)).items():
            if isinstance(default, bool) and name in self.hparams and name != "subprocesses":
                checks.switch(name, self.hparams[name])
        self.derived_settings: dict[str, Any] = {}
        given = {name: value for name, value in locals().items() if name in (*cloning.SHAPING, "clone_coef")}
        for name, value in cloning.settings_of_clone(init_from, given, settings.built_in(type(self))).items():
            given[name] = self.derive(name, value)
        hidden_sizes, activation, encoder, frame_stack, observe_action, normalize_observations = [
            given[name] for name in cloning.SHAPING
        ]

        self.num_envs, self.subprocesses = checks.count("num_envs", num_envs), check_subprocesses(subprocesses)
        self.frames = FrameStack(checks.count("frame_stack", frame_stack))
        self.clock = Clock(checks.count("total_steps", total_steps))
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
        self.compile_setting = checks.one_of("compile", compile, AUTO_OR_SWITCH)
        self.init_from = init_from
        tenth, hundredth = math.ceil(self.total_steps / 10), math.ceil(self.total_steps / 100)
        self.eval_interval = checks.optional(checks.count, "eval_interval", eval_interval) or tenth
        self.eval_episodes = checks.count("eval_episodes", eval_episodes, minimum=0)
        self.test_episodes = checks.count("test_episodes", test_episodes)
        self.eval_num_envs = checks.optional(checks.count, "eval_num_envs", eval_num_envs) or self.num_envs
        self.eval_max_steps = checks.optional(checks.count, "eval_max_steps", eval_max_steps)
        self.log_interval = checks.optional(checks.count, "log_interval", log_interval) or min(hundredth, 10_000)

        self.make_env = EnvFactory(env, env_kwargs, wrappers, vectorize)
        if self.num_envs > self.total_steps and not self.make_env.spaces_only:
            raise ConfigError(
                f"num_envs is {self.num_envs:,}, so one step of all environments is more than total_steps, which is "
                f"{self.total_steps:,}. Lower num_envs, or raise total_steps."
            )
        found = self.examine(self.make_env)
        agents = self.make_env.agents  # Each is an environment of its own.
        self.num_envs, self.eval_num_envs = (
            math.ceil(n / agents) * agents for n in (self.num_envs, self.eval_num_envs)
        )
        if self_play is not None and not (self.make_env.trains_against_itself or self.make_env.spaces_only):
            raise ConfigError("self_play is for a turn-based PettingZoo game that has no opponent in env_kwargs.")
        self.opponents = OpponentPool(self, self_play) if self.make_env.trains_against_itself else None
        self.layout, self.actions = found.layout, found.actions
        self.observation_space, self.action_space = self.layout.space, self.actions.space
        first_layer = self.hidden_sizes[0] if self.hidden_sizes and self.encoder in (None, "flat") else 0
        require_room("observation", self.observation_space, first_layer * self.frames.size)
        self.saved_env_kwargs = found.saved_kwargs
        if self.saved_env_kwargs:
            self.store_setting("env_kwargs", env_kwargs := (env_kwargs or {}) | self.saved_env_kwargs)
        self.can_play = not self.make_env.spaces_only or eval_env is not None
        self.eval_episodes *= self.can_play
        if observe_action:
            self.layout.add_last_action(self.actions.choices, self.actions.continuous)
        checks.one_of("normalize_observations", normalize_observations, AUTO_OR_SWITCH)
        own_encoder = self.encoder not in (None, "flat")
        self.preprocess = Preprocessor(self.layout, self.frames.size, normalize_observations, own_encoder)
        self.reward_normalizer: RewardNormalizer | None = None
        if checks.one_of("normalize_rewards", normalize_rewards, AUTO_OR_SWITCH) is True:
            self.reward_normalizer = RewardNormalizer(self.num_envs, self.gamma)
        elif normalize_rewards and clip_rewards is None:
            self.reward_normalizer = CentredRewardNormalizer(self.num_envs, self.gamma)

        named: dict[str, Any] = {
            "env": env,
            "env_kwargs": env_kwargs,
            "wrappers": wrappers,
            "test_env_kwargs": test_env_kwargs,
        }
        named["vectorize"] = vectorize
        named |= {"eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs, "eval_wrappers": eval_wrappers}
        self.envs = TrainingEnvironments(self.num_envs)
        self.eval_envs, self.test_envs = Evaluator(self, "evaluation", named), Evaluator(self, "test", named)
        self.run_seed = self.eval_seed = int(torch.randint(2**62, ()))  # so that `seed_everything` fixes the whole run
        self.rng = np.random.default_rng(seed_for(self.run_seed, Stream.AGENT))
        self.reporter, self.inference, self.changes = Reporter(), InferenceCache(), settings.Changes(self)
        self.weights_from: str | None = None  # "init_from" or "checkpoint", once weights have been loaded
        self._paused: Any = None  # what the last fit left for the next
        coef = checks.optional(checks.non_negative, "clone_coef", given["clone_coef"])
        self.anchor = None if coef is None else cloning.Anchor(self, coef)
        if self.anchor is not None:
            settings.require_defaults(self, ("log_std_init",), "on a policy that starts as a clone")
            self.preprocess.hold_what_has_varied()  # so that the state dict has the same keys before it is loaded

    # What an algorithm fills in

    @abstractmethod
    def act(self, obs: Observation, *args: Any, **kwargs: Any) -> Any:
        """The greedy action, from preprocessed tensors to a tensor. `greedy` is the same for raw arrays."""

    @abstractmethod
    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        """The action to take in each training environment, with all exploration, from raw arrays to an array."""

    @abstractmethod
    def update_steps(self) -> Sequence[UpdateStep]:
        """What to do with each batch, in order."""

    @abstractmethod
    def make_dataset(self) -> ExperienceDataset:
        """The stream of batches."""

    def start_from_clone(self, weights: Mapping[str, Tensor]) -> None:
        """Make the policy that of a `BC`, given its state dict."""
        raise ConfigError(f"{type(self).__name__} cannot start from a clone. DQN, DDPG, TD3, SAC, A2C and PPO can.")

    def held_out_metrics(self) -> dict[str, float]:
        """What each evaluation adds, if `held_out` is not 0."""
        return {}

    def on_env_step(self, step: Step) -> None:
        """Called after each step of the training environments."""

    def on_episode_end(self, episode: Episode) -> None:
        """Called for each training episode that this process finishes. Callbacks may have this hook too."""

    def follow_schedules(self) -> None:
        """Called before the updates that follow new environment steps, to set scheduled buffers from `progress`."""

    def schedule_metrics(self) -> dict[str, float]:
        """Scheduled values to log, such as epsilon."""
        return {}

    # What an algorithm builds on

    def make_body(self, inputs: int) -> tuple[torch.nn.Module, int]:
        """The layers between the encoder and the head of each network, and their number of outputs."""
        return mlp(inputs, self.hidden_sizes, self.activation), [inputs, *self.hidden_sizes][-1]

    def trunk(self, extra_inputs: int = 0) -> Trunk:
        """A new encoder and body for this environment's observations."""
        return Trunk(make_encoder(self.preprocess, self.encoder), self.make_body, extra_inputs)

    def network(self, outputs: int, extra_inputs: int = 0) -> Network:
        """A new trunk with a linear output layer."""
        return Network(self.trunk(extra_inputs), outputs)

    def derive(self, name: str, value: Any) -> Any:
        """Replace a setting as the model is built, also in a run's config."""
        self.store_setting(name, value)
        self.derived_settings[name], self.changes = value, settings.Changes(self)  # It is no change to track.
        return value

    def refer_to(self, source: Source) -> Demonstrations:
        """A dataset. The setting becomes an absolute path, so that a run can be resumed from any folder."""
        if folder_of(source) and "${" not in str(source):
            source = self.derive("demonstrations", str(Path(source).expanduser().absolute()))
        return Demonstrations(source, self.layout, self.actions)

    def legal(self, obs: Observation) -> Tensor | None:
        """The action mask that came with preprocessed observations, if the environment gives one."""
        return obs[-1] if self.layout.mask_size else None

    def infer(self, method: Callable[..., Any], obs: Arrays, memory: np.ndarray | None = None) -> np.ndarray:
        """Run any tensor method, such as `act` or `sample`, on raw arrays. It updates `memory` in place."""
        inference = self.inference.get(self, method)
        return inference(obs, memory if self.has_memory else None)

    def greedy(self, obs: Arrays, memory: np.ndarray | None = None) -> np.ndarray:
        """`act` on raw arrays. Evaluation and `Policy` call this."""
        return self.infer(self.act, obs, memory)

    def infer_once(self, method: Callable[..., Any], obs: Arrays, memory: np.ndarray | None = None) -> np.ndarray:
        """Like `infer`, but in evaluation mode and without tracing a graph, which only pays for a repeated shape."""
        if memory is None and self.has_memory:
            memory = np.zeros((len(obs[0]), self.memory_size), np.float32)
        with evaluation_mode(self):
            return Inference(self, method)(obs, memory if self.has_memory else None)

    def place[B: tuple](self, batch: B) -> B:
        """A batch on the module's device, with all its floats in the module's precision."""
        return map_tensors(lambda tensor: to_device(tensor, self), batch)

    def prepare[B: tuple](self, batch: B) -> B:
        """A batch as losses see it: placed, and with its observations preprocessed."""
        fields = self.place(batch)
        return type(batch)(*[self.preprocess(field, self.dtype) if type(field) is tuple else field for field in fields])

    def clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        return clip_gradients(gradients, self.max_grad_norm, self.max_grad_value)

    # The state of the run

    @cached_property
    def dataset(self) -> ExperienceDataset:
        dataset = self.make_dataset()
        size = 8 * dataset.batch_size * sum(self.hidden_sizes)  # a float32 for each activation and for its gradient
        if size > (limit := memory_limit()):
            raise ConfigError(
                f"A batch of {dataset.batch_size:,} with hidden_sizes {list(self.hidden_sizes)} needs "
                f"{size / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f} GB. Make one of them smaller."
            )
        return dataset

    @cached_property
    def peers(self) -> Peers:
        return Peers(self)

    @property
    def total_steps(self) -> int:
        return self.clock.total_steps

    @total_steps.setter
    def total_steps(self, steps: int) -> None:
        self.clock.set_total(steps)

    @property
    def env_steps(self) -> int:
        return self.clock.env_steps

    @property
    def updates(self) -> int:
        return self.clock.updates

    @property
    def progress(self) -> float:
        return self.clock.progress

    @property
    def reached_goal(self) -> bool:
        return self.clock.reached_goal

    @property
    def finished(self) -> bool:
        return self.clock.out_of_steps and not self.dataset.ready()

    # What its parts call

    def actions_for(self, space: Space) -> Actions:
        require_room("action", space, self.hidden_sizes[-1] if self.hidden_sizes else 0)
        return actions_for(space, type(self).__name__, self.action_kinds)

    def examine(self, factory: EnvFactory) -> probe.Findings:
        return probe.examine(factory, self.actions_for, self.subprocesses, max(self.num_envs, self.eval_num_envs))

    def new_collector(
        self, num_envs: int, factory: EnvFactory | None = None, evaluation: bool = False, max_steps: int | None = None
    ) -> Collector:
        join = None if evaluation or self.opponents is None else self.opponents.join
        where = self.subprocesses, evaluation, max_steps
        envs = make_vector(factory or self.make_env, self.layout, self.actions, num_envs, *where, join)
        restorer = Restorer(envs) if evaluation else restorer_for(envs)
        return Collector(envs, self.layout, self.actions, self.frames, self.gamma, self.memory_size, restorer)

    def training_seed(self) -> np.random.SeedSequence:
        return seed_for(self.run_seed, Stream.TRAINING_ENVS, self.env_steps, self.peers.rank)

    def evaluation_seed(self) -> np.random.SeedSequence:
        return seed_for(self.eval_seed, Stream.EVALUATION_ENVS)

    def observe(self, step: Step | None) -> None:
        """Update statistics after a step of the environments. `step` is None if only other ranks took one."""
        if step is None:
            self.peers.skip_step()
        else:
            frames, idle = self.frames.newest(step.obs), (step.idle,) if len(step.idle) else ()
            self.preprocess.observe(tuple(map(step.real, frames)) if idle else frames)
            if self.reward_normalizer is not None:
                self.reward_normalizer.observe(step.reward, step.discount, step.ended, *idle)
            if self.opponents is not None:
                self.opponents.observe()
            if self.anchor is not None:
                self.anchor.follow_schedule(self.progress)
            self.on_env_step(step)
            if step.episodes:
                self.peers.share_episodes(step.episodes)
        if isinstance(stage := self._stage, FitCallback) and stage.stepping:
            stage.observe(step)

    def scale_reward(self, reward: np.ndarray, discount: np.ndarray) -> np.ndarray:
        """Rewards as they are learned from. Both arrays are float32."""
        if self.reward_normalizer is not None:
            reward = self.reward_normalizer.normalize(reward, discount)
        return reward if self.clip_rewards is None else reward.clip(-self.clip_rewards, self.clip_rewards)

    def record_episodes(self, episodes: list[Episode]) -> None:
        self.reporter.episodes.add(episodes)
        if self.stop_at_return is not None and self.reporter.episodes.reached(self.stop_at_return):
            self.clock.reached_goal, self.clock.stop_at = True, self.env_steps

    def apply_settings(self) -> None:
        """Recompute whatever is derived from the settings, after one has changed."""
        if self.reward_normalizer is not None:
            self.reward_normalizer.gamma = self.gamma
        self.dataset.apply_settings()
        if isinstance(self._stage, FitCallback):
            self._stage.apply_settings()

    def load_initial_weights(self, again: bool = False) -> None:
        """Load the weights of `init_from`, unless the run has begun or a checkpoint has been loaded."""
        if self.env_steps or self.weights_from not in (None, again and "init_from"):
            return
        if self.init_from is not None:
            initial_weights.load(self, self.init_from)
            self.weights_from = "init_from"
        elif self.anchor is not None:
            raise ConfigError(initial_weights.NO_CLONE)

    def twin(self) -> RLModule:
        """A copy that can only act."""
        parts = ("dataset", "_unseen", "make_env", "envs", "eval_envs", "test_envs", "opponents")
        return copy.deepcopy(self, {id(vars(self).get(name)): None for name in parts}).eval()

    def score(self, weights: dict[str, Tensor]) -> float:
        """The `eval/return` that other weights get in this run's evaluation."""
        (twin := self.twin()).load_state_dict(weights)
        return self.eval_envs.play(self.eval_episodes, self.evaluation_seed(), twin.greedy).metrics()["return"]

    # What Lightning calls. Its other hooks are free for a subclass, which need not call `super()`.

    def forward(self, observations: Any, action_masks: Any = None) -> Any:
        """The greedy actions for a batch of raw observations, as CPU tensors that are nested as the action space is."""
        self.load_initial_weights()
        obs, space = read_batch(self, observations, action_masks), self.action_space
        actions = self.actions.to_env(self.infer_once(self.act, obs))
        return nest(space, [torch.from_numpy(part_at(actions, path)) for path, _ in walk(space)])

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A batch holds observations, or pairs of an observation and its action mask if the policy needs masks."""
        paired = self.layout.mask_size and isinstance(batch, list | tuple) and len(batch) == 2
        observations, *masks = batch if paired else [batch]
        return self(from_loader(observations, self.observation_space), *map(from_loader, masks))

    def configure_optimizers(self) -> list[Optimizer]:
        return [
            make_optimizer(self.build_optimizer, step.network.parameters(), step.learning_rate or self.learning_rate)
            for step in self.update_steps()
            if isinstance(step, Descend)
        ]

    def train_dataloader(self) -> ExperienceDataset:
        return self.dataset  # It yields whole batches in this process, so a DataLoader would only add its overhead.

    def training_step(self, dataloader_iter: Iterator[tuple[Batch | None, int, int]]) -> None:
        assert isinstance(self._stage, FitCallback)
        self._stage.train(dataloader_iter)

    def val_dataloader(self) -> EvaluationDataset | list[Any]:
        if self.eval_episodes or self.held_out:
            episodes = min(self.eval_episodes, 1) if self.trainer.fast_dev_run else self.eval_episodes
            return EvaluationDataset(self.eval_envs, episodes, self.evaluation_seed)
        if loop.is_fitting(self):
            return []
        raise ConfigError("There is nothing to validate, because eval_episodes is 0. Use trainer.test.")

    def test_dataloader(self) -> EvaluationDataset:
        """The episodes of `lit-rl evaluate`, which neither training nor evaluation has seen."""
        episodes = 1 if self.trainer.fast_dev_run else self.test_episodes
        return EvaluationDataset(self.test_envs, episodes, partial(seed_for, 0, Stream.TEST_ENVS))

    def validation_step(self, batch: Evaluation, batch_idx: int) -> None:
        """`batch` holds the episodes that were played. Their metrics are logged whatever an override does."""
        if not isinstance(batch, Evaluation):
            raise ConfigError("Evaluation plays episodes and takes no data. Choose its data with eval_env_kwargs.")

    def test_step(self, batch: Evaluation, batch_idx: int) -> None:
        RLModule.validation_step(self, batch, batch_idx)

    def on_move(self) -> None:
        self.inference.clear()  # A move or a cast replaces the tensors that traced graphs are bound to.

    def __setattr__(self, name: str, value: Any) -> None:
        # Some parts share their name with the setting that picks them, as `critic` and `noise` do.
        is_part = isinstance(value, torch.nn.Module | GaussianNoise)
        if self.is_setting(name) and not is_part and not settings.is_being_built(self):
            value = self.changes.record(name, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that a callback makes as a fit starts, such as for weight averaging, gets no replay buffer."""
        left_out = {"_stage", "peers", *["dataset"] * (self._stage is not None and not self.env_steps)}
        return {name: value for name, value in super().__getstate__().items() if name not in left_out}
