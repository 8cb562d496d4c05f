"""Running a network on the collector's arrays."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_rl.core.compilation import may_trace
from lit_rl.core.graph import Graph
from lit_rl.envs.observations import Arrays
from lit_rl.nn.preprocess import Preprocessor


def to_device(tensor: Tensor, module: LightningModule) -> Tensor:
    """Floats are cast on the way, since not every device has float64."""
    dtype = cast(torch.dtype, module.dtype) if tensor.is_floating_point() else None
    return tensor.to(module.device, dtype, non_blocking=module.device.type == "cuda")


class Inference:
    """`function(preprocessed observation)` from arrays to an array, without gradients, and traced if allowed.

    With a memory, the function takes that too and also returns the new one, which then replaces the old in place.
    """

    def __init__(
        self, module: LightningModule, preprocess: Preprocessor, function: Callable[..., Any], trace: bool
    ) -> None:
        leaves = len(preprocess.shapes) + bool(preprocess.layout.mask_size)

        @torch.no_grad()
        def run(*tensors: Tensor) -> list[Tensor]:
            placed = [to_device(tensor, module) for tensor in tensors]
            result = function(preprocess(tuple(placed[:leaves]), module.dtype), *(memory := placed[leaves:]))
            return list(result) if memory else [result]

        self.device_type, self.arrays = module.device.type, trace and module.device.type == "cpu"
        self.run = Graph(run, [*module.parameters(), *module.buffers()], self.arrays) if trace else run

    def __call__(self, obs: Arrays, memory: np.ndarray | None) -> np.ndarray:
        if torch.is_autocast_enabled(self.device_type):  # Act in full precision, as the saved policy will.
            with torch.autocast(self.device_type, enabled=False):
                return self(obs, memory)
        inputs: Any = obs if memory is None else (*obs, memory)
        if self.arrays:
            results: Any = self.run(*inputs)
        else:
            results = [result.numpy(force=True) for result in self.run(*map(torch.from_numpy, inputs))]
        if memory is not None and memory.size:
            memory[:] = results[1]
        return results[0]


class InferenceCache:
    """One `Inference` for each function that a module has run."""

    def __init__(self) -> None:
        self._known: dict[str, Inference] = {}

    def get(self, module: Any, function: Callable[..., Any]) -> Inference:
        if (inference := self._known.get(function.__name__)) is None:
            trace = may_trace(module, module.compile_setting)
            inference = self._known[function.__name__] = Inference(module, module.preprocess, function, trace)
        return inference

    def clear(self) -> None:
        self._known.clear()
