"""Running a network on the collector's arrays."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_rl.core.graph import Graph
from lit_rl.envs.observations import Arrays
from lit_rl.nn.preprocess import Observation, Preprocessor


def to_device(tensor: Tensor, module: LightningModule) -> Tensor:
    """Floats are cast on the way, since not every device has float64."""
    return tensor.to(module.device, cast(torch.dtype, module.dtype) if tensor.is_floating_point() else None)


class Inference:
    """`function(preprocessed observation)` from arrays to an array, without gradients, and traced if allowed."""

    def __init__(
        self, module: LightningModule, preprocess: Preprocessor, function: Callable[[Observation], Tensor], trace: bool
    ) -> None:
        @torch.no_grad()
        def run(*obs: Tensor) -> list[Tensor]:
            return [function(preprocess(obs, module.dtype))]

        self.module, self.device_type = module, module.device.type
        self.run = Graph(run, [*module.parameters(), *module.buffers()], native=False) if trace else run

    def __call__(self, obs: Arrays) -> np.ndarray:
        if torch.is_autocast_enabled(self.device_type):  # Act in full precision, as the saved policy will.
            with torch.autocast(self.device_type, enabled=False):
                return self(obs)
        if self.device_type == "cpu":
            return self.run(*map(torch.from_numpy, obs))[0].numpy()
        return self.run(*(to_device(torch.from_numpy(leaf), self.module) for leaf in obs))[0].cpu().numpy()
