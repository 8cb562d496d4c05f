"""Stochastic policies: the action space picks the distribution."""

from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributions import Independent, Normal

from lit_rl.envs.actions import Actions, BoxActions
from lit_rl.functional.values import value_of
from lit_rl.nn.networks import Trunk
from lit_rl.nn.preprocess import Observation


class Distribution(Protocol):
    @property
    def mode(self) -> Tensor: ...
    def sample(self) -> Tensor: ...
    def log_prob(self, value: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Categorical:
    """Like torch's, but sampling draws one random number, not one for each of what may be thousands of actions."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    @cached_property
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    @cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self) -> Tensor:
        cumulative = self.probs.cumsum(-1)
        total = cumulative[..., -1:]
        # `total - u * total` lies in (0, total], so an action with no probability is never drawn.
        return torch.searchsorted(cumulative, torch.addcmul(total, torch.rand_like(total), total, value=-1)).squeeze(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return value_of(self.log_probs, value)

    def entropy(self) -> Tensor:
        return -(self.probs * self.log_probs).sum(-1)


class PolicyHead(nn.Module):
    """Features to a distribution. Over a Box it is a Gaussian, with one learned spread for each dimension.

    Where actions have features, an action's logit is the dot product of the state's features and a learned linear
    embedding of the action's. What is learned about one action then carries over to those like it. The
    first `action_scores` inputs skip the embedding, and score the actions' first features as they are.
    """

    action_features: Tensor | None

    def __init__(self, inputs: int, actions: Actions, log_std_init: float, action_scores: int = 0) -> None:
        super().__init__()
        self.action_scores = 0 if actions.features is None else action_scores
        features = None if actions.features is None else torch.tensor(actions.features, dtype=torch.float32)
        self.register_buffer("action_features", features, persistent=False)
        self.output = nn.Linear(inputs - self.action_scores, actions.size if features is None else features.shape[1])
        with torch.no_grad():  # Start out nearly indifferent between actions.
            self.output.weight.mul_(0.01)
            self.output.bias.zero_()
        continuous = isinstance(actions, BoxActions)
        self.log_std = nn.Parameter(torch.full((actions.size,), log_std_init)) if continuous else None

    def forward(self, features: Tensor) -> Distribution:
        if direct := self.action_scores:
            outputs = self.output(features[..., direct:])
            outputs = outputs + nn.functional.pad(features[..., :direct], (0, outputs.shape[-1] - direct))
        else:
            outputs = self.output(features)
        if self.action_features is not None:
            # state · (W action) is computed as (Wᵀ state) · action, which spares embedding every action each time.
            outputs = nn.functional.linear(outputs, self.action_features)
        outputs = outputs.to(self.output.weight.dtype)  # full precision, even under autocast
        if self.log_std is None:
            return Categorical(outputs)
        return Independent(Normal(outputs, self.log_std.exp(), validate_args=False), 1, validate_args=False)


class StochasticPolicy(nn.Module):
    def __init__(self, trunk: Trunk, actions: Actions, log_std_init: float) -> None:
        super().__init__()
        self.trunk, self.head = trunk, PolicyHead(trunk.size, actions, log_std_init, trunk.action_scores)

    def forward(self, obs: Observation) -> Distribution:
        return self.head(self.trunk(obs))
