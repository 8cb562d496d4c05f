"""Static memory planning: a graph's values get preallocated buffers, so a call need not allocate, view or convert.

The operations on those buffers become lists of calls with their arguments bound. Operations on large tensors, which
torch does faster, stay nodes of the graph.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from lit_rl.graph import kernels
from lit_rl.graph.aliases import is_view, memory_owner, mutates, output_operand
from lit_rl.graph.kernels import binding
from lit_rl.graph.processor import SMALL, numpy_multiplications

aten = torch.ops.aten


def plan(module: fx.GraphModule, state: list[Tensor], arrays: bool) -> Callable[..., list[Any]]:
    """Compile the graph into a function of the arguments that follow `state`.

    With `arrays`, the arguments and results are NumPy arrays. Otherwise the next call may overwrite the results.
    """
    planner = _Planner(module, state, arrays)
    for node in module.graph.nodes:
        planner.add(node)
    return partial(fx.GraphModule({}, planner.graph).forward, *reversed(planner.arguments))


class _Planner:
    """Builds a new graph from the nodes of a traced one, in order.

    Attributes:
        static: The buffer of each value that has one.
        dynamic: For each value that torch computes or reads at run time, its node in the new graph.
        arguments: The new graph's first arguments in reverse order. They are buffers and functions to call.
        cat_inputs: The values that are computed right into the output of a `cat`, with that node and their offset.
        in_use: The memory of each value that is still to be read.
        free: Memory that can be reused, by size. The last of each list is the likeliest to be in the CPU's cache.
    """

    def __init__(self, module: fx.GraphModule, state: list[Tensor], arrays: bool) -> None:
        self.arrays, self.multiplications = arrays, numpy_multiplications()
        self.static: dict[fx.Node, Any] = dict(zip(module.graph.nodes, state, strict=False))
        self.static |= {node: getattr(module, node.target).detach() for node in module.graph.find_nodes(op="get_attr")}
        self.dynamic: dict[fx.Node, fx.Node] = {}
        self.graph, self.arguments = fx.Graph(), list[Any]()
        self.calls: list[Callable[[], Any]] = []  # the calls since the new graph's last node
        self.last_use = {memory_owner(used): node for node in module.graph.nodes for used in node.all_input_nodes}
        self.cat_inputs = dict(self._find_cat_inputs(module.graph))
        self.in_use: dict[fx.Node, Tensor] = {}
        self.free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def add(self, node: fx.Node) -> None:
        if node in self.static:
            return
        if node.op == "placeholder":
            self._add_input(node)
        elif node.op == "output":
            self._flush()
            self.graph.output(fx.map_arg(node.args[0], self._result))
        else:
            if self.static.keys() >= set(node.all_input_nodes):
                self._add_static(node)
            if node not in self.static:
                self._add_dynamic(node)
        self._release(node)

    def _add_input(self, node: fx.Node) -> None:
        given = self.graph.placeholder(node.name)
        if not self.arrays:
            return self._store(node, given)
        self._call(self._allocate(node).numpy().__setitem__, ..., given)

    def _add_static(self, node: Any) -> None:
        """All the node's operands have buffers. Give its result one too, unless it is large and has no kernel."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.static.__getitem__)
        operand = output_operand(node)
        if is_view(node):
            self.static[node] = node.target(*args, **kwargs)
        elif _is_small(node) and not _meta(node).numel():  # An empty tensor needs no computing.
            self._allocate(node)
        elif kernels.is_usable(node, self.multiplications):
            alike = node.target in kernels.POINTWISE and all(_same_layout(each, node) for each in node.all_input_nodes)
            if alike and node not in self.cat_inputs:  # The result may then reuse an operand's buffer.
                self._release(node)
            out = self.static[node] = self.static[operand] if operand else self._allocate(node)
            arrays = fx.map_arg(node.args, lambda each: self.static[each].detach().numpy())
            self.calls += kernels.KERNELS[node.target](out.numpy(), *arrays, **kernels.options(node))
        elif operand or (mutates(node) and not node.target._schema.returns):
            self.static[node] = self.static[operand] if operand else None
            self.calls.append(partial(binding(node.target), *args, **kwargs))
        elif _is_small(node):
            fill, compute = self._allocate(node).copy_, partial(binding(node.target), *args, **kwargs)
            self.calls.append(lambda: fill(compute()))

    def _add_dynamic(self, node: Any) -> None:
        self._flush()
        target = binding(node.target)
        if node.target is aten.relu.default and node.args[0].target in kernels.PRODUCTS:
            target = torch.relu_ if len(node.args[0].users) == 1 else target
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)
        self._store(node, self.graph.call_function(target, args, kwargs))

    def _store(self, node: fx.Node, value: fx.Node) -> None:
        if _is_small(node) and memory_owner(node) is node:
            self._call(self._allocate(node).copy_, value)
        else:
            self.dynamic[node] = value

    def _allocate(self, node: fx.Node) -> Tensor:
        like = _meta(node)
        if node in self.cat_inputs:
            whole, start = self.cat_inputs[node]
            memory = self._memory(whole).view(like.dtype)[start : start + like.numel()]
        else:
            memory = self._memory(node).view(like.dtype)
        place = self.static[node] = memory.as_strided(like.shape, like.stride())
        return place

    def _memory(self, node: fx.Node) -> Tensor:
        if node not in self.in_use:
            size = _meta(node).numel() * _meta(node).element_size()
            self.in_use[node] = self.free[size].pop() if self.free[size] else torch.empty(size, dtype=torch.uint8)
        return self.in_use[node]

    def _find_cat_inputs(self, graph: fx.Graph) -> Iterator[tuple[fx.Node, tuple[fx.Node, int]]]:
        """Find values that are last read by a flat `cat`, as gradients are."""
        for whole in graph.find_nodes(op="call_function", target=aten.cat.default):
            joined, start = _meta(whole), 0
            for part in cast(list[fx.Node], whole.args[0]) if joined is not None and joined.ndim == 1 else ():
                made, size = _meta(owner := memory_owner(part)), _meta(part).numel()
                fits = made.dtype == joined.dtype and made.numel() == size
                if fits and self.last_use[owner] is whole and owner.target is not aten.cat.default:
                    yield owner, (whole, start)
                start += size

    def _release(self, node: fx.Node) -> None:
        """Free the buffers that `node` is the last to read."""
        for owner in map(memory_owner, node.all_input_nodes):
            if self.last_use[owner] is node and owner in self.in_use:
                self.free[self.in_use[owner].numel()].append(self.in_use.pop(owner))

    def _operand(self, node: fx.Node) -> fx.Node:
        if node not in self.dynamic:
            self.in_use.pop(memory_owner(node), None)  # It is never freed, since torch may return a view of it.
            self.dynamic[node] = self._add_argument(self.static[node])
        return self.dynamic[node]

    def _result(self, node: fx.Node) -> fx.Node:
        if not self.arrays:
            return self._operand(node)
        if node in self.static:
            return self._call(self.static[node].detach().numpy().copy)
        return self._call(np.ndarray.copy, self._call(Tensor.numpy, self.dynamic[node]))

    def _add_argument(self, value: Any) -> fx.Node:
        self.arguments.append(value)
        with self.graph.inserting_before(None):
            return self.graph.placeholder(f"given_{len(self.arguments)}")

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(operator.call, (self._add_argument(function), *args))

    def _flush(self) -> None:
        if self.calls:
            self._call(partial(_run, self.calls))
            self.calls = []


def _run(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()


def _meta(node: fx.Node) -> Any:
    """The shape, strides and dtype of the node's result, as a fake tensor."""
    return node.meta.get("val")


def _is_small(node: fx.Node) -> bool:
    value = _meta(node)
    return isinstance(value, Tensor) and value.is_contiguous() and value.numel() <= SMALL and not output_operand(node)


def _same_layout(operand: fx.Node, node: fx.Node) -> bool:
    return bool(_meta(operand).is_contiguous() and _meta(operand).shape in (_meta(node).shape, ()))
