"""DDPG in a parameterised action space (Hausknecht and Stone 2016)."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.algorithms.ddpg import DDPG
from lit_rl.core.epsilon_greedy import EpsilonGreedyModule
from lit_rl.core.steps import Loss
from lit_rl.data.batches import Transitions
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.compound_actions import HybridActions
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.masked import masked_mean
from lit_rl.functional.values import only_legal
from lit_rl.nn.distributions import Categorical
from lit_rl.nn.exploration import gumbel_softmax
from lit_rl.nn.networks import OptionValues
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks


class HybridDDPG(EpsilonGreedyModule, DDPG):
    """One actor gives the probability of each option, and all the parameters.

    Args:
        critic: `expected` values every option in one pass, and the actor maximises their exact expectation.
            `probabilities` takes the actor's whole output as its input.
        barrier_coef: The weight, in normalised returns, of the options' mean log-probability in the actor's objective
            (Agarwal et al. 2021). Unlike an entropy bonus, it still has a gradient where the softmax has saturated.
        option_parameters: For the `expected` critic, the indices of the parameters that each option reads, as in PDQN.
    """

    action_kinds: ClassVar[tuple[type[HybridActions], ...]] = (HybridActions,)
    actions: HybridActions

    def __init__(
        self,
        env: EnvSpec,
        *,
        critic: Literal["expected", "probabilities"] = "expected",
        barrier_coef: float = 0.03,
        option_parameters: Sequence[Sequence[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.expected = checks.one_of("critic", critic, ("expected", "probabilities")) == "expected"
        self.barrier_coef = checks.non_negative("barrier_coef", barrier_coef)
        self.option_parameters = option_parameters
        super().__init__(env, **kwargs)

    def make_critic(self) -> nn.Module:
        reads = self.actions.parameters_read(self.option_parameters)
        if not self.expected:
            return super().make_critic()
        return OptionValues(self.network(self.actions.options, extra_inputs=self.actions.continuous), reads)

    def choose(self, actor: nn.Module, obs: Observation) -> tuple[Categorical, Tensor]:
        logits, parameters = actor(obs).split([self.actions.options, self.actions.continuous], dim=-1)
        return Categorical(only_legal(logits, self.legal(obs))), self.bound(parameters)

    def act(self, obs: Observation) -> Tensor:
        choice, parameters = self.choose(self.actor, obs)
        return torch.cat([choice.probs, parameters], dim=-1)

    def probabilities(self, obs: Observation) -> Tensor:
        return self.choose(self.actor, obs)[0].probs

    def sample(self, obs: Observation) -> Tensor:
        """Like `act`, but the highest score is that of a random draw from the options' probabilities."""
        choice, parameters = self.choose(self.actor, obs)
        return torch.cat([choice.probs / torch.empty_like(choice.probs).exponential_(), parameters], dim=-1)

    def behave(self, obs: Arrays) -> np.ndarray:
        return gumbel_softmax(super().behave(obs), self.actions.options, self.rng)

    def choice_value(self, critic: nn.Module, obs: Observation, choice: Categorical, parameters: Tensor) -> Tensor:
        if self.expected:
            return (choice.probs * critic(obs, parameters)).sum(-1)
        return critic(obs, torch.cat([choice.probs, parameters], dim=-1)).squeeze(-1)

    def policy_value(self, actor: nn.Module, critic: nn.Module, obs: Observation) -> Tensor:
        return self.choice_value(critic, obs, *self.choose(actor, obs))

    def actor_loss(self, batch: Transitions) -> Loss:
        choice, parameters = self.choose(self.actor, batch.obs)
        value, legal = self.choice_value(self.critic, batch.obs, choice, parameters).mean(), self.legal(batch.obs)
        barrier = choice.log_probs.mean() if legal is None else masked_mean(choice.log_probs, legal)
        return {"loss": -value - self.barrier_coef * barrier, "entropy": choice.entropy().mean()}
