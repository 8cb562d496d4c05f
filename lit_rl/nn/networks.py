"""The networks that algorithms are made of."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.functional.values import dueling_q, value_of
from lit_rl.functional.weights import polyak_
from lit_rl.nn.encoders import Encoder
from lit_rl.nn.preprocess import Observation

ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def mlp(inputs: int, hidden_sizes: Sequence[int], activation: str) -> nn.Sequential:
    """Linear layers, each followed by the activation."""
    layers = [(nn.Linear(*sizes), ACTIVATIONS[activation]()) for sizes in pairwise([inputs, *hidden_sizes])]
    return nn.Sequential(*chain(*layers))


class Trunk(nn.Module):
    """An encoder followed by a body of hidden layers.

    Args:
        make_body: Takes the number of inputs, and returns the body and its number of outputs.
        extra_inputs: How many more numbers the body gets beside the encoder's features, such as a critic's action.
    """

    def __init__(
        self, encoder: Encoder, make_body: Callable[[int], tuple[nn.Module, int]], extra_inputs: int = 0
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.hidden, self.size = make_body(encoder.size + extra_inputs)
        self.action_scores = 0 if list(self.hidden.parameters()) else encoder.action_scores

    def forward(self, obs: Observation, extra: Tensor | None = None) -> Tensor:
        """`extra` may have more batch axes in front. The observations are encoded once and broadcast over them."""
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
        """Returns [..., outputs], in full precision even under autocast, so that TD targets are accurate."""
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
            other parameters are 0, so that they neither affect it nor get its gradient (Bester et al. 2019).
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


def played_value(critic: nn.Module, obs: Observation, action: Tensor) -> Tensor:
    """A critic's value of actions that were played, [B]. For `OptionValues`, action is [B, K + P]."""
    if not isinstance(critic, OptionValues):
        return critic(obs, action).squeeze(-1)
    options = critic.network.output.out_features
    option, parameters = action[:, :options].argmax(-1), action[:, options:]
    seen = parameters if critic.reads is None else parameters * critic.reads[option]
    return value_of(critic.network(obs, seen), option)


def frozen_copy[M: nn.Module](network: M) -> M:
    """A copy that takes no gradients, to serve as a target network."""
    return copy.deepcopy(network).requires_grad_(False)


def keep_local[M: nn.Module](network: M) -> M:
    """Keep a network that has no optimizer out of hogwild's shared memory, so that it is fixed during evaluation."""
    vars(network)["worker_local"] = True
    return network


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move a target's weights toward its source's. Buffers such as batch-norm statistics are copied outright."""
    followers = dict(target.named_parameters())
    weights: dict[str, Tensor] = dict(source.named_parameters())
    pairs: Iterable[tuple[Tensor, Tensor]] = zip(target.buffers(), source.buffers(), strict=True)
    if not followers.keys().isdisjoint(weights) and [*followers] != [*weights]:  # Pruning has changed one of the two.
        weights = {name: weights[name] if name in weights else _computed_weight(source, name) for name in followers}
        buffers = dict(source.named_buffers())
        pairs = ((buffer, buffers.get(name, buffer)) for name, buffer in target.named_buffers())
    polyak_([*followers.values()], [*weights.values()], tau)
    for target_buffer, buffer in pairs:
        target_buffer.copy_(buffer)


def _computed_weight(network: nn.Module, name: str) -> Tensor:
    """The value of a weight that pruning or a parametrization has renamed in only one of two networks."""
    path, _, name = name.removesuffix("_orig").rpartition(".")
    layer = network.get_submodule(path)
    if hasattr(layer, f"{name}_mask"):  # The attribute itself is only as new as the last forward pass.
        return getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask")
    return getattr(layer, name)
