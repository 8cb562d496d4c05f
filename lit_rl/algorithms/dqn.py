"""Deep Q-learning (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and dueling as options."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, smooth_l1_loss

from lit_rl.core.cloning import copy_clone
from lit_rl.core.epsilon_greedy import EpsilonGreedyModule
from lit_rl.core.steps import Descend, Follow, Loss, UpdateStep
from lit_rl.data.batches import Transitions
from lit_rl.envs.actions import DiscreteActions
from lit_rl.envs.make import EnvSpec
from lit_rl.functional.values import only_legal, value_of
from lit_rl.nn.networks import Dueling, frozen_copy
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks

TD_LOSSES: dict[str, Any] = {"mse": mse_loss, "huber": smooth_l1_loss}


class DQN(EpsilonGreedyModule):
    """Deep Q-learning, for Discrete actions.

    Args:
        loss: The loss on the TD error. Huber's resists outliers, and so learns too little from rare, large rewards.
        double: Let the online network pick the next action, and the target network value it.
        dueling: Learn a state's value and its actions' advantages separately.
        target_network: Whether targets come from a lagged copy of the network, or from the network itself.
        tau: How far the target network moves at each of its updates. 1 is a hard copy.
        target_update_interval: Environment steps between those updates. By default 1 if `tau` is below 1, and otherwise
            a 200th of `total_steps` up to 100, or a 2,000th up to 2,000 if that is more.
    """

    action_kinds = (DiscreteActions,)
    default_n_steps = 5
    search_space: ClassVar[dict[str, Any]] = {"train_freq": [1, 2, 4, 8]}

    def __init__(
        self,
        env: EnvSpec,
        *,
        loss: Literal["mse", "huber"] = "mse",
        double: bool = True,
        dueling: bool = True,
        target_network: bool = True,
        tau: float = 1.0,
        target_update_interval: int | None = None,
        gamma: float = 0.995,
        train_freq: int = 4,
        exploration_persistence: int = 8,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            env,
            gamma=gamma,
            train_freq=train_freq,
            exploration_persistence=exploration_persistence,
            **kwargs,
        )
        self.penalty, self.double_q = TD_LOSSES[checks.one_of("loss", loss, TD_LOSSES)], double
        self.tau = checks.rate("tau", tau)
        if target_update_interval is None:
            steps = self.total_steps
            target_update_interval = 1 if self.tau < 1 else max(min(steps // 200, 100), min(steps // 2_000, 2_000), 1)
        self.target_update_interval = checks.count("target_update_interval", target_update_interval)

        self.q = Dueling(self.network(1 + self.actions.size)) if dueling else self.network(self.actions.size)
        self.q_target = frozen_copy(self.q) if target_network else None

    def values(self, obs: Observation) -> Tensor:
        return only_legal(self.q(obs), self.legal(obs))

    def act(self, obs: Observation) -> Tensor:
        values = self.values(obs)
        return (values if self.anchor is None else self.anchor.favour(obs, values)).argmax(-1)

    def update_steps(self) -> list[UpdateStep]:
        steps: list[UpdateStep] = [Descend("q", self.q, self.q_loss)]
        if self.q_target is not None:
            steps.append(Follow(self.q_target, self.q, self.tau, self.target_update_interval, "env_steps"))
        return steps

    def q_loss(self, batch: Transitions) -> Loss:
        with torch.no_grad():
            next_q = only_legal((self.q_target or self.q)(batch.next_obs), self.legal(batch.next_obs))
            next_value = value_of(next_q, self.act(batch.next_obs)) if self.double_q else next_q.amax(-1)
        q = value_of(values := self.q(batch.obs), batch.action)
        losses = self.td_loss(batch, q, next_value, self.penalty) | {"q": q.mean()}
        if self.anchor is not None:
            losses["loss"] = losses["loss"] + self.anchor.on_values(
                batch.obs, only_legal(values, self.legal(batch.obs))
            )
        return losses

    def start_from_clone(self, weights: Mapping[str, Tensor]) -> None:
        """The clone's logits become small advantages."""
        network = self.q.network if isinstance(self.q, Dueling) else self.q
        copy_clone(weights, network, "net.policy.output", slice(-self.actions.size, None), scale=0.01)
