"""Evaluation's limit on the steps of an episode."""

from typing import Any

import gymnasium as gym

CUT = "cut_by_evaluation"  # in the `info` of the step at which the limit ended an episode


class StepLimit(gym.Wrapper):
    """Like TimeLimit, but `evaluation_limit` may change, and an episode that ends by itself at the limit is not cut."""

    def __init__(self, env: gym.Env, limit: int | None) -> None:
        super().__init__(env)
        self.evaluation_limit, self._steps = limit, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps == self.evaluation_limit and not (terminated or truncated):
            return obs, reward, False, True, {**info, CUT: True}
        return obs, reward, terminated, truncated, info
