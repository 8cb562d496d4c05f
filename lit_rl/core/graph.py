"""Running a function of tensors as one traced graph, without Python modules, autograd or guards in the way."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from lit_rl.core import graph_passes
from lit_rl.core.cuda_graph import CudaGraph
from lit_rl.core.graph_plan import plan

Runner = Callable[..., list[Tensor]]

TRACING = ContextVar("tracing", default=False)


class Graph:
    """`function(*inputs)`, traced once for each shape of its first input and then replayed.

    The function must be a pure function of its inputs and of `state`, which it may change in place. Python values and
    branches are read only while tracing. If `state` is on a GPU, the graph becomes a CUDA graph. A call may
    overwrite the tensors that the last one gave.

    Args:
        function: Takes tensors and returns a list of them.
        state: Every tensor that the function reads or writes besides its inputs.
        arrays: Take and give NumPy arrays in place of tensors, on the CPU.
    """

    def __init__(self, function: Runner, state: Sequence[Tensor], arrays: bool = False) -> None:
        self.function, self.arrays = function, arrays
        self.state = list({id(tensor): tensor for tensor in state}.values())
        self._runners: dict[torch.Size, Runner] = {}
        self._address = 0
        self._turn = threading.Lock()  # All calls work in the same memory.

    @np.errstate(all="ignore")  # Like torch, give a NaN without a warning.
    def __call__(self, *inputs: Any) -> list[Any]:
        with self._turn:
            if (address := self.state[0].data_ptr()) != self._address:  # as after a move to shared memory
                self._address, self._runners = address, {}
            if (shape := inputs[0].shape) not in self._runners:
                self._runners[shape] = self._build(inputs)
            with torch._C._InferenceMode(True):  # `torch.inference_mode` without its Python wrapper
                return self._runners[shape](*inputs)

    def _build(self, inputs: Sequence[Tensor]) -> Runner:
        state = [tensor.detach() for tensor in self.state]
        device = state[0].device
        inputs = [torch.as_tensor(each).to(device) for each in inputs]
        module = self._trace(inputs)
        graph_passes.simplify(module.graph)
        graph_passes.share_conversions(module.graph)
        with torch.autocast(device.type, enabled=False):  # The trace has its casts.
            if device.type != "cpu":
                fixed = graph_passes.precompute(module.graph, state)
                module.recompile()
                return CudaGraph(partial(module.forward, *fixed), state, inputs)
            graph_passes.use_faster_matmul(module.graph)
            graph_passes.keep_lstm_workspace(module.graph)
            return plan(module, graph_passes.precompute(module.graph, state), self.arrays)

    def _trace(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        """Tracing runs the function for real, so it is given copies of the state, which other processes may share."""
        originals = [tensor.data for tensor in self.state]
        device, token = inputs[0].device, TRACING.set(True)
        try:
            for tensor in self.state:
                tensor.data = tensor.data.clone()
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                module = make_fx(lambda _, tensors: self.function(*tensors))(self.state, [x.clone() for x in inputs])
        finally:
            TRACING.reset(token)
            for tensor, original in zip(self.state, originals, strict=True):
                tensor.data = original
        module.graph.set_codegen(fx.graph.CodeGen())  # plain positional arguments, not two lists
        return module


def is_traceable(module: torch.nn.Module) -> bool:
    """Whether a module is all lit_rl's and torch's code, with no hooks: then no Python state hides in it."""
    return all(
        type(part).__module__.startswith(("lit_rl.", "torch.nn.")) and not _has_hooks(part) for part in module.modules()
    )


def _has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
