"""Noticing a run that is going nowhere, and naming the likely cause."""

from typing import Any

import numpy as np

from lit_rl.data.collector import Step
from lit_rl.utils.errors import log

SAMPLE_STEPS = 1_000  # environment steps in each of the two samples
LEAST_STEPS = 5_000  # A shorter run is only a trial.


class HealthCheck:
    """Compares the first steps of a fit with those just before the middle of the run.

    Each cause can also be true of a healthy run, so it is named only if rewards have not risen in between.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.clock = module, module.clock
        self._first_end, self._end = module.env_steps + SAMPLE_STEPS, module.total_steps // 2
        self.active = module.total_steps >= LEAST_STEPS and self._first_end < self._end - SAMPLE_STEPS
        self._samples: tuple[list[Any], list[Any]] = [], []
        self._first_obs: Any = None
        self._obs_changed = False
        self._returns: set[float] = set()  # up to two of the returns seen

    def observe(self, step: Step) -> None:
        env_steps = self.clock.env_steps
        if step.episodes and len(self._returns) < 2:
            self._returns.add(step.episodes[0]["return"])
        late = env_steps > self._end - SAMPLE_STEPS
        if late or env_steps <= self._first_end or not self._samples[0]:
            self._samples[late].append((step.real(step.reward).copy(), step.real(step.action).copy()))
            self._first_obs = self._first_obs or [leaf[:1].copy() for leaf in step.obs]
            self._obs_changed = self._obs_changed or any(map(np.any, map(np.not_equal, step.obs, self._first_obs)))
            if env_steps >= self._end:
                self.active = False
                if self._samples[0] and (cause := self._cause()):
                    log.warning("Half of the run is over, and rewards have not risen. %s", cause)

    def _cause(self) -> str | None:
        (early, _), (late, actions) = (map(np.concatenate, zip(*each, strict=True)) for each in self._samples)
        if not len(late) or late.mean() - early.mean() > 2 * np.sqrt(early.var() / len(early) + late.var() / len(late)):
            return None
        episodes, continuous = self.module.reporter.episodes, self.module.actions.continuous
        if not episodes.count:
            return "No episode has ended. If the task has no end of its own, give it a max_episode_steps."
        # A task that pays the same at each step is learned from the lengths of its episodes.
        if len({*self._returns, *episodes.recent_returns}) == 1 and np.ptp(np.concatenate([early, late])) == 0:
            return f"Every reward is {late[0]:g}. Check the reward. If the goal is never met, pay for progress."
        if not self._obs_changed:
            return "The observations never change. Check that reset and step return the present state."
        if continuous and (np.abs(actions[:, -continuous:].clip(-1, 1).mean(0)) > 0.9).all():
            return "The actions sit at their bounds. Check the bounds of the action space, or lower learning_rate."
        return None
