"""A convolutional encoder for images."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.nn.initialization import make_orthogonal
from lit_rl.utils.errors import ConfigError


class ConvEncoder(nn.Module):
    """Convolutions with ReLUs, flattened. Takes grey or colour images, channels first or last, stacked or not.

    Args:
        channels: Each layer's output channels.
        kernels: Each layer's kernel size.
        strides: Each layer's stride.
        padded: Pad each layer's input with zeros, so that only its stride shrinks the image.
        channels_last: By default, two equal axes are the height and width, or else the shorter end is the channels.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        channels: Sequence[int] = (32, 32, 32, 32),
        kernels: Sequence[int] = (3, 3, 3, 3),
        strides: Sequence[int] = (2, 2, 2, 2),
        padded: bool = True,
        channels_last: bool | None = None,
    ) -> None:
        super().__init__()
        shape = observation_space.shape or ()
        if not len(channels) == len(kernels) == len(strides):
            raise ConfigError("The conv encoder needs as many kernels and strides as it has channels.")
        if channels_last is None and len(shape) > 2:
            first, middle, last = shape[-3:]
            channels_last = middle != last and (first == middle or last < first)
        self.channels_last = len(shape) > 2 and channels_last
        height, width = shape[-3:-1] if self.channels_last else shape[-2:]
        depth = math.prod(shape) // (height * width)
        self.shape, self.layers = (depth, height, width), nn.Sequential()
        for (inputs, outputs), kernel, stride in zip(pairwise([depth, *channels]), kernels, strides, strict=True):
            layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2 if padded else 0)
            make_orthogonal(layer.weight, 2**0.5)
            self.layers.extend([layer, nn.ReLU()])

    @staticmethod
    def takes(leaf: spaces.Space) -> bool:
        return isinstance(leaf, spaces.Box | spaces.MultiBinary) and len(leaf.shape) >= 2

    def forward(self, images: Tensor) -> Tensor:
        if self.channels_last:
            images = images.movedim(-1, -3)
        # In this layout oneDNN convolves without reordering its input and output.
        images = images.reshape(-1, *self.shape).to(memory_format=torch.channels_last, copy=True)
        return self.layers(images).movedim(1, -1).flatten(1)
