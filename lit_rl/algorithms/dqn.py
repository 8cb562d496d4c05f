"""Deep Q-learning (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and dueling as options."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss, smooth_l1_loss

from lit_rl import checks
from lit_rl.core.replay_module import ReplayModule
from lit_rl.core.steps import Descend, Loss, UpdateStep
from lit_rl.data.batches import Transitions
from lit_rl.data.collector import Step
from lit_rl.envs.actions import DiscreteActions
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.observations import Arrays
from lit_rl.functional.returns import td_target
from lit_rl.functional.schedules import linear
from lit_rl.functional.values import value_of
from lit_rl.nn.networks import Dueling, follow, frozen_copy
from lit_rl.nn.preprocess import Observation

TD_LOSSES = {"mse": mse_loss, "huber": smooth_l1_loss}


class DQN(ReplayModule):
    """Deep Q-learning, for Discrete actions.

    Args:
        loss: The loss on the TD error. Huber's resists outliers, but so learns too little from rare, large rewards.
        double: Let the online network pick the next action, and the target network value it.
        dueling: Learn a state's value and its actions' advantages apart.
        target_network: Whether targets come from a lagged copy of the network, or from the network itself.
        tau: How far the target network moves at each of its updates. 1 is a hard copy.
        target_update_interval: Environment steps between those updates. By default 1 if `tau` is below 1, and otherwise
            a 200th of `total_steps`, up to 2,000.
        exploration_initial_eps: The chance of a random action at the start.
        exploration_final_eps: The floor to which that chance falls.
        exploration_fraction: The part of the run over which it falls.
    """

    action_kinds = (DiscreteActions,)

    def __init__(
        self,
        env: EnvSpec,
        *,
        loss: Literal["mse", "huber"] = "mse",
        double: bool = False,
        dueling: bool = False,
        target_network: bool = True,
        tau: float = 1.0,
        target_update_interval: int | None = None,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        exploration_fraction: float = 0.2,
        max_grad_norm: float | None = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, max_grad_norm=max_grad_norm, **kwargs)
        self.td_loss = TD_LOSSES[checks.one_of("loss", loss, TD_LOSSES)]
        self.double_q = double
        self.tau = checks.rate("tau", tau)
        if target_update_interval is None:
            target_update_interval = 1 if self.tau < 1 else min(max(self.total_steps // 200, 1), 2_000)
        self.target_update_interval = checks.count("target_update_interval", target_update_interval)
        self.initial_eps = checks.fraction("exploration_initial_eps", exploration_initial_eps)
        self.final_eps = checks.fraction("exploration_final_eps", exploration_final_eps)
        self.exploration_fraction = checks.fraction("exploration_fraction", exploration_fraction)

        self.q = Dueling(self.network(1 + self.actions.size)) if dueling else self.network(self.actions.size)
        self.q_target = frozen_copy(self.q) if target_network else None

    @property
    def epsilon(self) -> float:
        return linear(self.initial_eps, self.final_eps, self.progress, self.exploration_fraction)

    def act(self, obs: Observation) -> Tensor:
        return self.q(obs).argmax(-1)

    def behave(self, obs: Arrays) -> np.ndarray:
        action = self.greedy(obs)
        at_random = (self.rng.random(self.num_envs) < self.epsilon).nonzero()[0]
        if len(at_random):
            action[at_random] = self.actions.random(self.rng, len(at_random))
        return action

    def on_env_step(self, step: Step) -> None:
        if self.dataset.just_passed(self.target_update_interval) and self.q_target is not None:
            follow(self.q_target, self.q, self.tau)

    def update_steps(self) -> list[UpdateStep]:
        return [Descend("q", self.q, self.q_loss)]

    def q_loss(self, batch: Transitions) -> Loss:
        with torch.no_grad():
            next_q = (self.q_target or self.q)(batch.next_obs)
            next_value = value_of(next_q, self.act(batch.next_obs)) if self.double_q else next_q.amax(-1)
        q = value_of(self.q(batch.obs), batch.action)
        return {"loss": self.td_loss(q, td_target(batch.reward, batch.discount, next_value)), "q": q.mean()}

    def schedule_metrics(self) -> dict[str, float]:
        return {"train/epsilon": self.epsilon}
