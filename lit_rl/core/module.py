"""The base of every algorithm: an agent, and how Lightning's Trainer fits it."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core import checkpoint, loop
from lit_rl.core.agent import Agent
from lit_rl.core.compilation import choose_mode, has_cpp_compiler
from lit_rl.core.evaluation import Evaluator
from lit_rl.core.learner import Learner, limit_threads, useful_threads
from lit_rl.core.optimizers import make_optimizer
from lit_rl.core.reporting import Reporter
from lit_rl.core.seeds import Stream, seed_for
from lit_rl.core.steps import Descend, UpdateStep
from lit_rl.core.team import SharedModel, Team
from lit_rl.data.batches import Batch
from lit_rl.data.collector import Collector, Episode, Step
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.observations import Arrays
from lit_rl.envs.saved_spaces import save_space
from lit_rl.errors import ConfigError, NotFiniteError
from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.specs import class_path

log = logging.getLogger("lit_rl")


class RLModule(Agent):
    """A reinforcement-learning algorithm.

    A subclass builds its networks with `network`, and fills in `act`, `explore`, `update_steps` and `make_dataset`.
    """

    def __init__(self, env: EnvSpec, **kwargs: Any) -> None:
        super().__init__(env, **kwargs)
        self._seed = int(torch.randint(2**62, ()))  # from torch's generator, so `seed_everything` fixes the whole run
        self.rng = np.random.default_rng(seed_for(self._seed, Stream.AGENT))
        self.reporter = Reporter()
        self._evaluated_at = 0
        self._least_progress = 0.0
        self._learner: Learner | None = None
        self._reached_goal = False
        self._team: Team | None = None
        self._evaluator: Evaluator | None = None
        self._resources = ExitStack()

    # What an algorithm fills in

    @abstractmethod
    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        """The action to take in each training environment."""

    @abstractmethod
    def update_steps(self) -> Sequence[UpdateStep]:
        """What to do with each batch, in order."""

    @abstractmethod
    def make_dataset(self) -> ExperienceDataset:
        """The stream of batches."""

    def on_env_step(self, step: Step) -> None:
        """Called after each step of the training environments."""

    def schedule_metrics(self) -> dict[str, float]:
        """Scheduled values to log, such as epsilon."""
        return {}

    # Where the run stands

    @cached_property
    def dataset(self) -> ExperienceDataset:
        return self.make_dataset()

    @property
    def env_steps(self) -> int:
        return self.dataset.env_steps

    @property
    def updates(self) -> int:
        return self.reporter.updates

    @property
    def progress(self) -> float:
        """From 0 to 1, for exploration schedules. It never falls, even when a resume raises `total_steps`."""
        return max(self._least_progress, self.dataset.env_steps / self.total_steps)

    @property
    def reached_goal(self) -> bool:
        return self._reached_goal

    @property
    def finished(self) -> bool:
        return (self.env_steps >= self.total_steps or self.reached_goal) and not self.dataset.ready()

    # What the dataset calls

    def make_collector(self) -> Collector:
        collector = self.new_collector(self.num_envs)
        self._resources.callback(collector.close)
        collector.reset(seed_for(self._seed, Stream.TRAINING_ENVS, self.env_steps, self.global_rank))
        return collector

    def observe(self, step: Step) -> None:
        self.preprocess.observe(self.frames.newest(step.obs))
        if self.reward_normalizer is not None:
            self.reward_normalizer.observe(step.reward, step.ended)
        self.on_env_step(step)
        if step.episodes:
            self._record(step.episodes)
        # At an epoch's end the row waits for the evaluation.
        if self.dataset.just_passed(self.log_interval) and self._learner and self.env_steps < self.dataset.stop_at:
            self._report({})

    def scale_reward(self, reward: Tensor) -> Tensor:
        return reward if self.reward_normalizer is None else self.reward_normalizer(reward)

    # Lightning's hooks, in the order of a fit

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:  # Lightning reads its limits, and starts its loggers, before it calls any hook.
            loop.adapt(trainer)
            if self.compile_setting is True and not has_cpp_compiler():
                raise ConfigError("compile is true, but no C++ compiler was found. Install one, or set it to auto.")

    def configure_callbacks(self) -> Callback:
        return loop.OnFailure(self._release)

    def setup(self, stage: str) -> None:
        self.trainer.precision_plugin.convert_module(self)  # now, or a float64 checkpoint is rounded as it loads

    def configure_optimizers(self) -> list[Optimizer]:
        return [
            make_optimizer(self.build_optimizer, step.network.parameters(), step.learning_rate or self.learning_rate)
            for step in self.update_steps()
            if isinstance(step, Descend)
        ]

    def train_dataloader(self) -> ExperienceDataset:
        return self.dataset  # It yields whole batches in this process, so a DataLoader would only add its overhead.

    def on_train_start(self) -> None:
        self._reached_goal = False
        self._record([])
        if isinstance(strategy := self.trainer.strategy, SharedModel):
            self._team = Team(strategy, self.dataset, self.reporter, self._record)
            self.rng = np.random.default_rng(seed_for(self._seed, Stream.AGENT, self.env_steps, strategy.rank))
        if self.finished:
            log.warning("This run has already finished. To go on, raise total_steps or stop_at_return.")
        self._inference.clear()
        self._pace = loop.Pace(self.trainer)
        self.dataset.patience = math.inf if self._pace.batches_limited else loop.STEP_SECONDS
        updates, batch_size = self.dataset.workload()
        threads = useful_threads(self, batch_size)
        self._resources.enter_context(limit_threads(threads))
        mode = choose_mode(self, self.compile_setting, updates, large=threads != 1)
        self._learner = Learner(self, self.update_steps, mode, self.updates)
        self.reporter.start(self.trainer)
        self._plan_epoch()

    def training_step(self, dataloader_iter: Iterator[tuple[Batch | None, int, int]]) -> None:
        learner, pace, reporter = self._learner, self._pace, self.reporter
        assert learner is not None
        if learner.refresh():
            self._inference.clear()
        schedule = None if self.lr_schedule == "constant" else LR_SCHEDULES[self.lr_schedule]
        pace.begin()
        for batch, _, _ in dataloader_iter:
            if batch is None:
                break
            if schedule is not None:
                learner.scale_learning_rates(schedule(self.env_steps / self.total_steps))
            learner.learn(batch)
            reporter.updates += 1
            if not pace.go_on():
                break

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        assert self._learner is not None
        self._learner.update.clip_in_place(optimizer)

    def on_train_batch_end(self, *args: Any) -> None:
        self._pace.save_timed_checkpoints(*args)
        if self._team is not None:
            self._team.flush()

    def on_train_epoch_end(self) -> None:
        team = self._team if self.trainer.is_global_zero else None
        if team is not None and not self.finished and not loop.is_last_epoch(self.trainer):
            self._close_epoch()
            team.catch_up()  # The other workers have not waited for the evaluation, and may have ended the run.
            if not self.finished:
                self._evaluated_at = self.env_steps
                return self._plan_epoch()
        if team is not None:
            team.strategy.finish()  # so that the last evaluation is of the final weights
        self._close_epoch()
        if self.finished:
            loop.finish(self.trainer)
            if not self.updates:
                log.warning("Nothing was learned: no batch was complete by the end. Raise total_steps.")
        self._plan_epoch()

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Lightning cannot tell the size of a batch that it does not hand over itself, so each counts the same."""
        kwargs["batch_size"] = kwargs.get("batch_size") or 1
        super().log(*args, **kwargs)

    def teardown(self, stage: str) -> None:
        self._release()

    def on_save_checkpoint(self, saved: dict[str, Any]) -> None:
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise NotFiniteError(
                f"The weights are not finite at {self.env_steps:,} environment steps, so none are saved."
            )
        own = saved[checkpoint.KEY] = {
            "format": checkpoint.FORMAT,
            "algorithm": class_path(type(self)),
            "observation_space": save_space(self.observation_space),
            "action_space": save_space(self.action_space),
            "env_steps": self.env_steps,
            "eval_return": self.reporter.latest.get("eval/return"),
        }
        if self.actions.features is not None:
            own["action_features"] = torch.tensor(self.actions.features)
        if "optimizer_states" in saved:  # absent from a weights-only checkpoint
            own["training"] = {
                "fixed": self._fixed_settings(),
                "seed": self._seed,
                "rng": self.rng.bit_generator.state,
                "torch_rng": torch.get_rng_state(),
                "progress": self.progress,
                "evaluated_at": self._evaluated_at,
                "reporter": self.reporter.state_dict(),
                "dataset": self.dataset.get_state(),
            }

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        checkpoint.own_part(saved)
        checkpoint.require_same_networks(saved["state_dict"], self.state_dict())
        if not loop.is_fitting(self):
            return
        state = checkpoint.training_state(saved)
        for name, value in self._fixed_settings().items():
            if (before := state["fixed"][name]) != value:
                raise ConfigError(f"A run must resume with its own {name}, {before}, not {value}.")
        steps = state["dataset"]["env_steps"]
        if self.total_steps < min(steps, saved["hyper_parameters"]["total_steps"]):
            raise ConfigError(
                f"total_steps counts from the run's start, so it must exceed the {steps:,} already taken."
            )
        self._seed, self._least_progress, self._evaluated_at = state["seed"], state["progress"], state["evaluated_at"]
        self.rng.bit_generator.state = state["rng"]
        torch.set_rng_state(state["torch_rng"].cpu())
        self.reporter.load_state_dict(state["reporter"])
        self.dataset.set_state(state["dataset"])

    def _fixed_settings(self) -> dict[str, Any]:
        """What a resume may not change, beyond the shapes of the weights."""
        optimizer = type(self.build_optimizer([torch.nn.Parameter()], lr=1.0)).__name__
        return {"num_envs": self.num_envs, "activation": self.activation, "optimizer": optimizer}

    def _record(self, episodes: list[Episode]) -> None:
        if self._team is not None and not self.trainer.is_global_zero:
            self._team.outbox += episodes
            return
        self.reporter.episodes.add(episodes)
        if self.stop_at_return is not None and self.reporter.episodes.reached(self.stop_at_return):
            self._reached_goal, self.dataset.stop_at = True, self.env_steps

    def _close_epoch(self) -> None:
        if self.env_steps > self._evaluated_at:
            self._report(self._evaluate() if self.eval_episodes and self.trainer.is_global_zero else {})
            self._evaluated_at = self.env_steps

    def _plan_epoch(self) -> None:
        next_evaluation = (self._evaluated_at // self.eval_interval + 1) * self.eval_interval
        self.dataset.stop_at = self.env_steps if self.reached_goal else min(next_evaluation, self.total_steps)

    def _evaluate(self) -> dict[str, float]:
        if self._evaluator is None:
            episodes = 1 if self.trainer.fast_dev_run else self.eval_episodes
            self._evaluator = self._resources.enter_context(closing(Evaluator(self, episodes)))
        result = self._evaluator(seed_for(self._seed, Stream.EVALUATION_ENVS))
        self.reporter.write_table(self.trainer, "eval/episodes", self._evaluator.played)
        return {f"eval/{name.removesuffix('_mean')}": value for name, value in result.items() if name != "episodes"}

    def _report(self, metrics: dict[str, float]) -> None:
        assert self._learner is not None
        metrics |= self._learner.read_metrics(self.env_steps) | self.schedule_metrics()
        self.reporter.write(self.trainer, self.env_steps, metrics)

    def _release(self) -> None:
        self.reporter.stop()
        vars(self).pop("_pace", None)
        self._learner = self._evaluator = self._team = self.dataset.collector = self.dataset.count_steps = None
        self.dataset.stop_at, self.dataset.patience = self.total_steps, math.inf
        self._resources.close()
