"""REINFORCE (Williams 1992): the policy gradient from whole episodes."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl.core.on_policy_module import OnPolicyModule
from lit_rl.core.steps import Descend, Follow, Loss, UpdateStep
from lit_rl.data.batches import Rollout
from lit_rl.data.rollouts import EpisodeDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.masked import masked_mean, unit_variance
from lit_rl.functional.returns import generalized_advantage, rollout_advantage
from lit_rl.nn.actor_critic import ActorCritic
from lit_rl.nn.distributions import Distribution
from lit_rl.nn.networks import frozen_copy, keep_local
from lit_rl.nn.normalizers import MovingMean
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError


class REINFORCE(OnPolicyModule):
    """The Monte Carlo policy gradient.

    Args:
        episodes_per_update: Whole episodes in each batch. `num_envs` by default.
        baseline: What is subtracted from each return: nothing, a moving mean of earlier returns, or a learned value.
            The last also estimates the rest of an episode that a time limit cut.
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

    search_space: ClassVar[dict[str, Any]] = {"episodes_per_update": [1, 4, 16], "ent_coef": [0.0, 0.003, 0.01, 0.03]}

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
        learned = checks.one_of("baseline", baseline, ("none", "mean", "learned")) == "learned"
        self.baseline_learning_rate = checks.optional(checks.positive, "baseline_learning_rate", baseline_learning_rate)
        self.normalize_advantage, self.ent_coef = normalize_advantage, checks.non_negative("ent_coef", ent_coef)
        self.tau = checks.rate("tau", tau)
        self.target_update_interval = checks.count("target_update_interval", target_update_interval)

        lstm_size = checks.count("lstm_size", lstm_size) if recurrent else 0
        bptt_steps = checks.optional(checks.count, "bptt_steps", bptt_steps)
        log_std = checks.finite("log_std_init", log_std_init)
        self.net = ActorCritic(self.trunk, self.actions, lstm_size, log_std, bptt_steps, critic=learned, plain=True)
        self.memory_size = self.net.actor.memory_size  # The baseline sees only whole episodes, so it keeps no memory.
        self.lagged_policy = keep_local(frozen_copy(self.net).without_critic()) if lagged_policy else None
        # With the batch's own mean, a single episode that pays only at its end would have advantages of 0.
        self.mean_return = MovingMean() if baseline == "mean" else None

    def distribution(self, obs: Observation, memory: Tensor) -> tuple[Distribution, Tensor]:
        return (self.lagged_policy or self.net).distribution(obs, memory, self.legal(obs))

    def sample_latest(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Like `sample`, but never from the lagged policy."""
        policy, memory = self.net.distribution(obs, memory, self.legal(obs))
        return policy.sample(), memory

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        return self.infer(self.sample if self.lagged_policy is None else self.sample_latest, obs, memory)

    def values(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self.net.critic is None or self.memory_size:
            raise ConfigError("REINFORCE has values only with a learned baseline, and without recurrent.")
        return self.net.critic_values(obs, memory), memory

    def make_dataset(self) -> EpisodeDataset:
        return EpisodeDataset(self, self.batch_episodes)

    def update_steps(self) -> list[UpdateStep]:
        policy, value = self.net.halves()
        steps: list[UpdateStep] = [Descend("policy", policy, self.policy_loss)]
        if self.net.critic is not None:
            steps.append(Descend("value", value, self.value_loss, self.baseline_learning_rate))
        if self.lagged_policy is not None:
            steps.append(Follow(self.lagged_policy, policy, self.tau, every=self.target_update_interval))
        return steps

    @torch.no_grad()
    def advantage(self, batch: Rollout) -> Tensor:
        """Each step's return less its baseline, [T, E]."""
        real = batch.weight > 0
        if self.net.critic is not None:
            values = self.net.critic_values(batch.obs, batch.memory)
            return rollout_advantage(batch.reward, batch.discount, values, real, 1.0)
        returns = generalized_advantage(batch.reward * real, batch.discount, 1.0)
        return returns if self.mean_return is None else returns - self.mean_return(masked_mean(returns, real))

    def policy_loss(self, batch: Rollout) -> Loss:
        real, obs, advantage = batch.weight > 0, batch.acted_on, self.advantage(batch)
        if self.normalize_advantage:
            advantage = unit_variance(advantage, real)
        policy, _ = self.net.distribution(obs, batch.memory, self.legal(obs))
        gain = policy.log_prob(batch.action) * advantage + self.ent_coef * (entropy := policy.entropy())
        return {"loss": -(gain * batch.weight).sum(), "entropy": masked_mean(entropy, real)}

    def value_loss(self, batch: Rollout) -> Loss:
        values = self.net.critic_values(batch.obs, batch.memory)
        returns = values[:-1].detach() + rollout_advantage(batch.reward, batch.discount, values, batch.weight > 0, 1.0)
        return ((values[:-1] - returns).square() * batch.weight).sum()
