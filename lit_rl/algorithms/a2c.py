"""Advantage actor-critic (Mnih et al. 2016), with generalised advantage estimation (Schulman et al. 2016)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl.core.diagnostics import deferred, explained_variance
from lit_rl.core.on_policy_module import OnPolicyModule
from lit_rl.core.steps import Descend, Loss, UpdateStep
from lit_rl.data.batches import Rollout
from lit_rl.data.rollouts import EpisodeDataset, OnPolicyDataset, RolloutDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.masked import standardized
from lit_rl.functional.returns import rollout_advantage
from lit_rl.nn.actor_critic import ActorCritic
from lit_rl.nn.distributions import Distribution
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.specs import ClassSpec

RMSPROP = {"class_path": "torch.optim.RMSprop", "init_args": {"alpha": 0.99, "eps": 1e-5}}


class A2C(OnPolicyModule):
    """An actor and a critic that learn from each rollout once.

    Args:
        n_steps: Steps of each environment in a rollout. 1 is one-step TD, and `episode` takes whole episodes.
        gae_lambda: 1 gives n-step returns. Less trusts the critic more.
        normalize_advantage: Give each rollout's advantages zero mean and unit variance.
        ent_coef: The weight of the entropy bonus.
        ent_coef_final: The weight to which it moves, linearly over the run. By default it stays.
        vf_coef: The weight of the critic's squared error.
        shared_trunk: Let the actor and the critic share all but their last layers.
        recurrent: Put an LSTM after the hidden layers.
        lstm_size: Its width.
        log_std_init: The log of a Gaussian policy's first standard deviation, where the action bounds are -1 and 1.
    """

    entropy_weight: Tensor
    search_space: ClassVar[dict[str, Any]] = {
        "n_steps": [5, 16, 64],
        "gae_lambda": [0.8, 0.9, 0.95, 1.0],
        "ent_coef": [0.0, 0.003, 0.01, 0.03, 0.1],
    }

    def __init__(
        self,
        env: EnvSpec,
        *,
        n_steps: int | Literal["episode"] = 5,
        gae_lambda: float = 1.0,
        normalize_advantage: bool = False,
        ent_coef: float = 0.0,
        ent_coef_final: float | None = None,
        vf_coef: float = 0.5,
        shared_trunk: bool = False,
        recurrent: bool = False,
        lstm_size: int = 64,
        log_std_init: float = -0.5,
        num_envs: int = 8,
        activation: Literal["relu", "tanh", "elu", "silu"] = "tanh",
        optimizer: ClassSpec = RMSPROP,
        learning_rate: float = 7e-4,
        max_grad_norm: float | None = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            env,
            num_envs=num_envs,
            activation=activation,
            optimizer=optimizer,
            learning_rate=learning_rate,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.n_steps = None if n_steps == "episode" else checks.count("n_steps", n_steps)
        if (rollout := (self.n_steps or 0) * self.num_envs) > self.total_steps:
            raise ConfigError(f"Nothing would be learned: a rollout of {rollout:,} steps exceeds total_steps.")
        self.gae_lambda = checks.fraction("gae_lambda", gae_lambda)
        self.normalize_advantage = normalize_advantage
        self.ent_coef = checks.non_negative("ent_coef", ent_coef)
        self.ent_coef_final = checks.optional(checks.non_negative, "ent_coef_final", ent_coef_final)
        self.register_buffer("entropy_weight", torch.tensor(self.ent_coef))
        self.vf_coef = checks.non_negative("vf_coef", vf_coef)

        lstm_size = checks.count("lstm_size", lstm_size) if recurrent else 0
        log_std_init = checks.finite("log_std_init", log_std_init)
        self.net = ActorCritic(self.trunk, self.actions, lstm_size, log_std_init, shared=shared_trunk)
        self.memory_size = self.net.memory_size

    def distribution(self, obs: Observation, memory: Tensor) -> tuple[Distribution, Tensor]:
        features, _, memory = self.net(obs, memory)
        return self.net.policy(features, self.legal(obs)), memory

    def values(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.net(obs, memory)[1:]

    def value_of(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        """`values` for raw observations, with which a rollout bootstraps at a time limit."""
        return self.infer(self.values, obs, memory)

    def start_from_clone(self, weights: Mapping[str, Tensor]) -> None:
        assert self.anchor is not None
        self.net.actor.load_state_dict(self.anchor.net.actor.state_dict())
        self.net.policy.load_state_dict(self.anchor.net.policy.state_dict())

    def follow_schedules(self) -> None:
        self.entropy_weight.fill_(self.scheduled(self.ent_coef, self.ent_coef_final))

    def schedule_metrics(self) -> dict[str, float]:
        log_std = self.net.policy.log_std
        return {} if log_std is None else {"train/std": log_std.exp().mean().item()}

    def make_dataset(self) -> OnPolicyDataset:
        return RolloutDataset(self) if self.n_steps else EpisodeDataset(self, self.num_envs)

    def update_steps(self) -> list[UpdateStep]:
        return [Descend("total", self.net, self.loss)]

    def loss(self, batch: Rollout) -> Loss:
        features, values, _ = self.net(batch.obs, batch.memory, batch.continues)
        policy = self.net.policy(features[:-1], self.legal(batch.acted_on))
        value, real = values[:-1], batch.weight > 0
        with torch.no_grad():
            advantage = rollout_advantage(batch.reward, batch.discount, values, real, self.gae_lambda)
            value_target = value + advantage
        gain = (log_prob := policy.log_prob(batch.action)) * self.normalized(advantage, real)
        if self.anchor is not None:
            gain = gain - self.anchor.on_log_probs(batch.acted_on, batch.action, log_prob)
        losses = self.combine(gain, value - value_target, policy.entropy(), batch.weight)
        return losses | deferred(explained_variance, advantage, values, batch.weight)

    def normalized(self, advantage: Tensor, real: Tensor) -> Tensor:
        return standardized(advantage, real) if self.normalize_advantage else advantage

    def combine(self, gain: Tensor, value_error: Tensor, entropy: Tensor, weight: Tensor) -> dict[str, Tensor]:
        """The weighted sum of the policy's loss, the value loss and the entropy bonus, and each of them for logging."""
        terms = torch.stack([-gain, value_error**2, entropy]) * weight
        policy_loss, value_loss, entropy = terms.flatten(1).sum(1)
        loss = policy_loss + self.vf_coef * value_loss - self.entropy_weight * entropy
        return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
