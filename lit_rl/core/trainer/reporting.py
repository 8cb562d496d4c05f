"""A run's metrics, on their way to loggers, callbacks and progress bars."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_rl.core.diagnostics import INPUT_KEYS, INPUTS, explained_variance
from lit_rl.core.trainer.best_score import NO_SCORE, BestScore, standard_error
from lit_rl.data.batches import Minibatch
from lit_rl.data.episode_stats import EpisodeStats, means
from lit_rl.data.episode_tracker import Episode
from lit_rl.utils.errors import NotFiniteError

ON_PROGRESS_BAR = ("episode/return", "eval/return")
TABLE_ROWS = 20


def format_return(value: float) -> str:
    """Four digits, or all of a large score's."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


class Reporter:
    """Writes rows of metrics against `env_steps`.

    Rows go straight to the loggers, because `self.log` is slow, rounds to float32, and follows Lightning's count of
    batches.

    Attributes:
        best: The evaluation whose policy is kept.
        loaded_steps: The `env_steps` of weights that were loaded without the rest of their run.
    """

    def __init__(self) -> None:
        self.episodes = EpisodeStats()
        self.outbox: list[Episode] = []  # episodes that other processes have yet to hear of
        self.custom: list[dict[str, float]] = []  # what `on_episode_end` has logged since the latest row
        self.best: BestScore | None = None
        self._earlier_best, self._error = NO_SCORE, 0.0  # what the latest evaluation was compared with, and its error
        self.loaded_steps: int | None = None
        self.losses: dict[str, Any] = {}  # the latest update's metrics, and the inputs of its deferred ones
        self.latest: dict[str, float] = {"env_steps": 0, "time/seconds": 0.0}
        self._seconds_before = 0.0
        self._started: float | None = None
        self.just_evaluated = False  # whether the latest row holds an evaluation

    @property
    def seconds(self) -> float:
        """Time spent in training, over all resumes."""
        return self._seconds_before + (0.0 if self._started is None else time.perf_counter() - self._started)

    def start(self, trainer: Trainer) -> None:
        self._started = time.perf_counter()
        self.publish(trainer, self.latest)
        for logger in trainer.loggers:
            if trainer.ckpt_path is not None and hasattr(logger, "forget_after"):
                logger.forget_after(self.latest["env_steps"])

    def stop(self) -> None:
        self._seconds_before, self._started = self.seconds, None

    def check_losses(self, env_steps: int) -> None:
        for name, value in self.losses.items():
            if name not in INPUT_KEYS and not math.isfinite(value):
                raise NotFiniteError(
                    f"{name} is {float(value)} at {env_steps:,} environment steps. "
                    "Try a lower learning_rate, and leave normalize_observations and normalize_rewards on."
                )

    def add_rollout(self, rollout: Minibatch | None) -> None:
        """Take the explained variance from a whole rollout, for an algorithm whose loss sees only minibatches."""
        if rollout is not None:
            inputs = rollout.advantage, rollout.value, rollout.weight
            self.losses.update(zip(INPUTS[explained_variance], inputs, strict=True))

    @property
    def latest_is_best(self) -> bool:
        return self.just_evaluated and self.best is not self._earlier_best

    def compare_with(self, score: float, env_steps: int) -> None:
        """Judge the latest evaluation again, now that the best of an earlier fit has been scored again."""
        if (score, env_steps) != self._earlier_best[:2]:
            self._compare(BestScore(score, env_steps, score))

    def _compare(self, earlier: BestScore) -> None:
        self._earlier_best = earlier
        self.best = earlier.after(self.latest["eval/return"], self._error, int(self.latest["env_steps"]))

    def write(self, trainer: Any, env_steps: int, metrics: dict[str, float]) -> None:
        self.check_losses(env_steps)
        metrics, self.custom = means(self.custom) | metrics | self.read_losses(), []
        row = {"env_steps": env_steps, **self.episodes.report(), **metrics, "time/seconds": self.seconds}
        if steps := env_steps - self.latest["env_steps"]:
            row["time/env_steps_per_second"] = steps / (row["time/seconds"] - self.latest["time/seconds"])
        self.latest |= row
        self.just_evaluated = "eval/return" in row
        if self.just_evaluated:
            # At a constant learning rate a policy never settles, so a later one is no likelier to be better.
            settles = (module := trainer.lightning_module).lr_schedule != "constant"
            self._error = settles * standard_error(row.get("eval/return_std", 0.0), module.eval_episodes)
            self._compare(self.best or NO_SCORE)
        self.publish(trainer, row)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.log_metrics(row, step=env_steps)
            logger.save()  # CSVLogger and TensorBoardLogger would keep the row in memory.

    def write_table(self, trainer: Trainer, name: str, episodes: list[Episode]) -> None:
        """What a sample of the episodes say in text, to loggers that take tables."""
        sample = episodes[:: math.ceil(len(episodes) / TABLE_ROWS) or 1]
        columns = list({name: None for episode in sample for name, value in episode.items() if isinstance(value, str)})
        rows = [[str(episode[name]) if name in episode else None for name in columns] for episode in sample]
        for logger in trainer.loggers:
            if columns and hasattr(logger, "log_table"):
                logger.log_table(name, columns, rows)

    def read_losses(self) -> dict[str, float]:
        for function, keys in INPUTS.items():
            if keys[0] in self.losses:
                self.losses[f"train/{function.__name__}"] = function(*map(self.losses.pop, keys))
        return {name: float(value) for name, value in self.losses.items()}

    def publish(self, trainer: Trainer, row: dict[str, float]) -> None:
        values = torch.tensor(list(row.values()), dtype=torch.float64)
        trainer.callback_metrics.update(zip(row, values.unbind(), strict=True))
        trainer.progress_bar_metrics.update({name: row[name] for name in ON_PROGRESS_BAR if name in row})

    def get_state(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes.get_state(),
            "outbox": list(self.outbox),
            "custom": list(self.custom),
            "best": self.best and tuple(self.best),
            "losses": self.read_losses(),
            "latest": dict(self.latest),
            "seconds": self.seconds,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.episodes.set_state(state["episodes"])
        self.losses, self.outbox = dict(state["losses"]), list(state["outbox"])
        self.custom, self.best = list(state["custom"]), state["best"] and BestScore(*state["best"])
        self.latest, self._seconds_before = dict(state["latest"]), state["seconds"]
