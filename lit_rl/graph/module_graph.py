"""A graph of a function that calls a torch module or its children."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from lit_rl.graph.graph import READS_VALUES, Graph, Runner, UntraceableError
from lit_rl.graph.snapshot import Snapshot
from lit_rl.graph.traceable import is_known


class ModuleGraph(Graph):
    """A graph whose state is the model's tensors and `more_state`. The function must not set the model's attributes."""

    def __init__(
        self, function: Runner, model: nn.Module, more_state: Sequence[Tensor] = (), arrays: bool = False
    ) -> None:
        attributes = [each for part in model.modules() for each in vars(part).values() if isinstance(each, Tensor)]
        function = function if is_known(model) else partial(_run_checked, function)
        super().__init__(function, [*model.parameters(), *model.buffers(), *attributes, *more_state], arrays)
        self.model = model
        self._unused = {child for child in model.children() if any(True for _ in child.parameters())}
        self._snapshot = Snapshot(model)

    def is_current(self) -> bool:
        """Whether the parts of the model that the graph uses are unchanged, apart from their tensors' values."""
        return self._snapshot.is_current()

    def _trace(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        before = Snapshot(self.model)
        try:
            module = super()._trace(inputs)
        finally:
            if changed := not before.is_current():
                before.restore()
        if changed:
            raise UntraceableError("it sets a module's attributes, which a graph would do only once")
        placeholders = module.graph.find_nodes(op="placeholder")
        read = {tensor for tensor, node in zip(self.state, placeholders, strict=False) if node.users}
        self._unused = {child for child in self._unused if read.isdisjoint((*child.parameters(), *child.buffers()))}
        self._snapshot = Snapshot(self.model, skipped=self._unused)
        return module


def _run_checked(function: Runner, *inputs: Tensor) -> list[Tensor]:
    """Run a user's code. Refuse random draws and reads of tensor values, which a trace would silently make constant."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with _RefuseValueReads():
            results = function(*inputs)
    finally:
        now: Any = np.random.get_state()
        if drew := random.getstate() != python or not all(map(np.array_equal, now, tuple[Any, ...](numpy))):
            random.setstate(python)
            np.random.set_state(numpy)
    if drew:
        raise UntraceableError("it draws from `random` or `np.random`, and a graph would keep the first numbers")
    return results


class _RefuseValueReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, torch.equal, Tensor.equal, torch.allclose):
            raise UntraceableError(READS_VALUES)
        return func(*args, **(kwargs or {}))
