"""A function's kernels, recorded once and then launched as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class CudaGraph:
    """Inputs may lie on any device. Every call gives the same output tensors, and does not wait for them.

    Args:
        function: Takes tensors on the GPU and returns a list of them.
        state: What it may change in place, which recording leaves as it was.
        examples: Inputs on the GPU.
    """

    def __init__(
        self, function: Callable[..., list[Tensor]], state: Sequence[Tensor], examples: Sequence[Tensor]
    ) -> None:
        self.function = function  # which owns constants that the graph reads
        self.inputs, self.graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
        device = self.inputs[0].device
        with torch.no_grad(), torch.cuda.device(device), torch.random.fork_rng([device]):
            before = [tensor.clone() for tensor in state]
            function(*self.inputs)  # Libraries set themselves up at a first call, in ways that cannot be recorded.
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
