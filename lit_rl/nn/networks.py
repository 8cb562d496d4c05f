"""The networks that algorithms are made of."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from lit_rl.functional.values import dueling_q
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
        features = self.encoder(obs)
        return self.hidden(features if extra is None else torch.cat([features, extra], dim=-1))


class Network(nn.Module):
    """A trunk and a linear output layer."""

    def __init__(self, trunk: Trunk, outputs: int) -> None:
        super().__init__()
        self.trunk, self.output = trunk, nn.Linear(trunk.size, outputs)

    def forward(self, obs: Observation, extra: Tensor | None = None) -> Tensor:
        """[..., outputs], in full precision even under autocast, for the sake of targets."""
        return self.output(self.trunk(obs, extra)).to(self.output.weight.dtype)


class Dueling(nn.Module):
    """Action values from a network whose first output is the state's value, and the others the advantages."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Observation) -> Tensor:
        return dueling_q(self.network(obs))


def frozen_copy(network: M) -> M:
    """A copy that takes no gradients, to serve as a target network."""
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move a target's weights toward its source's. Buffers such as batch-norm statistics are copied outright."""
    polyak_(list(target.parameters()), list(source.parameters()), tau)
    for target_buffer, buffer in zip(target.buffers(), source.buffers(), strict=True):
        target_buffer.copy_(buffer)
