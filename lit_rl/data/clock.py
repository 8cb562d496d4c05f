"""A run's counts, its progress, and when it must stop."""

import math
import time
from collections.abc import Callable
from typing import Any


class Clock:
    """Datasets advance it and obey it. Schedules read it, and a fit sets its limits.

    Attributes:
        env_steps: Environment steps so far, over all environments and processes.
        own_steps: Those that this process took. Under ddp, an equal share of all.
        latest_own_steps: How many of those the latest step of its environments added.
        updates: Updates so far. Under hogwild, worker 0 counts those of all workers.
        evaluated_at: `env_steps` and `updates` at the end of the latest epoch.
        stop_at: The dataset's iteration ends at this many `env_steps`, and goes on from there when it is raised.
        pause_at: At this many `env_steps`, the Lightning step ends, so that callbacks can run.
        deadline: It also ends once `now()` has passed this. While the deadline is infinite, nothing pauses.
    """

    def __init__(self, total_steps: int) -> None:
        self.total_steps = self.stop_at = total_steps
        self.env_steps = self.own_steps = self.latest_own_steps = self.updates = 0
        self.evaluated_at, self.reached_goal = (0, 0), False
        self.pause_at = self.deadline = math.inf
        self.now: Callable[[], float] = time.monotonic
        self._least_progress = 0.0
        self._before_step, self._seen = 0, (0, 0)  # `env_steps` before the latest step, and after the last two

    @property
    def progress(self) -> float:
        """From 0 to 1, for exploration schedules. It never falls, even when `total_steps` is raised."""
        return max(self._least_progress, self.env_steps / self.total_steps)

    @property
    def out_of_steps(self) -> bool:
        return self.env_steps >= self.total_steps or self.reached_goal

    @property
    def counts(self) -> tuple[int, int]:
        return self.env_steps, self.updates

    def set_total(self, total_steps: int) -> None:
        if self.stop_at == self.total_steps:
            self.stop_at = total_steps
        self._least_progress, self.total_steps = self.progress, total_steps

    def advance(self, own_steps: int, before: int, after: int) -> None:
        """Count a step of this process's environments, which took `env_steps` from `before` to `after`."""
        self.own_steps, self.latest_own_steps = self.own_steps + own_steps, own_steps
        self._seen, self._before_step, self.env_steps = (self._seen[1], after), before, after

    def passed(self, interval: int) -> bool:
        """Whether `env_steps` has reached a multiple of `interval` since this process's step before the latest."""
        return self._seen[0] // interval < self._seen[1] // interval

    def stepped_past(self, interval: int) -> bool:
        """Like `passed`, but under hogwild it is true only in the worker whose own step reached the multiple."""
        return self._before_step // interval < self.env_steps // interval

    def must_pause(self) -> bool:
        return self.deadline < math.inf and (self.now() > self.deadline or self.env_steps >= self.pause_at)

    def plan_epoch(self, interval: int) -> None:
        next_evaluation = (self.evaluated_at[0] // interval + 1) * interval
        self.stop_at = self.env_steps if self.reached_goal else min(next_evaluation, self.total_steps)

    def lift_limits(self) -> None:
        """Undo what a fit has set."""
        self.stop_at, self.pause_at, self.deadline, self.now = self.total_steps, math.inf, math.inf, time.monotonic

    def get_state(self) -> dict[str, Any]:
        return {"counts": self.counts, "evaluated_at": self.evaluated_at, "progress": self.progress}

    def set_state(self, state: dict[str, Any]) -> None:
        (self.env_steps, self.updates), self.evaluated_at = state["counts"], state["evaluated_at"]
        self.own_steps, self._least_progress = self.env_steps, state["progress"]
        self._seen = (self.env_steps, self.env_steps)

    def __getstate__(self) -> dict[str, Any]:
        """A fit's source of time stays with the fit."""
        return vars(self) | {"now": time.monotonic}
