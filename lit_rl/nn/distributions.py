"""Stochastic policies: the action space picks the distribution."""

import torch
from torch import nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from lit_rl.envs.actions import Actions, BoxActions
from lit_rl.nn.networks import Network
from lit_rl.nn.preprocess import Observation


class StochasticPolicy(nn.Module):
    """Categorical over Discrete actions. Over a Box, a Gaussian with one learned spread for each dimension."""

    def __init__(self, network: Network, actions: Actions, log_std_init: float) -> None:
        super().__init__()
        self.network = network
        with torch.no_grad():  # Start out nearly indifferent between actions.
            network.output.weight.mul_(0.01)
            network.output.bias.zero_()
        continuous = isinstance(actions, BoxActions)
        self.log_std = nn.Parameter(torch.full((actions.size,), log_std_init)) if continuous else None

    def forward(self, obs: Observation) -> Distribution:
        outputs = self.network(obs)
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        return Independent(Normal(outputs, self.log_std.exp(), validate_args=False), 1, validate_args=False)
