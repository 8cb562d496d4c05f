"""The settings of epsilon-greedy exploration, which several algorithms share."""

from typing import Any

import numpy as np

from lit_rl.core.replay_module import ReplayModule
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.schedules import linear
from lit_rl.nn.exploration import EpsilonGreedy
from lit_rl.utils import checks


class EpsilonGreedyModule(ReplayModule):
    """An off-policy algorithm that holds an `EpsilonGreedy` part, and lowers its epsilon linearly over the run.

    Args:
        exploration_initial_eps: The chance of a random action at the start.
        exploration_final_eps: The floor to which that chance falls.
        exploration_fraction: The part of the run over which it falls.
    """

    def __init__(
        self,
        env: EnvSpec,
        *,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        exploration_fraction: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, **kwargs)
        self.exploration_initial_eps = checks.fraction("exploration_initial_eps", exploration_initial_eps)
        self.exploration_final_eps = checks.fraction("exploration_final_eps", exploration_final_eps)
        self.exploration_fraction = checks.fraction("exploration_fraction", exploration_fraction)
        self.exploration = EpsilonGreedy(self.random_actions)

    @property
    def epsilon(self) -> float:
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        return linear(first, last, self.progress, self.exploration_fraction)

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        return self.exploration.perturb(super().explore(obs, memory), obs, self.epsilon, self.rng)

    def schedule_metrics(self) -> dict[str, float]:
        return super().schedule_metrics() | {"train/epsilon": self.epsilon}
