"""The base of algorithms that learn a stochastic policy from its own rollouts."""

from abc import abstractmethod

import numpy as np
from torch import Tensor

from lit_rl.core.module import RLModule
from lit_rl.envs.spaces.action_kinds import ANY_ACTIONS
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.schedules import linear
from lit_rl.nn.distributions import Distribution
from lit_rl.nn.preprocess import Observation


class OnPolicyModule(RLModule):
    """An algorithm that samples its `distribution` in training, and plays the mode in evaluation."""

    action_kinds = ANY_ACTIONS
    has_memory = True

    @abstractmethod
    def distribution(self, obs: Observation, memory: Tensor) -> tuple[Distribution, Tensor]:
        """The policy at preprocessed observations, and the new memory."""

    def act(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        policy, memory = self.distribution(obs, memory)
        return policy.mode, memory

    def sample(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Like `act`, but with a random draw from the policy in place of its mode."""
        policy, memory = self.distribution(obs, memory)
        return policy.sample(), memory

    def probabilities(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        policy, memory = self.distribution(obs, memory)
        return policy.probs, memory  # type: ignore[attr-defined]

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        return self.infer(self.sample, obs, memory)

    def scheduled(self, first: float, final: float | None) -> float:
        """A value that moves linearly over the run, unless it has no `final` one."""
        return first if final is None else linear(first, final, self.progress)
