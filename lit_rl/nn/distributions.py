"""Stochastic policies: the action space picks the distribution."""

from functools import cached_property
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lit_rl.envs.actions import Actions
from lit_rl.envs.spaces.compound_actions import CompoundActions
from lit_rl.functional.densities import gaussian_log_density
from lit_rl.functional.values import ILLEGAL, only_legal, value_of
from lit_rl.graph.moving import Movable


class Distribution(Protocol):
    @property
    def mode(self) -> Tensor: ...
    def sample(self) -> Tensor: ...
    def log_prob(self, value: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Categorical:
    """Like torch's, but a sample costs one random number, where torch draws one for each of the actions."""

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
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class Gaussian:
    """A diagonal Gaussian, [..., D]. torch's `Normal` would synchronise with the GPU at every draw."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.mode, self.log_std = mean, mean, log_std

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), torch.randn_like(self.mean)).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return gaussian_log_density((value - self.mean) / self.log_std.exp(), self.log_std).sum(-1)

    def entropy(self) -> Tensor:
        return -gaussian_log_density(1.0, self.log_std).sum().expand(self.mean.shape[:-1])


class Compound:
    """K independent categoricals, [..., K, options], and perhaps a Gaussian, over the vectors of `CompoundActions`.

    `sizes` holds each categorical's number of options. The logits beyond those are padding.
    """

    def __init__(self, choices: Categorical, sizes: tuple[int, ...], numbers: Distribution | None) -> None:
        self.choices, self.sizes, self.numbers = choices, sizes, numbers

    @property
    def probs(self) -> Tensor:
        """The probabilities of all parts' options, joined as in a flat action mask."""
        return torch.cat([self.choices.probs[..., part, :size] for part, size in enumerate(self.sizes)], -1)

    @property
    def mode(self) -> Tensor:
        return self.choices.mode if self.numbers is None else torch.cat([self.choices.mode, self.numbers.mode], -1)

    def sample(self) -> Tensor:
        chosen = self.choices.sample()
        return chosen if self.numbers is None else torch.cat([chosen, self.numbers.sample()], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        parts = len(self.sizes)
        log_prob = self.choices.log_prob(value[..., :parts].long()).sum(-1)
        return log_prob if self.numbers is None else log_prob + self.numbers.log_prob(value[..., parts:])

    def entropy(self) -> Tensor:
        entropy = self.choices.entropy().sum(-1)
        return entropy if self.numbers is None else entropy + self.numbers.entropy()


class PolicyHead(Movable):
    """Turns features into an action distribution. For a Box it is a Gaussian with a learned, state-independent std.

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
        with torch.no_grad():  # The first policy is nearly uniform.
            self.output.weight.mul_(0.01)
            self.output.bias.zero_()
        self.log_std = nn.Parameter(torch.full((actions.continuous,), log_std_init)) if actions.continuous else None
        self.sizes, self.options = actions.choices, sum(actions.choices)
        self.compound = isinstance(actions, CompoundActions)
        # The indices of each part's logits as a row. Short rows are padded with the index of one extra, illegal logit.
        rows = [torch.arange(end - n, end) for n, end in zip(actions.choices, accumulate(actions.choices), strict=True)]
        self.table = pad_sequence(rows, True, padding_value=self.options) if rows and self.compound else None

    def forward(self, features: Tensor, legal: Tensor | None = None) -> Distribution:
        if direct := self.action_scores:
            outputs = self.output(features[..., direct:])
            outputs = outputs + nn.functional.pad(features[..., :direct], (0, outputs.shape[-1] - direct))
        else:
            outputs = self.output(features)
        if self.action_features is not None:
            # state · (W action) is computed as (Wᵀ state) · action, which spares embedding every action each time.
            outputs = nn.functional.linear(outputs, self.action_features)
        outputs = outputs.to(self.output.weight.dtype)  # full precision, even under autocast
        if not self.compound:
            return Categorical(only_legal(outputs, legal)) if self.log_std is None else self._gaussian(outputs)
        if self.table is None:
            return self._gaussian(outputs)
        logits = nn.functional.pad(only_legal(outputs[..., : self.options], legal), (0, 1), value=ILLEGAL)
        choices = Categorical(logits.index_select(-1, self.table.flatten()).unflatten(-1, self.table.shape))
        numbers = None if self.log_std is None else self._gaussian(outputs[..., self.options :])
        return Compound(choices, self.sizes, numbers)

    def _gaussian(self, mean: Tensor) -> Distribution:
        assert self.log_std is not None
        return Gaussian(mean, self.log_std)
