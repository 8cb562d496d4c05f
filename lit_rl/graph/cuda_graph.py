"""Capturing a function as a CUDA graph, which launches all its kernels in one call."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraph:
    """Inputs may be on any device. Every call returns the same output tensors, without waiting for the GPU.

    Args:
        function: Takes tensors on the GPU and returns a list of them.
        state: The tensors that it may change in place. Capturing leaves their values as they were.
        examples: Example inputs on the GPU.
    """

    def __init__(self, function: Callable[..., list[Tensor]], state: list[Tensor], examples: list[Tensor]) -> None:
        self.function = function  # It is kept alive because it owns constants that the graph reads.
        self.inputs, self.graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
        device = self.inputs[0].device
        with torch.no_grad(), torch.cuda.device(device), torch.random.fork_rng([device]):
            before = [tensor.clone() for tensor in state]
            function(*self.inputs)  # A warm-up, since libraries initialise themselves in ways that cannot be captured.
            for tensor, value in zip(state, before, strict=True):
                tensor.copy_(value)
            # Other threads may use the GPU meanwhile, such as one that writes a checkpoint.
            with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.outputs = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for fixed, given in zip(self.inputs, inputs, strict=True):
            fixed.copy_(given, non_blocking=True)
        self.graph.replay()
        return self.outputs
