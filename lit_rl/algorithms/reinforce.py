"""REINFORCE (Williams 1992): the policy gradient from whole episodes."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl.core.module import RLModule
from lit_rl.core.steps import Descend, Follow, Loss, UpdateStep
from lit_rl.data.batches import Rollout
from lit_rl.data.rollouts import EpisodeDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.action_kinds import ANY_ACTIONS
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.masked import masked_mean, unit_variance
from lit_rl.functional.returns import generalized_advantage, rollout_advantage
from lit_rl.nn.actor_critic import Actor, Critic, Tower
from lit_rl.nn.networks import frozen_copy, keep_local
from lit_rl.nn.normalizers import MovingMean
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks


class REINFORCE(RLModule):
    """The Monte Carlo policy gradient.

    Args:
        episodes_per_update: Whole episodes in each batch. `num_envs` by default.
        baseline: What is taken off each return: nothing, a moving mean of earlier returns, or a learned value. The last
            also stands in for the rest of an episode that a time limit cut.
        baseline_learning_rate: The learned value's own step size. `learning_rate` by default.
        normalize_advantage: Scale each batch's advantages to unit variance.
        ent_coef: The weight of the entropy bonus.
        recurrent: Put an LSTM after the hidden layers, of the policy and of a learned baseline.
        lstm_size: Its width.
        bptt_steps: Cut its gradients after every so many steps. By default they run through the whole episode.
        log_std_init: The log of a Gaussian policy's first standard deviation, where the action bounds are -1 and 1.
        lagged_policy: Keep a lagged copy of the policy, which evaluation and `load_policy` then use.
        tau: How far that copy moves at each of its updates. 1 is a hard copy.
        target_update_interval: Updates between those moves.
    """

    action_kinds = ANY_ACTIONS
    has_memory = True

    def __init__(
        self,
        env: EnvSpec,
        *,
        episodes_per_update: int | None = None,
        baseline: Literal["none", "mean", "learned"] = "learned",
        baseline_learning_rate: float | None = None,
        normalize_advantage: bool = False,
        ent_coef: float = 0.0,
        recurrent: bool = False,
        lstm_size: int = 64,
        bptt_steps: int | None = None,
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

        lstm_size = checks.count("lstm_size", lstm_size) if recurrent else 0
        self.memory_size = 2 * lstm_size
        shape = lstm_size, checks.optional(checks.count, "bptt_steps", bptt_steps)
        self.policy = Actor(Tower(self.trunk(), *shape), self.actions, checks.finite("log_std_init", log_std_init))
        self.lagged_policy = keep_local(frozen_copy(self.policy)) if lagged_policy else None
        self.value = Critic(Tower(self.trunk(), *shape)) if baseline == "learned" else None
        # Not the batch's own mean: a lone episode that pays only at its end would then teach nothing.
        self.mean_return = MovingMean() if baseline == "mean" else None

    def act(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.lagged_policy or self.policy
        features, memory = policy(obs, memory)
        return policy.head(features, self.legal(obs)).mode, memory

    def sample(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        features, memory = self.policy(obs, memory)
        return self.policy.head(features, self.legal(obs)).sample(), memory

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        return self.infer(self.sample, obs, memory)

    def make_dataset(self) -> EpisodeDataset:
        return EpisodeDataset(self, self.batch_episodes)

    def update_steps(self) -> list[UpdateStep]:
        steps: list[UpdateStep] = [Descend("policy", self.policy, self.policy_loss)]
        if self.value is not None:
            steps.append(Descend("value", self.value, self.value_loss, self.baseline_learning_rate))
        if self.lagged_policy is not None:
            steps.append(Follow(self.lagged_policy, self.policy, self.tau, every=self.target_update_interval))
        return steps

    def advantage(self, batch: Rollout) -> Tensor:
        """Each step's return less its baseline, [T, E]."""
        real = batch.weight > 0
        if self.value is not None:
            return rollout_advantage(batch.reward, batch.discount, self.value(batch.obs, batch.memory), real, 1.0)
        returns = generalized_advantage(batch.reward * real, batch.discount, 1.0)
        return returns if self.mean_return is None else returns - self.mean_return(masked_mean(returns, real))

    def policy_loss(self, batch: Rollout) -> Loss:
        real, obs = batch.weight > 0, batch.acted_on
        with torch.no_grad():
            advantage = self.advantage(batch)
            if self.normalize_advantage:
                advantage = unit_variance(advantage, real)
        policy = self.policy.head(self.policy(obs, batch.memory)[0], self.legal(obs))
        gain = policy.log_prob(batch.action) * advantage + self.ent_coef * (entropy := policy.entropy())
        return {"loss": -(gain * batch.weight).sum(), "entropy": masked_mean(entropy, real)}

    def value_loss(self, batch: Rollout) -> Loss:
        assert self.value is not None
        values = self.value(batch.obs, batch.memory)
        returns = values[:-1].detach() + rollout_advantage(batch.reward, batch.discount, values, batch.weight > 0, 1.0)
        return ((values[:-1] - returns).square() * batch.weight).sum()
