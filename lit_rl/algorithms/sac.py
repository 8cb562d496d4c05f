"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.core.cloning import LEAST_LOG_STD, copy_clone
from lit_rl.core.replay_module import ReplayModule
from lit_rl.core.steps import Descend, Follow, Loss, UpdateStep
from lit_rl.data.batches import Transitions
from lit_rl.envs.actions import BoundedBoxActions
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.densities import squashed_gaussian
from lit_rl.nn.networks import Twins, frozen_copy
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks


class SAC(ReplayModule):
    """A stochastic actor that maximises return plus entropy, for Box actions.

    Args:
        tau: How far the target critics move at each of their updates.
        target_update_interval: Updates between those moves.
        critic_learning_rate: The critics' own step size. `learning_rate` by default.
        ent_coef: The temperature, which weighs entropy against reward. `auto` learns it.
        ent_coef_init: Where a learned temperature starts.
        target_entropy: The entropy at which it holds the policy, where the action bounds are -1 and 1. `auto` is minus
            the number of action dimensions.
    """

    action_kinds = (BoundedBoxActions,)
    search_space: ClassVar[dict[str, Any]] = {"tau": {"low": 0.002, "high": 0.1, "log": True}}

    def __init__(
        self,
        env: EnvSpec,
        *,
        tau: float = 0.02,
        target_update_interval: int = 1,
        critic_learning_rate: float | None = None,
        ent_coef: float | Literal["auto"] = "auto",
        ent_coef_init: float = 0.1,
        target_entropy: float | Literal["auto"] = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(env, **kwargs)
        self.tau = checks.rate("tau", tau)
        self.target_update_interval = checks.count("target_update_interval", target_update_interval)
        self.critic_learning_rate = checks.optional(checks.positive, "critic_learning_rate", critic_learning_rate)
        self.ent_coef = None if ent_coef == "auto" else checks.non_negative("ent_coef", ent_coef)
        size = self.actions.size
        self.target_entropy = -size if target_entropy == "auto" else checks.finite("target_entropy", target_entropy)

        self.actor = self.network(2 * size)  # the means, and the logs of the standard deviations
        self.log_temperature = nn.Parameter(torch.tensor(math.log(checks.positive("ent_coef_init", ent_coef_init))))
        self.critic = Twins(lambda: self.network(1, extra_inputs=size))
        self.critic_target = frozen_copy(self.critic)

    def act(self, obs: Observation) -> Tensor:
        return self.actor(obs)[..., : self.actions.size].tanh()

    def draw(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """A reparameterised sample of the policy, and its log-density."""
        mean, log_std = self.actor(obs).chunk(2, dim=-1)
        return squashed_gaussian(mean, log_std.clamp(-20, 2), torch.randn_like(mean))

    def sample(self, obs: Observation) -> Tensor:
        return self.draw(obs)[0]

    def behave(self, obs: Arrays) -> np.ndarray:
        return self.infer(self.sample, obs)

    def values(self, obs: Observation) -> Tensor:
        return torch.minimum(*self.critic(obs, self.act(obs))).squeeze(-1)

    def update_steps(self) -> list[UpdateStep]:
        policy = nn.ParameterList([*self.actor.parameters(), self.log_temperature])
        return [
            Descend("critic", self.critic, self.critic_loss, self.critic_learning_rate),
            Descend("actor", policy, self.actor_loss),
            Follow(self.critic_target, self.critic, self.tau, every=self.target_update_interval),
        ]

    def soft_value(self, critic: nn.Module, obs: Observation) -> tuple[Tensor, Tensor]:
        """The lower critic's value of a drawn action with its entropy bonus, and its log-density. Both are [B]."""
        action, log_prob = self.draw(obs)
        temperature = self.log_temperature.detach().exp() if self.ent_coef is None else self.ent_coef
        return torch.minimum(*critic(obs, action)).squeeze(-1) - temperature * log_prob, log_prob

    def critic_loss(self, batch: Transitions) -> Loss:
        with torch.no_grad():
            next_value, _ = self.soft_value(self.critic_target, batch.next_obs)
        return self.td_loss(batch, self.critic(batch.obs, batch.action).squeeze(-1), next_value)

    def actor_loss(self, batch: Transitions) -> Loss:
        """Includes the temperature's loss, which needs the same draws. Neither term affects the other's gradient.

        `max_grad_norm` scales both gradients by one factor, which keeps the direction of each.
        """
        value, log_prob = self.soft_value(self.critic, batch.obs)
        loss, entropy = -value.mean(), -log_prob.detach().mean()
        if self.anchor is not None:
            loss = loss + self.anchor.on_actions(batch.obs, self.act(batch.obs))
        if self.ent_coef is not None:
            return {"loss": loss, "entropy": entropy}
        loss = loss + self.log_temperature * (entropy - self.target_entropy)
        return {"loss": loss, "entropy": entropy, "ent_coef": self.log_temperature.exp()}

    def start_from_clone(self, weights: Mapping[str, Tensor]) -> None:
        copy_clone(weights, self.actor, "squashed", slice(self.actions.size))
        self.actor.output.bias[self.actions.size :] = LEAST_LOG_STD
