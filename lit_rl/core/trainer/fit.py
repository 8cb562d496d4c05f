"""The callback that a module brings to a fit. An epoch is the stretch between two evaluations."""

import inspect
import math
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lit_rl.core.steps import Descend, Follow
from lit_rl.core.trainer import loop
from lit_rl.core.trainer.closing_message import print_outcome
from lit_rl.core.trainer.health import HealthCheck
from lit_rl.core.trainer.interrupts import Interrupts
from lit_rl.core.trainer.progress import replace_default_bar
from lit_rl.core.trainer.stage import StageCallback
from lit_rl.core.trainer.step_limiter import StepLimiter
from lit_rl.core.update.learner import Learner, useful_threads
from lit_rl.core.update.optimizers import replace_gradients, require_one_for_each_step
from lit_rl.data.batches import Batch
from lit_rl.data.collector import Step
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.data.episode_tracker import AGENT_STEPS, Episode
from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.graph.optimizer import parameters_of
from lit_rl.graph.processor import limit_threads
from lit_rl.nn.networks import follow
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.seeds import get_globals, set_globals

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule


class FitCallback(StageCallback):
    """Opens the environments, runs updates, evaluates, reports and stops."""

    def __init__(self, trainer: Any, module: RLModule) -> None:
        super().__init__(trainer, module)
        self.clock, self.epoch_loop = module.clock, trainer.fit_loop.epoch_loop
        self.learner: Learner | None = None  # built at the first step, once callbacks have set the model up
        self.interrupts: Interrupts | None = None
        self.rates = module.changes.learning_rates
        self.started = self.stepping = self._row_due = False
        self._follows: list[Follow] = []  # those that count environment steps
        self._episodes: list[Episode] = []  # those that `on_episode_end` is still to get

    @property
    def between_updates(self) -> bool:
        """If so, the run can be saved as it is."""
        return not self.stepping or self.module.dataset.waiting

    # Starting

    def install(self) -> None:
        if "dataloader_iter" not in inspect.signature(self.module.training_step).parameters:
            raise ConfigError(
                "An override of training_step must be `training_step(self, dataloader_iter)` and call `super()`, since "
                "one step runs many updates. To change what is learned, override a loss or update_steps."
            )
        replace_default_bar(self.trainer)
        super().install()
        # `_evaluate` starts each validation, since Lightning would skip it in an epoch that `max_steps` cuts short.
        self.held.enter_context(loop.overridden(self.epoch_loop, "_should_check_val_fx", lambda *_: False))
        self.held.enter_context(loop.overridden(self.trainer.precision_plugin, "_clip_gradients", self._clip))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        paused, module._paused, module.reporter.loaded_steps = module._paused, None, None
        if trainer.ckpt_path is None:
            module.load_initial_weights(again=True)  # now in the Trainer's precision
            if paused is not None:
                self._continue(*paused)
        module.changes.apply()
        self._torch_state = torch.get_rng_state()

    def _continue(self, optimizer_states: list[dict[Any, Any]], generators: dict[str, Any]) -> None:
        """Lightning builds new optimizers for each fit, but a second fit of one model continues the first."""
        set_globals(generators)
        for optimizer, state in zip(self.trainer.optimizers, optimizer_states, strict=False):
            optimizer.state.update({weight: state[weight] for weight in parameters_of(optimizer) if weight in state})
            optimizer.load_state_dict(optimizer.state_dict())  # which casts it to the weights' precision and device

    def on_train_start(self, trainer: Any, module: Any) -> None:
        clock, peers, dataset, held = self.clock, module.peers, module.dataset, self.held
        self._check_loader(trainer.train_dataloader)
        require_one_for_each_step(trainer.optimizers, module.update_steps())
        self.started, clock.reached_goal, clock.now = True, False, peers.timer()
        module.record_episodes([])
        peers.join()
        if module.finished:
            log.warning("This run has already finished. To go on, raise total_steps or stop_at_return.")
        module.inference.clear()
        self._dtype, self.limiter = torch.get_default_dtype(), StepLimiter(trainer, clock)
        self.rates.attach(trainer.optimizers, self._learning_rates())
        held.callback(self.rates.detach)
        self._listeners = [each for each in trainer.callbacks if hasattr(each, "on_episode_end")]
        self._wants_episodes = bool(self._listeners) or type(module).on_episode_end.__module__ != "lit_rl.core.module"
        held.callback(module.envs.close)
        held.callback(dataset.on_fit_end)
        dataset.on_fit_start(module.device if module.compile_setting is True else None)
        held.enter_context(limit_threads(useful_threads(module, dataset.batch_size)))
        if peers.takes_part:
            self.interrupts = held.enter_context(closing(Interrupts(self)))
        if not module.finished:  # Open all environments now, so that one that cannot be opened twice fails at once.
            dataset.open()
            if module.eval_episodes and trainer.enable_validation and peers.rank == 0:
                module.eval_envs.connect(1 if trainer.fast_dev_run else module.eval_episodes, module.evaluation_seed())
        module.reporter.start(trainer)
        self._health = HealthCheck(module)
        clock.plan_epoch(module.eval_interval)

    def _check_loader(self, loader: Any) -> None:
        dataset = getattr(loader, "dataset", loader)
        if isinstance(dataset, ExperienceDataset) and dataset is not self.module.dataset:
            raise ConfigError("That dataset belongs to another model. Give a model its own, `model.dataset`.")
        if isinstance(loader, DataLoader) and dataset is self.module.dataset:
            if loader.batch_size is not None:
                raise ConfigError("The dataset yields whole batches, so give its DataLoader batch_size=None.")
            if loader.generator is None:  # It would draw from torch's at each epoch, and so change a resumed run.
                loader.generator = torch.Generator()
                torch.set_rng_state(self._torch_state)

    def apply_settings(self) -> None:
        if self.started:
            factor = LR_SCHEDULES[self.module.lr_schedule](self.env_steps / self.module.total_steps)
            self.rates.set(factor, self._learning_rates())
            self.clock.plan_epoch(self.module.eval_interval)

    def _learning_rates(self) -> list[float]:
        descents = [step for step in self.module.update_steps() if isinstance(step, Descend)]
        return [step.learning_rate or self.module.learning_rate for step in descents]

    # One Lightning step

    def on_train_batch_start(self, *_: Any) -> None:
        if self.interrupts is not None:
            self.interrupts.check()

    def train(self, batches: Iterator[tuple[Batch | None, int, int]]) -> None:
        """Learn from batches until the step must end. Fetching them steps the environments."""
        module, clock, limiter = self.module, self.clock, self.limiter
        reporter, dataset, rates = module.reporter, module.dataset, self.rates
        module.changes.apply()
        learner = self.learner = self.learner or Learner(module)
        if learner.refresh():
            module.inference.clear()
        self._follows = [step for step in module.update_steps() if isinstance(step, Follow) and step.unit != "updates"]
        schedule = None if module.lr_schedule == "constant" else LR_SCHEDULES[module.lr_schedule]
        scheduled_at, loaded = -1, self.trainer.train_dataloader is not dataset
        limiter.begin()
        self.stepping = True
        with module.inference.unchanging(learner.runs_no_user_code):
            for batch, _, _ in loop.fetched_in_full_precision(batches, self.trainer, self._dtype):
                if batch is None:
                    break
                if scheduled_at != clock.env_steps:
                    scheduled_at = clock.env_steps
                    module.follow_schedules()
                    if schedule is not None:
                        rates.set(schedule(scheduled_at / clock.total_steps))
                dataset.learned(results := learner.learn(_with_tuples(batch) if loaded else batch))
                clock.updates += 1
                reporter.losses |= results
                if learner.on_cpu:  # Elsewhere that would wait for the device, so it is left to the next row.
                    reporter.check_losses(clock.env_steps)
                if not limiter.go_on():
                    break
        self.stepping = False

    def observe(self, step: Step | None) -> None:
        """Called after each step of the environments. `step` is None where only other ranks took one."""
        module, clock = self.module, self.clock
        for each in self._follows:
            if clock.stepped_past(each.every):
                follow(each.target, each.source, each.tau)
        if self._health.active and step is not None and module.peers.rank == 0:
            self._health.observe(step)
        if step is not None and step.episodes and self._wants_episodes:
            for index, episode in zip(step.finished, step.episodes, strict=True):
                public = {name: value for name, value in episode.items() if name != AGENT_STEPS}
                self._episodes.append(public | {"env_index": index})
            module.peers.end_step_early()
        if clock.passed(module.log_interval) and clock.env_steps < clock.stop_at:  # An epoch's last row comes later.
            # If the step is ending for `on_episode_end`, the row waits for what that logs.
            self._row_due = clock.deadline == -math.inf
            if not self._row_due:
                self._report({})

    def _clip(self, model: Any, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        """Lightning calls this after `on_before_optimizer_step`, and after a gradient scaler has unscaled."""
        replace_gradients(parameters_of(optimizer), self.module.clip)

    def on_train_batch_end(self, trainer: Any, module: Any, *arguments: Any) -> None:
        episodes, self._episodes = self._episodes, []
        for episode in episodes:
            self.episode_metrics = {}
            for listener in self._listeners:
                listener.on_episode_end(trainer, module, episode)
            module.on_episode_end(episode)
            if self.episode_metrics:
                module.reporter.custom.append(self.episode_metrics)
            self.episode_metrics = None
        if self._row_due:
            self._row_due = False
            self._report({})
        self.limiter.save_skipped_checkpoints(*arguments)
        module.peers.end_step()

    # The end of an epoch

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self.interrupts is not None:
            self.interrupts.check()
        module.peers.end_epoch(self._evaluate, module.finished or loop.is_last_epoch(trainer))
        if module.finished:
            loop.finish(trainer)
            if not module.updates:
                log.warning("Nothing was learned: no batch was complete by the end. Raise total_steps.")
        elif not self.env_steps and trainer.max_epochs < 0 and trainer.max_steps < 0 and not trainer.should_stop:
            raise ConfigError("These batches step no environment, so total_steps cannot end the fit. Set max_epochs.")
        self.clock.plan_epoch(module.eval_interval)

    def _evaluate(self) -> None:
        module, trainer = self.module, self.trainer
        if self.clock.counts != self.clock.evaluated_at:
            self._reported = False
            due = module.finished or loop.is_last_epoch(trainer) or self.epoch_loop._should_check_val_epoch()
            if due and trainer.enable_validation and module.peers.takes_part:
                self._validate()
            if not self._reported:
                self.report_evaluation({})

    def _validate(self) -> None:
        trainer, val_loop = self.trainer, self.epoch_loop.val_loop
        trainer.validating, val_loop.restarting, self._weights_swapped = True, False, False
        try:
            val_loop.run()
        except BaseException:  # The run is about to be saved, and must be as it was in training.
            val_loop._module_mode.restore(self.module)
            for averager in loop.callbacks_of(trainer, WeightAveraging) if self._weights_swapped else ():
                averager.on_validation_epoch_end(trainer, self.module)
            raise
        finally:
            # ModelCheckpoint would otherwise refuse a metric that is still to come, such as the first episode's.
            trainer.training, val_loop._has_run = True, False

    def on_validation_epoch_start(self, trainer: Any, module: Any) -> None:
        self._weights_swapped = True  # WeightAveraging is about to put its weights into the module.

    def report_evaluation(self, metrics: dict[str, float]) -> None:
        self._report(metrics)
        self._reported, self.clock.evaluated_at = True, self.clock.counts

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._weights_swapped = False

    def _report(self, metrics: dict[str, float]) -> None:
        module = self.module
        module.reporter.write(self.trainer, self.env_steps, module.peers.pool(metrics) | module.schedule_metrics())

    # Ending

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """The last save comes ahead of other callbacks, because WeightAveraging's hook overwrites the weights."""
        for saver in trainer.callbacks:
            if hasattr(saver, "save_finished"):
                saver.save_finished(trainer, module)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        try:
            if self.interrupts is not None:
                self.interrupts.on_failure(exception)
        finally:
            super().on_exception(trainer, module, exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.release()
        if self.learner is not None and trainer.is_global_zero and not trainer.fast_dev_run and not trainer.barebones:
            print_outcome(trainer, module)

    def release(self) -> None:
        self.module.reporter.stop()
        if self.started:
            self.module._paused = [dict(optimizer.state) for optimizer in self.trainer.optimizers], get_globals()
        self.clock.lift_limits()
        super().release()


def _with_tuples(batch: Any) -> Any:
    """A DataLoader turns the tuples that hold observations into lists."""
    return type(batch)(*[tuple(field) if type(field) is list else field for field in batch])
