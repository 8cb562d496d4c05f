"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.core.cloning import copy_clone
from lit_rl.core.replay_module import ReplayModule
from lit_rl.core.steps import Descend, Follow, Loss, UpdateStep
from lit_rl.data.batches import Transitions
from lit_rl.data.collector import Step
from lit_rl.envs.actions import Actions, BoundedBoxActions
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.bounds import clip_inverting_gradients
from lit_rl.functional.schedules import linear
from lit_rl.nn.exploration import OrnsteinUhlenbeckNoise, pink_noise
from lit_rl.nn.networks import frozen_copy, played_value
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks


class DDPG(ReplayModule):
    """A deterministic actor that maximises a learned critic's value, for Box actions.

    Actions and noise are in units in which the space's bounds are -1 and 1.

    Args:
        tau: How far the target networks move at each of their updates.
        target_update_interval: Updates between those moves. `policy_delay` by default.
        policy_delay: Updates of the critic for each one of the actor.
        critic_learning_rate: The critic's own step size. `learning_rate` by default.
        inverting_gradients: Keep the actor within the bounds by scaling its gradients, in place of a tanh.
        noise: Gaussian noise, correlated as `exploration_persistence` says, or Ornstein-Uhlenbeck noise.
        noise_scale: The noise's sigma at the start.
        noise_final_scale: The floor to which sigma falls. Half of `noise_scale` by default.
        noise_decay_fraction: The part of the run over which it falls.
        ou_theta: How strongly Ornstein-Uhlenbeck noise is pulled back to 0.
        ou_dt: Its time step.
    """

    action_kinds: ClassVar[tuple[type[Actions], ...]] = (BoundedBoxActions,)
    search_space: ClassVar[dict[str, Any]] = {
        "tau": {"low": 0.002, "high": 0.1, "log": True},
        "noise_scale": {"low": 0.05, "high": 0.6, "log": True},
    }

    def __init__(
        self,
        env: EnvSpec,
        *,
        tau: float = 0.02,
        target_update_interval: int | None = None,
        policy_delay: int = 1,
        critic_learning_rate: float | None = None,
        inverting_gradients: bool = True,
        noise: Literal["gaussian", "ou"] = "gaussian",
        noise_scale: float = 0.3,
        noise_final_scale: float | None = None,
        noise_decay_fraction: float = 0.5,
        ou_theta: float = 0.15,
        ou_dt: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, **kwargs)
        self.tau = checks.rate("tau", tau)
        self.policy_delay = checks.count("policy_delay", policy_delay)
        interval = checks.optional(checks.count, "target_update_interval", target_update_interval)
        self.target_update_interval = interval or self.policy_delay
        self.critic_learning_rate = checks.optional(checks.positive, "critic_learning_rate", critic_learning_rate)
        self.bound = clip_inverting_gradients if inverting_gradients else torch.tanh
        self.initial_scale = checks.non_negative("noise_scale", noise_scale)
        final_scale = self.initial_scale / 2 if noise_final_scale is None else noise_final_scale
        self.final_scale = checks.non_negative("noise_final_scale", final_scale)
        self.noise_decay_fraction = checks.fraction("noise_decay_fraction", noise_decay_fraction)
        shape = (self.num_envs, self.actions.continuous)
        theta, dt = checks.fraction("ou_theta", ou_theta), checks.rate("ou_dt", ou_dt)
        checks.one_of("noise", noise, ("gaussian", "ou"))
        self.noise = OrnsteinUhlenbeckNoise(shape, theta, dt) if noise == "ou" else pink_noise(shape, self.persistence)

        self.actor, self.critic = self.make_actor(), self.make_critic()
        self.actor_target, self.critic_target = frozen_copy(self.actor), frozen_copy(self.critic)

    def make_actor(self) -> nn.Module:
        return self.network(self.actions.size)

    def make_critic(self) -> nn.Module:
        return self.network(1, extra_inputs=self.actions.size)

    @property
    def noise_scale(self) -> float:
        return linear(self.initial_scale, self.final_scale, self.progress, self.noise_decay_fraction)

    def act(self, obs: Observation) -> Tensor:
        return self.bound(self.actor(obs))

    def behave(self, obs: Arrays) -> np.ndarray:
        return self.noise.perturb(self.greedy(obs), self.noise_scale, self.rng)

    def values(self, obs: Observation) -> Tensor:
        return self.policy_value(self.actor, self.critic, obs)

    def on_env_step(self, step: Step) -> None:
        self.noise.reset(step.ended)

    def update_steps(self) -> list[UpdateStep]:
        return [
            Descend("critic", self.critic, self.critic_loss, self.critic_learning_rate),
            Descend("actor", self.actor, self.actor_loss, every=self.policy_delay),
            Follow(self.critic_target, self.critic, self.tau, every=self.target_update_interval),
            Follow(self.actor_target, self.actor, self.tau, every=self.target_update_interval),
        ]

    def policy_value(self, actor: nn.Module, critic: nn.Module, obs: Observation) -> Tensor:
        """A critic's value of the action that an actor chooses, [B]."""
        return critic(obs, self.bound(actor(obs))).squeeze(-1)

    def next_value(self, obs: Observation) -> Tensor:
        return self.policy_value(self.actor_target, self.critic_target, obs)

    def critic_loss(self, batch: Transitions) -> Loss:
        with torch.no_grad():
            next_value = self.next_value(batch.next_obs)
        return self.td_loss(batch, played_value(self.critic, batch.obs, batch.action), next_value)

    def actor_loss(self, batch: Transitions) -> Loss:
        return self.anchored(-self.values(batch.obs).mean(), batch.obs)

    def anchored(self, loss: Tensor, obs: Observation) -> Tensor:
        """Add the penalty for leaving a clone, if the run started from one."""
        return loss if self.anchor is None else loss + self.anchor.on_actions(obs, self.act(obs))

    def start_from_clone(self, weights: Mapping[str, Tensor]) -> None:
        if self.actions.choices:
            return super().start_from_clone(weights)
        copy_clone(weights, self.actor, "squashed" if self.bound is torch.tanh else "net.policy.output", slice(None))

    def schedule_metrics(self) -> dict[str, float]:
        return {"train/noise_scale": self.noise_scale} if self.actions.continuous else {}
