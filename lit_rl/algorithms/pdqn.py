"""Parameterised deep Q-learning (Xiong et al. 2018), with the multi-pass Q network (Bester et al. 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.algorithms.ddpg import DDPG
from lit_rl.core.epsilon_greedy import EpsilonGreedyModule
from lit_rl.core.steps import Loss
from lit_rl.data.batches import Transitions
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.compound_actions import HybridActions
from lit_rl.functional.values import only_legal
from lit_rl.nn.networks import OptionValues
from lit_rl.nn.preprocess import Observation
from lit_rl.utils.errors import log


class PDQN(EpsilonGreedyModule, DDPG):
    """An actor proposes parameters for every option, and a Q network picks among the options so completed.

    Args:
        multi_pass: Let each option's value see only that option's own parameters, as MP-DQN does.
        option_parameters: For each option, the indices of the parameters that it reads, such as `[[0], [1], []]`. An
            inner Tuple of one Box for each option says so itself. Otherwise each reads all, by default.
    """

    action_kinds = (HybridActions,)
    actions: HybridActions
    critic: OptionValues

    def __init__(
        self,
        env: EnvSpec,
        *,
        multi_pass: bool = True,
        option_parameters: Sequence[Sequence[int]] | None = None,
        inverting_gradients: bool = True,
        max_grad_norm: float | None = 10.0,
        **kwargs: Any,
    ) -> None:
        self.multi_pass, self.option_parameters = multi_pass, option_parameters
        super().__init__(env, inverting_gradients=inverting_gradients, max_grad_norm=max_grad_norm, **kwargs)

    def make_actor(self) -> nn.Module:
        return self.network(self.actions.continuous)

    def make_critic(self) -> nn.Module:
        reads = self.actions.parameters_read(self.option_parameters)
        network = self.network(self.actions.options, extra_inputs=self.actions.continuous)
        return OptionValues(network, reads if self.multi_pass else None)

    def on_fit_start(self) -> None:
        if self.multi_pass and self.critic.reads is None:
            log.warning("Every option sees all the parameters. Set option_parameters, or multi_pass to false.")

    def act(self, obs: Observation) -> Tensor:
        parameters = self.bound(self.actor(obs))
        return torch.cat([only_legal(self.critic(obs, parameters), self.legal(obs)), parameters], dim=-1)

    def values(self, obs: Observation) -> Tensor:
        return self.act(obs)[:, : self.actions.options]

    def policy_value(self, actor: nn.Module, critic: nn.Module, obs: Observation) -> Tensor:
        return only_legal(critic(obs, self.bound(actor(obs))), self.legal(obs)).amax(-1)

    def actor_loss(self, batch: Transitions) -> Loss:
        """Sums over all legal options. Otherwise one whose parameters start out badly would never be picked."""
        q, legal = self.critic(batch.obs, self.bound(self.actor(batch.obs))), self.legal(batch.obs)
        return -(q if legal is None else q * legal).sum(-1).mean()
