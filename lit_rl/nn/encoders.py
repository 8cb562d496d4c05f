"""Encoders turn a preprocessed observation into one feature vector, [..., size]."""

from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.envs.spaces.nesting import nest
from lit_rl.envs.spaces.observations import Leaf
from lit_rl.nn.conv import ConvEncoder
from lit_rl.nn.preprocess import Observation, Preprocessor, is_pixels
from lit_rl.utils.errors import ConfigError, blamed_on_settings


class Encoder(nn.Module):
    size: int
    action_scores = 0  # how many of its first outputs score the actions' first features: see `PolicyHead`

    def __init__(self, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.shapes = preprocessor.shapes

    def leaves_of(self, obs: Any) -> Observation:
        """Check that `obs` is preprocessed. An observation with one leaf may also be given as a bare tensor."""
        if isinstance(obs, tuple | list) and len(obs) >= len(self.shapes):
            return tuple(obs)
        (shape, *others), given = self.shapes, getattr(obs, "shape", "")
        if isinstance(obs, Tensor) and not others and obs.shape[max(obs.ndim - len(shape), 0) :] == shape:
            return (obs,)
        raise ConfigError(
            f"A network takes preprocessed observations: a tuple of tensors whose shapes end in "
            f"{', '.join(str(list(each)) for each in self.shapes)}. It got a {type(obs).__name__}"
            f"{given and f' of shape {list(given)}'}. For raw observations, call the model or a Policy."
        )

    def batch_shape(self, obs: Observation) -> torch.Size:
        return obs[0].shape[: obs[0].ndim - len(self.shapes[0])]

    @torch.no_grad()
    def measure_size(self) -> None:
        self.size = self(tuple(torch.zeros(2, *shape) for shape in self.shapes)).shape[-1]


class LeafEncoder(Encoder):
    """Concatenates all leaves. Those that `takes` accepts go through a module from `build`. The rest are flattened."""

    def __init__(
        self, preprocessor: Preprocessor, build: Callable[[spaces.Space], nn.Module], takes: Callable[[Leaf], bool]
    ) -> None:
        super().__init__(preprocessor)
        taken = [at for at, leaf in enumerate(preprocessor.layout.leaves) if takes(leaf)]
        self.parts = nn.ModuleDict({str(at): build(spaces.Box(-np.inf, np.inf, self.shapes[at])) for at in taken})
        self.measure_size()

    def forward(self, obs: Observation) -> Tensor:
        obs = self.leaves_of(obs)
        batch, flat = self.batch_shape(obs), []
        for at, (leaf, shape) in enumerate(zip(obs, self.shapes, strict=False)):
            if str(at) in self.parts:
                leaf = self.parts[str(at)](leaf.reshape(-1, *shape)).unflatten(0, batch)
            flat.append(leaf if leaf.ndim == len(batch) + 1 else leaf.reshape(*batch, -1))
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=-1)


class EmbeddingEncoder(nn.Module):
    """A learned vector of `size` numbers for each category. Those of a leaf's parts and stacked frames are summed."""

    def __init__(self, observation_space: spaces.Space, size: int = 16) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(spaces.flatdim(observation_space), size))

    @staticmethod
    def takes(leaf: Leaf) -> bool:
        return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)

    def forward(self, one_hot: Tensor) -> Tensor:
        return one_hot.flatten(1) @ self.table


class CustomEncoder(Encoder):
    """A user's module, which sees floats with one batch axis, nested as the observation space is.

    It is in training mode only while gradients are taken, so dropout and batch norm leave acting and targets alone.
    A part that was put in evaluation mode by itself, such as a frozen backbone, stays so until its own `train`.
    """

    def __init__(self, preprocessor: Preprocessor, build: Callable[[spaces.Space], nn.Module]) -> None:
        super().__init__(preprocessor)
        self.space = preprocessor.layout.seen
        self._frozen: list[nn.Module] = []  # the parts that were in evaluation mode while the encoder was training
        boxes = [spaces.Box(-np.inf, np.inf, shape) for shape in self.shapes]
        with blamed_on_settings("The encoder does not work on these observations"):
            self.module = build(nest(self.space, boxes, spaces.Dict, spaces.Tuple))
            self.train().measure_size()
        self.action_scores = getattr(self.module, "action_scores", 0)

    def train(self, mode: bool = True) -> Self:
        if self.training:
            self._frozen = [part for part in self.module.modules() if not part.training]
        super().train(mode)
        for part in self._frozen:
            part.training = False
        return self

    def _in_evaluation_mode(self, inputs: Any) -> Tensor:
        modes = [(part, part.training) for part in self.module.modules()]
        self.module.eval()
        try:
            return self.module(inputs)
        finally:
            self.module.train(modes[0][1])  # which the user's class may override
            for part, mode in modes:
                part.training = mode

    def forward(self, obs: Observation) -> Tensor:
        obs = self.leaves_of(obs)
        # The module gets copies, since it may write into its input, which other networks and the dataset share.
        leaves = [leaf.reshape(-1, *shape).clone() for leaf, shape in zip(obs, self.shapes, strict=False)]
        encode = self.module if self.training and torch.is_grad_enabled() else self._in_evaluation_mode
        features = encode(nest(self.space, leaves))
        if features.shape[:-1] != leaves[0].shape[:1]:
            raise ConfigError(
                f"encoder must return [batch, features], but gave {list(features.shape)} for a batch of "
                f"{len(leaves[0])}. End it with nn.Flatten()."
            )
        return features.reshape(*self.batch_shape(obs), -1)


NAMED = {"conv": ConvEncoder, "embedding": EmbeddingEncoder}
SMALLEST_IMAGE = 16  # Convolutions are the default from this many pixels on each side.


def make_encoder(preprocessor: Preprocessor, setting: Callable[..., nn.Module] | Literal["flat"] | None) -> Encoder:
    """By default, images go through convolutions and all else is flattened."""
    if setting is None or setting == "flat":
        return LeafEncoder(preprocessor, ConvEncoder, lambda leaf: setting is None and _is_image(leaf))
    kind = getattr(setting, "func", setting)
    if kind not in NAMED.values():
        return CustomEncoder(preprocessor, setting)
    takes = kind.takes  # type: ignore[union-attr]
    if not any(map(takes, preprocessor.layout.leaves)):
        wanted = "images" if kind is ConvEncoder else "Discrete or MultiDiscrete"
        raise ConfigError(f"This encoder needs observations that are {wanted}, not {preprocessor.layout.space}.")
    with blamed_on_settings("The encoder cannot be built"):
        return LeafEncoder(preprocessor, setting, takes)


def _is_image(leaf: Leaf) -> bool:
    return is_pixels(leaf) and sum(side >= SMALLEST_IMAGE for side in leaf.shape or ()) >= 2
