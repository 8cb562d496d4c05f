"""Decides whether a run can resume, before Lightning loads its checkpoint or starts its loggers."""

import copy
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lit_rl.cli.run_record import UPDATE_DUE, changes
from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.packing import unpack


class AlreadyFinished(ConfigError):
    """A finished run was given new settings."""


class AtALimit(ConfigError):
    def __init__(self) -> None:
        super().__init__(
            "The run is already at one of the Trainer's limits. Lift it, with --trainer.max_steps -1, "
            "--trainer.max_epochs -1 or --trainer.max_time null."
        )


class Resumed:
    """A run's saved state and config. It holds no tensor of the checkpoint, which would keep the file mapped."""

    def __init__(self, file: Path, saved: dict[str, Any], config: dict[str, Any]) -> None:
        training = checkpoint.training_state(saved)  # It refuses a weights-only checkpoint.
        self.checkpoint, self.config = file, config
        # The config of an earlier release leaves these to defaults, or to a `true`, that have since changed.
        migrated, given = saved[checkpoint.KEY].get("migrated_settings", {}), config["model"]["init_args"]
        migrated = {name: value for name, value in migrated.items() if given.get(name) in (None, True)}
        given.update(migrated)
        self.migrated_options = [f"--model.{name}={value}" for name, value in migrated.items()]
        self.env_steps: int = saved[checkpoint.KEY]["env_steps"]
        self._callbacks, self._reporter = copy.deepcopy((saved["callbacks"], unpack(training["parts"]["reporter"])))
        evaluated = training["parts"]["clock"]["evaluated_at"][0] >= self.env_steps
        self._nothing_pending = evaluated and not saved.get(UPDATE_DUE)
        self.wandb: dict[str, Any] = self._callbacks.get("WandbRun", {})
        self._global_step = saved["global_step"]
        self._epochs = saved["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]

    def has_work(self, model: RLModule, trainer: Trainer, config: dict[str, Any]) -> bool:
        """Whether a fit would train. A finished run refuses changed settings, and one at a Trainer limit is refused."""
        if config["seed_everything"] != self.config.get("seed_everything"):
            raise ConfigError("A resumed run goes on with its own random state. Drop --seed_everything.")
        if not self._finished(model):
            if self._at_a_limit(trainer):
                raise AtALimit
            return True
        if changed := changes(self.config, config):
            raise AlreadyFinished(
                f"This run has already finished, so a new {' and '.join(changed)} would have no effect. To go on, "
                f"raise stop_at_return, or total_steps, which must exceed the {self.env_steps:,} already taken."
            )
        return False

    def _finished(self, model: RLModule) -> bool:
        if not self._nothing_pending:
            return False
        model.reporter.set_state(self._reporter)
        goal = model.stop_at_return
        return self.env_steps >= model.total_steps or (goal is not None and model.reporter.episodes.reached(goal))

    def _at_a_limit(self, trainer: Any) -> bool:
        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]
        for timer in timers:
            timer.load_state_dict(self._callbacks.get(timer.state_key, {}))
        out_of_time = any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)
        may_stop = self._epochs >= (trainer.min_epochs or 0) and self._global_step >= (trainer.min_steps or 0)
        counted = 0 <= trainer.max_steps <= self._global_step or 0 <= trainer.max_epochs <= self._epochs
        return bool(counted or (out_of_time and may_stop))
