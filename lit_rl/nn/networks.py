"""The networks that algorithms are made of."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.functional.values import dueling_q, value_of
from lit_rl.functional.weights import polyak_
from lit_rl.nn.encoders import Encoder
from lit_rl.nn.preprocess import Observation

M = TypeVar("M", bound=nn.Module)

ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


class Trunk(nn.Module):
    """An encoder and hidden layers. A critic's action joins the encoder's features, as `extra_inputs` more of them."""

    def __init__(self, encoder: Encoder, hidden_sizes: Sequence[int], activation: str, extra_inputs: int = 0) -> None:
        super().__init__()
        self.encoder = encoder
        sizes = [encoder.size + extra_inputs, *hidden_sizes]
        self.hidden, self.size = nn.Sequential(), sizes[-1]
        self.action_scores = 0 if hidden_sizes else encoder.action_scores
        for inputs, width in pairwise(sizes):
            self.hidden.extend([nn.Linear(inputs, width), ACTIVATIONS[activation]()])

    def forward(self, obs: Observation, extra: Tensor | None = None) -> Tensor:
        """`extra` may have more batch axes in front, over which the observations are encoded only once."""
        features = self.encoder(obs)
        if extra is None:
            return self.hidden(features)
        if extra.ndim > features.ndim:
            features = features.expand(*extra.shape[:-1], -1)
        return self.hidden(torch.cat([features, extra], dim=-1))


class Network(nn.Module):
    """A trunk and a linear output layer."""

    def __init__(self, trunk: Trunk, outputs: int) -> None:
        super().__init__()
        self.trunk, self.output = trunk, nn.Linear(trunk.size, outputs)

    def forward(self, obs: Observation, extra: Tensor | None = None) -> Tensor:
        """[..., outputs], in full precision even under autocast, for the sake of targets."""
        return self.output(self.trunk(obs, extra)).to(self.output.weight.dtype)


class Twins(nn.ModuleList):
    """Two networks of one shape. Their outputs are stacked, [2, ..., outputs]."""

    def __init__(self, make: Callable[[], nn.Module]) -> None:
        super().__init__([make(), make()])

    def forward(self, obs: Observation, extra: Tensor | None = None) -> Tensor:
        return torch.stack([network(obs, extra) for network in self])


class Dueling(nn.Module):
    """Action values from a network whose first output is the state's value, and the others the advantages."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Observation) -> Tensor:
        return dueling_q(self.network(obs))


class OptionValues(nn.Module):
    """The value of each of K options, given P parameters.

    Args:
        reads: [K, P], true where an option reads a parameter. Each option's value then comes from a pass in which the
            other parameters are 0, so that they can neither sway it nor get its gradient (Bester et al. 2019).
    """

    reads: Tensor | None

    def __init__(self, network: Network, reads: np.ndarray | None) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("reads", None if reads is None else torch.tensor(reads).float(), persistent=False)

    def forward(self, obs: Observation, parameters: Tensor) -> Tensor:
        """parameters: [B, P]; result: [B, K]."""
        if self.reads is None:
            return self.network(obs, parameters)
        return self.network(obs, parameters * self.reads[:, None]).diagonal(dim1=0, dim2=2)

    def of(self, obs: Observation, action: Tensor) -> Tensor:
        """The value of actions that were played. action: [B, K + P], as `HybridActions` has it; result: [B]."""
        options = self.network.output.out_features
        option, parameters = action[:, :options].argmax(-1), action[:, options:]
        seen = parameters if self.reads is None else parameters * self.reads[option]
        return value_of(self.network(obs, seen), option)


def frozen_copy(network: M) -> M:
    """A copy that takes no gradients, to serve as a target network."""
    return copy.deepcopy(network).requires_grad_(False)


def keep_local(network: M) -> M:
    """Mark a network that no optimizer steps as each hogwild worker's own, so that it holds still while evaluated."""
    vars(network)["worker_local"] = True
    return network


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move a target's weights toward its source's. Buffers such as batch-norm statistics are copied outright."""
    polyak_(list(target.parameters()), list(source.parameters()), tau)
    for target_buffer, buffer in zip(target.buffers(), source.buffers(), strict=True):
        target_buffer.copy_(buffer)
