"""The settings of epsilon-greedy exploration, which several algorithms share."""

from typing import Any, ClassVar

import numpy as np

from lit_rl.core.replay_module import ReplayModule
from lit_rl.data.collector import Step
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.schedules import linear
from lit_rl.nn.exploration import EpsilonGreedy
from lit_rl.utils import checks


class EpsilonGreedyModule(ReplayModule):
    """An off-policy algorithm that holds an `EpsilonGreedy` part, and lowers its epsilon linearly over the run.

    Args:
        exploration_initial_eps: The chance of a random action at the start. From a clone, 1 becomes 0.1.
        exploration_final_eps: The floor to which that chance falls.
        exploration_fraction: The part of the run over which it falls.
        cut_returns: End an n-step return ahead of a random action, as Watkins's Q(lambda) does. Values are then those
            of the policy, and do not count the cost of exploring.
    """

    search_space: ClassVar[dict[str, Any]] = {"exploration_fraction": {"low": 0.05, "high": 0.5}}

    def __init__(
        self,
        env: EnvSpec,
        *,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.03,
        exploration_fraction: float = 0.2,
        cut_returns: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, **kwargs)
        if self.anchor is not None and exploration_initial_eps == 1:
            exploration_initial_eps = self.derive("exploration_initial_eps", 0.1)
        self.exploration_initial_eps = checks.fraction("exploration_initial_eps", exploration_initial_eps)
        self.exploration_final_eps = checks.fraction("exploration_final_eps", exploration_final_eps)
        self.exploration_fraction = checks.fraction("exploration_fraction", exploration_fraction)
        self.cut_returns = cut_returns
        masked = bool(self.layout.mask_size)
        self.exploration = EpsilonGreedy(self.random_actions, self.persistence, self._is_legal if masked else None)

    @property
    def epsilon(self) -> float:
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        return linear(first, last, self.progress, self.exploration_fraction)

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        action, warming_up = super().explore(obs, memory), self.warming_up
        chosen = action.copy()
        self.exploration.perturb(action, obs, 1.0 if warming_up and self.persistence > 1 else self.epsilon, self.rng)
        replaced = action != chosen if action.ndim == 1 else (action != chosen).any(1)
        self.dataset.buffer.mark_off_policy(self.cut_returns and (warming_up or replaced))
        return action

    def observe(self, step: Step | None) -> None:
        if step is not None and len(step.ended):
            self.exploration.reset(step.ended)
        super().observe(step)

    def _is_legal(self, obs: Arrays, action: np.ndarray) -> np.ndarray:
        if not self.layout.mask_size:  # A run of release 0.1.0 may go on without its masks.
            return np.ones(len(action), bool)
        options = self.actions.played(action)[:, 0].astype(np.int64)
        return self.frames.newest(obs)[-1][np.arange(len(action)), options]

    def schedule_metrics(self) -> dict[str, float]:
        return super().schedule_metrics() | {"train/epsilon": self.epsilon}
