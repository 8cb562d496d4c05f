"""REINFORCE (Williams 1992): the policy gradient from whole episodes."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl import checks
from lit_rl.core.module import RLModule
from lit_rl.core.steps import Descend, Follow, Loss, UpdateStep
from lit_rl.data.batches import Episodes
from lit_rl.data.datasets import EpisodeDataset
from lit_rl.envs.actions import BoxActions, DiscreteActions
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.observations import Arrays
from lit_rl.functional.masked import masked_mean, mean_episode_sum, unit_variance
from lit_rl.functional.returns import td_target
from lit_rl.nn.distributions import StochasticPolicy
from lit_rl.nn.networks import frozen_copy
from lit_rl.nn.normalizers import MovingMean
from lit_rl.nn.preprocess import Observation


class REINFORCE(RLModule):
    """The Monte Carlo policy gradient, for Discrete or Box actions.

    Args:
        episodes_per_update: Whole episodes in each batch. `num_envs` by default.
        baseline: What is taken off each return: nothing, a moving mean of earlier returns, or a learned value. The last
            also stands in for the rest of an episode that a time limit cut.
        baseline_learning_rate: The learned value's own step size. `learning_rate` by default.
        normalize_advantage: Scale each batch's advantages to unit variance.
        ent_coef: The weight of the entropy bonus.
        log_std_init: The log of a Gaussian policy's first standard deviation, where the action bounds are -1 and 1.
        lagged_policy: Keep a lagged copy of the policy, which evaluation and `load_policy` then use.
        tau: How far that copy moves at each of its updates. 1 is a hard copy.
        target_update_interval: Updates between those moves.
    """

    action_kinds = (DiscreteActions, BoxActions)

    def __init__(
        self,
        env: EnvSpec,
        *,
        episodes_per_update: int | None = None,
        baseline: Literal["none", "mean", "learned"] = "learned",
        baseline_learning_rate: float | None = None,
        normalize_advantage: bool = False,
        ent_coef: float = 0.0,
        log_std_init: float = -0.5,
        lagged_policy: bool = False,
        tau: float = 0.1,
        target_update_interval: int = 1,
        activation: Literal["relu", "tanh", "elu", "silu"] = "tanh",
        learning_rate: float = 3e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, activation=activation, learning_rate=learning_rate, **kwargs)
        self.batch_episodes = checks.optional(checks.count, "episodes_per_update", episodes_per_update) or self.num_envs
        checks.one_of("baseline", baseline, ("none", "mean", "learned"))
        self.baseline_learning_rate = checks.optional(checks.positive, "baseline_learning_rate", baseline_learning_rate)
        self.normalize_advantage = normalize_advantage
        self.ent_coef = checks.non_negative("ent_coef", ent_coef)
        self.tau = checks.rate("tau", tau)
        self.target_update_interval = checks.count("target_update_interval", target_update_interval)

        log_std_init = checks.finite("log_std_init", log_std_init)
        self.policy = StochasticPolicy(self.trunk(), self.actions, log_std_init)
        self.lagged_policy = frozen_copy(self.policy) if lagged_policy else None
        self.value = self.network(1) if baseline == "learned" else None
        # Not the batch's own mean: a lone episode that pays only at its end would then teach nothing.
        self.mean_return = MovingMean() if baseline == "mean" else None

    def act(self, obs: Observation) -> Tensor:
        return (self.lagged_policy or self.policy)(obs).mode

    def sample(self, obs: Observation) -> Tensor:
        return self.policy(obs).sample()

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        return self.infer(self.sample, obs)

    def make_dataset(self) -> EpisodeDataset:
        return EpisodeDataset(self, self.batch_episodes)

    def update_steps(self) -> list[UpdateStep]:
        steps: list[UpdateStep] = [Descend("policy", self.policy, self.policy_loss)]
        if self.value is not None:
            steps.append(Descend("value", self.value, self.value_loss, self.baseline_learning_rate))
        if self.lagged_policy is not None:
            steps.append(Follow(self.lagged_policy, self.policy, self.tau, every=self.target_update_interval))
        return steps

    def advantage(self, batch: Episodes) -> Tensor:
        """Each step's return less its baseline, [E, T]."""
        if self.value is not None:
            with torch.no_grad():
                final_value = self.value(batch.final_obs).expand_as(batch.mask)
            return td_target(batch.reward_to_go, batch.discount_to_go, final_value) - self.value(batch.obs).squeeze(-1)
        if self.mean_return is not None:
            return batch.reward_to_go - self.mean_return(masked_mean(batch.reward_to_go, batch.mask))
        return batch.reward_to_go

    def policy_loss(self, batch: Episodes) -> Loss:
        with torch.no_grad():
            advantage = self.advantage(batch)
            if self.normalize_advantage:
                advantage = unit_variance(advantage, batch.mask)
        policy = self.policy(batch.obs)
        entropy = policy.entropy()
        gain = policy.log_prob(batch.action) * advantage + self.ent_coef * entropy
        return {"loss": -mean_episode_sum(gain, batch.mask), "entropy": masked_mean(entropy, batch.mask)}

    def value_loss(self, batch: Episodes) -> Loss:
        return mean_episode_sum(self.advantage(batch).square(), batch.mask)
