"""A graph of a function that runs an agent's networks."""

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
    """Its state is the agent's tensors and `more_state`. It refuses a function that sets the agent's attributes."""

    def __init__(
        self, function: Runner, agent: nn.Module, more_state: Sequence[Tensor] = (), arrays: bool = False
    ) -> None:
        loose = [value for part in agent.modules() for value in vars(part).values() if isinstance(value, Tensor)]
        function = function if is_known(agent) else partial(_run_watched, function)
        super().__init__(function, [*agent.parameters(), *agent.buffers(), *loose, *more_state], arrays)
        self.agent = agent
        self._unread = {child for child in agent.children() if any(True for _ in child.parameters())}
        self._snapshot = Snapshot(agent)

    def is_current(self) -> bool:
        """Whether the parts of the agent that the graph has read are as they were."""
        return self._snapshot.holds()

    def _trace(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        before = Snapshot(self.agent)
        try:
            module = super()._trace(inputs)
        finally:
            if changed := not before.holds():
                before.restore()
        if changed:
            raise UntraceableError("it sets a module's attributes, which a graph would do only once")
        placeholders = module.graph.find_nodes(op="placeholder")
        read = {tensor for tensor, node in zip(self.state, placeholders, strict=False) if node.users}
        self._unread = {child for child in self._unread if read.isdisjoint((*child.parameters(), *child.buffers()))}
        self._snapshot = Snapshot(self.agent, skipped=self._unread)
        return module


def _run_watched(function: Runner, *inputs: Tensor) -> list[Tensor]:
    """Run a user's code, and refuse the Python values that a trace would take for constants without noticing."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with _NoValues():
            results = function(*inputs)
    finally:
        if drew := random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy)):
            random.setstate(python)
            np.random.set_state(numpy)
    if drew:
        raise UntraceableError("it draws from `random` or `np.random`, and a graph would keep the first numbers")
    return results


class _NoValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, torch.equal, Tensor.equal, torch.allclose):
            raise UntraceableError(READS_VALUES)
        return func(*args, **(kwargs or {}))
