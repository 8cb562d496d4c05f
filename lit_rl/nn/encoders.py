"""Encoders turn a preprocessed observation into one feature vector, [..., size]."""

import math
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.errors import ConfigError, blamed_on_settings
from lit_rl.nn.preprocess import Observation, Preprocessor


class Encoder(nn.Module):
    size: int
    action_scores = 0  # how many of its first outputs score the actions' first features: see `PolicyHead`

    def __init__(self, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.shapes = preprocessor.shapes

    def batch_shape(self, obs: Observation) -> torch.Size:
        return obs[0].shape[: obs[0].ndim - len(self.shapes[0])]


class FlatEncoder(Encoder):
    """All leaves, flattened and joined."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        super().__init__(preprocessor)
        self.size = sum(math.prod(shape) for shape in self.shapes)

    def forward(self, obs: Observation) -> Tensor:
        batch = self.batch_shape(obs)
        flat = [leaf if leaf.ndim == len(batch) + 1 else leaf.reshape(*batch, -1) for leaf in obs]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=-1)


class CustomEncoder(Encoder):
    """A user's module, which sees floats with one batch axis, nested as the observation space is.

    It is in training mode only while gradients are taken, so dropout and batch norm leave acting and targets alone.
    """

    def __init__(self, preprocessor: Preprocessor, build: Callable[[spaces.Space], nn.Module]) -> None:
        super().__init__(preprocessor)
        self.layout = preprocessor.layout
        boxes = [spaces.Box(-np.inf, np.inf, shape) for shape in self.shapes]
        with blamed_on_settings("The encoder does not work on these observations"), torch.no_grad():
            self.module = build(self.layout.nest(boxes, spaces.Dict, spaces.Tuple))
            self.size = self(tuple(torch.zeros(2, *shape) for shape in self.shapes)).shape[-1]
        self.action_scores = getattr(self.module, "action_scores", 0)

    def forward(self, obs: Observation) -> Tensor:
        leaves = [leaf.reshape(-1, *shape) for leaf, shape in zip(obs, self.shapes, strict=True)]
        self.module.train(self.training and torch.is_grad_enabled())
        features = self.module(self.layout.nest(leaves))
        self.module.train(self.training)
        if features.shape[:-1] != (len(leaves[0]),):
            raise ConfigError(
                f"encoder must return [batch, features], but gave {list(features.shape)} for a batch of "
                f"{len(leaves[0])}. End it with nn.Flatten()."
            )
        return features.reshape(*self.batch_shape(obs), -1)
