"""The base of every algorithm: an agent, and how Lightning's Trainer fits it."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.evaluation import Evaluator
from lit_rl.core.run import Run
from lit_rl.core.steps import Descend, UpdateStep
from lit_rl.core.team import SharedModel, Team
from lit_rl.core.trainer import loop
from lit_rl.core.trainer.interrupts import Interrupts
from lit_rl.core.update import ranks
from lit_rl.core.update.compilation import traces_updates
from lit_rl.core.update.learner import Learner, useful_threads
from lit_rl.core.update.learning_rates import LearningRates
from lit_rl.core.update.optimizers import make_optimizer, parameters_of
from lit_rl.data.batches import Batch
from lit_rl.data.collector import Collector, Episode, Step
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.graph.processor import limit_threads
from lit_rl.utils.redaction import command_scrubbed
from lit_rl.utils.seeds import get_globals, globals_kept, set_globals

log = logging.getLogger("lit_rl")


class RLModule(Run):
    """A reinforcement-learning algorithm.

    A subclass builds its networks with `network`, and fills in `act`, `explore`, `update_steps` and `make_dataset`.
    """

    fit_attributes = ("_learner", "_team", "_evaluator", "_resources", "_pace", "_interrupts", "_rates", "_paused")

    def __init__(self, env: EnvSpec, **kwargs: Any) -> None:
        super().__init__(env, **kwargs)
        self._learner: Learner | None = None
        self._reached_goal = self._evaluating = self._stepping = False
        self._team: Team | None = None
        self._evaluator: Evaluator | None = None
        self._interrupts: Interrupts | None = None
        self._rates: LearningRates | None = None
        self._paused: dict[str, Any] | None = None  # what the last fit left for the next
        self._resources = ExitStack()

    # What an algorithm fills in

    @abstractmethod
    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        """The action to take in each training environment."""

    @abstractmethod
    def update_steps(self) -> Sequence[UpdateStep]:
        """What to do with each batch, in order."""

    def on_env_step(self, step: Step) -> None:
        """Called after each step of the training environments."""

    def follow_schedules(self) -> None:
        """Called before updates, to bring the buffers that losses read up to date with `progress`."""

    def schedule_metrics(self) -> dict[str, float]:
        """Scheduled values to log, such as epsilon."""
        return {}

    # What the fit is doing

    @property
    def reached_goal(self) -> bool:
        return self._reached_goal

    @property
    def finished(self) -> bool:
        return (self.env_steps >= self.total_steps or self.reached_goal) and not self.dataset.ready()

    @property
    def evaluating(self) -> bool:
        return self._evaluating

    @property
    def between_updates(self) -> bool:
        """If so, the run can be saved as it is."""
        return not self._stepping or self.dataset.waiting

    # What the dataset calls

    def make_collector(self) -> Collector:
        collector = self.new_collector(self.num_envs)
        self._resources.callback(collector.close)
        return collector

    def observe(self, step: Step | None) -> None:
        """`step` is None where this rank waits while others act."""
        if step is None:
            for normalizer in ranks.normalizers_of(self):
                normalizer.update(np.zeros((0, *normalizer.mean.shape)))
        else:
            self.preprocess.observe(self.frames.newest(step.obs))
            if self.reward_normalizer is not None:
                self.reward_normalizer.observe(step.reward, step.ended)
            self.on_env_step(step)
            if step.episodes:
                self._collect(step.episodes)
        # At an epoch's end the row waits for the evaluation.
        if self.dataset.just_passed(self.log_interval) and self._learner and self.env_steps < self.dataset.stop_at:
            self._report({})

    def scale_reward(self, reward: Tensor) -> Tensor:
        if self.reward_normalizer is not None:
            reward = self.reward_normalizer(reward)
        return reward if self.clip_rewards is None else reward.clamp(-self.clip_rewards, self.clip_rewards)

    # Lightning's hooks, in the order of a fit

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:  # Lightning reads its limits, and starts its loggers, before it calls any hook.
            loop.adapt(trainer)

    def configure_callbacks(self) -> Callback:
        return loop.OnFailure(self._release_after)

    def prepare_data(self) -> None:
        """The last hook before Lightning starts the loggers. W&B records the command line, which may hold a secret."""
        with command_scrubbed():
            for logger in self.trainer.loggers:
                if isinstance(logger, WandbLogger):
                    _ = logger.experiment

    def setup(self, stage: str) -> None:
        self.trainer.precision_plugin.convert_module(self)  # now, or a float64 checkpoint is rounded as it loads

    def on_fit_start(self) -> None:
        paused, self._paused = self._paused, None
        if self.trainer.ckpt_path is None:
            self.load_initial_weights()
            if paused is not None:
                self._go_on_from(paused)
        self.heed_settings()

    def _go_on_from(self, paused: dict[str, Any]) -> None:
        """Lightning builds new optimizers for each fit, but a second fit of one model continues the first."""
        set_globals(paused["globals"])
        for optimizer, state in zip(self.trainer.optimizers, paused["optimizers"], strict=False):
            optimizer.state.update({weight: state[weight] for weight in parameters_of(optimizer) if weight in state})
            optimizer.load_state_dict(optimizer.state_dict())  # which casts it to the weights' precision and device

    def take_up_settings(self) -> None:
        super().take_up_settings()
        if self._rates is not None:
            self._rates.set(LR_SCHEDULES[self.lr_schedule](self.env_steps / self.total_steps), self._learning_rates())
            self._plan_epoch()

    def _learning_rates(self) -> list[float]:
        return [step.learning_rate or self.learning_rate for step in self.update_steps() if isinstance(step, Descend)]

    def configure_optimizers(self) -> list[Optimizer]:
        return [
            make_optimizer(self.build_optimizer, step.network.parameters(), step.learning_rate or self.learning_rate)
            for step in self.update_steps()
            if isinstance(step, Descend)
        ]

    def train_dataloader(self) -> ExperienceDataset:
        return self.dataset  # It yields whole batches in this process, so a DataLoader would only add its overhead.

    def on_train_start(self) -> None:
        self._reached_goal = self._evaluating = self._stepping = False
        self._record([])
        self._join_ranks()
        if isinstance(strategy := self.trainer.strategy, SharedModel):
            self._team = Team(strategy, self.dataset, self.reporter, self._record)
            self._branch_off()
        if self.finished:
            log.warning("This run has already finished. To go on, raise total_steps or stop_at_return.")
        self._inference.clear()
        self.default_dtype = torch.get_default_dtype()
        self._pace = loop.Pace(self.trainer)
        self.dataset.clock = self._pace.clock
        self.dataset.patience = math.inf if self._pace.batches_limited else loop.STEP_SECONDS
        if self.compile_setting is True:
            self.dataset.use_device(self.device)
            self._resources.callback(self.dataset.use_device, None)
        self._resources.enter_context(limit_threads(useful_threads(self, self.dataset.batch_size)))
        self._learner = Learner(self, self.update_steps, traces_updates(self, self.compile_setting), self.updates)
        self._rates = LearningRates(self.trainer.optimizers, self._learning_rates())
        if self._team is None or self.trainer.is_global_zero:
            self._interrupts = self._resources.enter_context(closing(Interrupts(self.trainer, self)))
        if not self.finished:  # Open all environments now, so that one that cannot be opened twice fails at once.
            self.dataset.open()
            if self.eval_episodes and self.trainer.is_global_zero:
                with globals_kept():  # Many simulators connect only at their first reset.
                    self._open_evaluator().collector.reset(self.evaluation_seed())
        self.reporter.start(self.trainer)
        self._plan_epoch()

    def training_step(self, dataloader_iter: Iterator[tuple[Batch | None, int, int]]) -> None:
        learner, pace, reporter, dataset = self._learner, self._pace, self.reporter, self.dataset
        assert learner is not None
        assert self._rates is not None
        self.heed_settings()
        if learner.refresh():
            self._inference.clear()
        schedule = None if self.lr_schedule == "constant" else LR_SCHEDULES[self.lr_schedule]
        scheduled_at = -1
        pace.begin()
        self._stepping = True
        for batch, _, _ in loop.fetched_in_full_precision(dataloader_iter, self.trainer):
            if batch is None:
                break
            if scheduled_at != dataset.env_steps:
                scheduled_at = dataset.env_steps
                self.follow_schedules()
                if schedule is not None:
                    self._rates.set(schedule(scheduled_at / self.total_steps))
            dataset.learned(results := learner.learn(batch))
            reporter.updates += 1
            reporter.losses |= results
            if learner.on_cpu:  # Elsewhere that would wait for the device, so it is left to the next row of metrics.
                reporter.check_losses(dataset.env_steps)
            if dataset.env_steps >= dataset.pause_at or not pace.go_on():
                break
        self._stepping = False

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        assert self._learner is not None
        self._learner.update.clip_in_place(optimizer)

    def on_train_batch_end(self, *args: Any) -> None:
        self._pace.save_skipped_checkpoints(*args)
        if self._team is not None:
            self._team.flush()
        if self._interrupts is not None:
            self._interrupts.check()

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

    def on_train_end(self) -> None:
        if self._interrupts is not None:
            self._interrupts.close()  # before Lightning puts back the handlers that it found

    def teardown(self, stage: str) -> None:
        self._release()

    def _collect(self, episodes: list[Episode]) -> None:
        if self.dataset.ranks > 1 or (self._team is not None and not self.trainer.is_global_zero):
            self.reporter.outbox += episodes
        else:
            self._record(episodes)

    def _record(self, episodes: list[Episode]) -> None:
        self.reporter.episodes.add(episodes)
        if self.stop_at_return is not None and self.reporter.episodes.reached(self.stop_at_return):
            self._reached_goal, self.dataset.stop_at = True, self.env_steps

    def _close_epoch(self) -> None:
        if self.env_steps > self._evaluated_at or self.updates > self._evaluated_updates:
            self._report(self._evaluate() if self.eval_episodes and self.trainer.is_global_zero else {})
            self._evaluated_at, self._evaluated_updates = self.env_steps, self.updates

    def _plan_epoch(self) -> None:
        next_evaluation = (self._evaluated_at // self.eval_interval + 1) * self.eval_interval
        self.dataset.stop_at = self.env_steps if self.reached_goal else min(next_evaluation, self.total_steps)

    def score(self, weights: dict[str, Tensor]) -> float:
        """The `eval/return` that other weights get in this fit's evaluation."""
        evaluator = self._open_evaluator()
        evaluator.act = self.with_weights(weights).greedy
        try:
            return self._play(evaluator)["return_mean"]
        finally:
            evaluator.act = self.greedy

    def _open_evaluator(self) -> Evaluator:
        if self._evaluator is None:
            episodes = 1 if self.trainer.fast_dev_run else self.eval_episodes
            with globals_kept():
                self._evaluator = self._resources.enter_context(closing(Evaluator(self, episodes)))
        return self._evaluator

    def _play(self, evaluator: Evaluator) -> dict[str, float]:
        self._evaluating = True  # and still so after an exception, for the save that follows
        if self._interrupts is not None and self._interrupts.alone:
            self._interrupts.check()
        result = evaluator(self.evaluation_seed())
        self._evaluating = False
        return result

    def _evaluate(self) -> dict[str, float]:
        self._play(evaluator := self._open_evaluator())
        self.reporter.write_table(self.trainer, "eval/episodes", evaluator.played)
        return evaluator.metrics("eval")

    def _report(self, metrics: dict[str, float]) -> None:
        if self.dataset.ranks > 1:
            episodes, metrics = self.reporter.pool(self.dataset.gather, metrics)
            self._record(episodes)
        self.reporter.write(self.trainer, self.env_steps, metrics | self.schedule_metrics())

    def _release_after(self, exception: BaseException) -> None:
        with suppress(Exception):  # A broken environment may not close, and other callbacks are still to run.
            self._release()

    def _release(self) -> None:
        self.reporter.stop()
        if self._learner is not None:
            states = [dict(optimizer.state) for optimizer in self.trainer.optimizers]
            self._paused = {"optimizers": states, "globals": get_globals()}
        vars(self).pop("_pace", None)
        self._inference.clear()  # whose graphs were planned for this fit's threads
        self._learner = self._evaluator = self._team = self._interrupts = self._rates = self.dataset.count_steps = None
        self.dataset.suspend()
        self.dataset.stop_at, self.dataset.patience, self.dataset.pause_at = self.total_steps, math.inf, math.inf
        self._resources.close()
