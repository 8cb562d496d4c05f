"""Running a function of tensors as one traced graph, without the overhead of modules, autograd or guards."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from lit_rl.graph import passes
from lit_rl.graph.aliases import is_operator, output_operand
from lit_rl.graph.cuda_graph import CudaGraph
from lit_rl.graph.plan import plan

Runner = Callable[..., list[Tensor]]

TRACING = ContextVar("tracing", default=False)  # true while a function is being traced

READS_VALUES = "it reads a tensor's values into Python, as `item`, `if`, `one_hot` or a batch norm without momentum do"


class UntraceableError(Exception):
    """A graph would not give the function's results. The message says why. No state has been changed."""


class Graph:
    """`function(*inputs)`, traced once for each shape of its first input and then replayed.

    The function must be a pure function of its inputs and of `state`, which it may change in place. Python values and
    branches are read only while tracing. If `state` is on a GPU, the graph becomes a CUDA graph. A call may
    overwrite the tensors that the last call returned. A call that has to trace may raise `UntraceableError`.

    Args:
        function: Takes tensors and returns a list of them.
        state: Every tensor that the function reads or writes besides its inputs.
        arrays: Take and return NumPy arrays in place of tensors, on the CPU.
    """

    def __init__(self, function: Runner, state: Sequence[Tensor], arrays: bool = False) -> None:
        self.function, self.arrays = function, arrays
        self.state = list({id(tensor): tensor for tensor in state}.values())
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._address = 0
        self._lock = threading.Lock()  # Calls cannot overlap, since all use the same preallocated memory.

    @np.errstate(all="ignore")  # Like torch, give a NaN without a warning.
    def __call__(self, *inputs: Any) -> list[Any]:
        with self._lock:
            if (address := self.state[0].data_ptr()) != self._address:  # The state has moved, as to shared memory.
                self._address, self._runners = address, {}
            if (runner := self._runners.get(signature := (inputs[0].shape, inputs[0].dtype))) is None:
                with torch.inference_mode(False):
                    runner = self._runners[signature] = self._build(inputs)
            with torch._C._InferenceMode(True):  # `torch.inference_mode` without its Python wrapper
                return runner(*inputs)

    def _build(self, examples: Sequence[Any]) -> Runner:
        state = [tensor.detach() for tensor in self.state]
        device = state[0].device
        inputs = [torch.as_tensor(each).to(device) for each in examples]
        module = self._trace(inputs)
        passes.replace_in_place_views(module.graph)
        _require_fixed_shapes(module.graph)
        passes.simplify(module.graph)
        passes.share_conversions(module.graph)
        with torch.autocast(device.type, enabled=False):  # The trace already contains autocast's casts.
            if device.type != "cpu":
                fixed = passes.precompute(module.graph, state)
                module.recompile()
                return CudaGraph(partial(module.forward, *fixed), state, inputs)
            passes.use_faster_matmul(module.graph)
            passes.keep_lstm_workspace(module.graph)
            return plan(module, passes.precompute(module.graph, state), self.arrays)

    def _trace(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        """Tracing really runs the function, so it runs on copies of the state, which other processes may share."""
        _start_autograd()
        originals = [tensor.data for tensor in self.state]
        copies = [each.clone() for each in originals]
        device, token = inputs[0].device, TRACING.set(True)
        try:
            for tensor, copy in zip(self.state, copies, strict=True):
                tensor.data = copy
            generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
            # Without one fake mode for the whole trace, make_fx spends a third of its time building one for each node.
            with generators, tracing(TracingContext(FakeTensorMode())):
                module = make_fx(lambda _, tensors: self.function(*tensors))(self.state, [x.clone() for x in inputs])
            if not all(map(Tensor.is_set_to, self.state, copies)):
                raise UntraceableError("it assigns to a tensor's `data`, or reshapes a weight or buffer in place")
        except UntraceableError:
            raise
        except Exception as error:  # If the fault is the function's own, running it eagerly shows that best.
            reason = f"tracing it fails with {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
            raise UntraceableError(READS_VALUES if "_local_scalar_dense" in str(error) else reason) from error
        finally:
            TRACING.reset(token)
            for tensor, original in zip(self.state, originals, strict=True):
                tensor.data = original
        module.graph.set_codegen(fx.graph.CodeGen())  # plain positional arguments, not two lists
        return module


@cache
def _start_autograd() -> None:
    """Have autograd count the devices before a trace does, since that pretends that there is a GPU.

    Autograd would start a thread for it, and could then not be used in any fork of this process.
    """
    if not torch.cuda.is_available():
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), requires_grad=True).backward()


def _require_fixed_shapes(graph: fx.Graph) -> None:
    """Refuse shapes that vary, since a trace records them as constants, as in the gradient of `x[mask].mean()`."""
    for node in filter(is_operator, graph.nodes):
        varies = torch.Tag.dynamic_output_shape in node.target.tags
        if node.target is torch.ops.aten.index.Tensor:
            varies = any(index and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in node.args[1])
        if varies:
            raise UntraceableError(f"the shape that {node.target} gives depends on a tensor's values, as in `x[mask]`")
    for node in graph.nodes:
        reshapes = is_operator(node) and torch.Tag.inplace_view in node.target.tags
        if reshapes or ((out := output_operand(node)) and out.meta["val"].shape != node.meta["val"].shape):
            raise UntraceableError(f"it resizes a tensor in place, in {node.name}")
