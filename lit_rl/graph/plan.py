"""Giving a graph's values fixed places in memory, so that a call has nothing to allocate, view or convert.

The operations on those values become lists of calls with their arguments bound. What is left in the graph is what torch
does better alone: operations on large tensors.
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
from lit_rl.graph.aliases import is_view, overwritten, owner_of, writes
from lit_rl.graph.kernels import binding
from lit_rl.graph.processor import SMALL, numpy_multiplications

aten = torch.ops.aten


def plan(module: fx.GraphModule, state: list[Tensor], arrays: bool) -> Callable[..., list[Any]]:
    """The graph as a function of the arguments that follow `state`.

    With `arrays`, those and the results are arrays. Otherwise the next call may overwrite the results.
    """
    planner = _Planner(module, state, arrays)
    for node in module.graph.nodes:
        planner.add(node)
    return partial(fx.GraphModule({}, planner.graph).forward, *reversed(planner.given))


class _Planner:
    """Builds a new graph from the nodes of a traced one, in order.

    Attributes:
        fixed: The values that have a place, as tensors.
        loose: The values that the new graph handles, as its nodes.
        given: The new graph's first arguments, last first: fixed tensors, and lists of calls.
        pieces: The values that are made right inside the one that joins them, with where they start in it.
        held: The memory of each value that is still to be read. After that it is `spare`.
    """

    def __init__(self, module: fx.GraphModule, state: list[Tensor], arrays: bool) -> None:
        self.arrays, self.multiplications = arrays, numpy_multiplications()
        self.fixed: dict[fx.Node, Any] = dict(zip(module.graph.nodes, state, strict=False))
        self.fixed |= {node: getattr(module, node.target).detach() for node in module.graph.find_nodes(op="get_attr")}
        self.loose: dict[fx.Node, fx.Node] = {}
        self.graph, self.given = fx.Graph(), list[Any]()
        self.calls: list[Callable[[], Any]] = []  # those since the new graph's last node
        self.last_use = {owner_of(used): node for node in module.graph.nodes for used in node.all_input_nodes}
        self.pieces = dict(self._find_pieces(module.graph))
        self.held: dict[fx.Node, Tensor] = {}
        self.spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size; the last is warmest in the cache

    def add(self, node: fx.Node) -> None:
        if node in self.fixed:
            return
        if node.op == "placeholder":
            self._add_input(node)
        elif node.op == "output":
            self._flush()
            self.graph.output(fx.map_arg(node.args[0], self._result))
        else:
            if self.fixed.keys() >= set(node.all_input_nodes):
                self._add_fixed(node)
            if node not in self.fixed:
                self._add_loose(node)
        self._release(node)

    def _add_input(self, node: fx.Node) -> None:
        given = self.graph.placeholder(node.name)
        if not self.arrays:
            return self._settle(node, given)
        self._call(self._place(node).numpy().__setitem__, ..., given)

    def _add_fixed(self, node: Any) -> None:
        """Give the result a fixed place, as all operands have, unless it is large and has no kernel."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.fixed.__getitem__)
        operand = overwritten(node)
        if is_view(node):
            self.fixed[node] = node.target(*args, **kwargs)
        elif _is_small(node) and not _value(node).numel():  # such as the memory of a policy that has none
            self._place(node)
        elif kernels.suits(node, self.multiplications):
            alike = node.target in kernels.POINTWISE and all(_alike(each, node) for each in node.all_input_nodes)
            if alike and node not in self.pieces:  # so that the result may take an operand's place
                self._release(node)
            out = self.fixed[node] = self.fixed[operand] if operand else self._place(node)
            arrays = fx.map_arg(node.args, lambda each: self.fixed[each].detach().numpy())
            self.calls += kernels.KERNELS[node.target](out.numpy(), *arrays, **kernels.options(node))
        elif operand or (writes(node) and not node.target._schema.returns):
            self.fixed[node] = self.fixed[operand] if operand else None
            self.calls.append(partial(binding(node.target), *args, **kwargs))
        elif _is_small(node):
            fill, compute = self._place(node).copy_, partial(binding(node.target), *args, **kwargs)
            self.calls.append(lambda: fill(compute()))

    def _add_loose(self, node: Any) -> None:
        self._flush()
        target = binding(node.target)
        if node.target is aten.relu.default and _is_sole_reader(node):
            target = torch.relu_
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)
        self._settle(node, self.graph.call_function(target, args, kwargs))

    def _settle(self, node: fx.Node, value: fx.Node) -> None:
        if _is_small(node) and owner_of(node) is node:
            self._call(self._place(node).copy_, value)
        else:
            self.loose[node] = value

    def _place(self, node: fx.Node) -> Tensor:
        like = _value(node)
        if node in self.pieces:
            whole, start = self.pieces[node]
            memory = self._memory(whole).view(like.dtype)[start : start + like.numel()]
        else:
            memory = self._memory(node).view(like.dtype)
        place = self.fixed[node] = memory.as_strided(like.shape, like.stride())
        return place

    def _memory(self, node: fx.Node) -> Tensor:
        if node not in self.held:
            size = _value(node).numel() * _value(node).element_size()
            self.held[node] = self.spare[size].pop() if self.spare[size] else torch.empty(size, dtype=torch.uint8)
        return self.held[node]

    def _find_pieces(self, graph: fx.Graph) -> Iterator[tuple[fx.Node, tuple[fx.Node, int]]]:
        """Values that are only made to be joined, as gradients are, with their places in the whole."""
        for whole in graph.find_nodes(op="call_function", target=aten.cat.default):
            joined, start = _value(whole), 0
            for part in cast(list[fx.Node], whole.args[0]) if joined is not None and joined.ndim == 1 else ():
                made, size = _value(owner := owner_of(part)), _value(part).numel()
                fits = made.dtype == joined.dtype and made.numel() == size
                if fits and self.last_use[owner] is whole and owner.target is not aten.cat.default:
                    yield owner, (whole, start)
                start += size

    def _release(self, node: fx.Node) -> None:
        """Let later values have the places of those that `node` is the last to read."""
        for owner in map(owner_of, node.all_input_nodes):
            if self.last_use[owner] is node and owner in self.held:
                self.spare[self.held[owner].numel()].append(self.held.pop(owner))

    def _operand(self, node: fx.Node) -> fx.Node:
        if node not in self.loose:
            self.held.pop(owner_of(node), None)  # for good, since what torch gives back may be a view of it
            self.loose[node] = self._give(self.fixed[node])
        return self.loose[node]

    def _result(self, node: fx.Node) -> fx.Node:
        if not self.arrays:
            return self._operand(node)
        if node in self.fixed:
            return self._call(self.fixed[node].detach().numpy().copy)
        return self._call(np.ndarray.copy, self._call(Tensor.numpy, self.loose[node]))

    def _give(self, value: Any) -> fx.Node:
        self.given.append(value)
        with self.graph.inserting_before(None):
            return self.graph.placeholder(f"given_{len(self.given)}")

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(operator.call, (self._give(function), *args))

    def _flush(self) -> None:
        if self.calls:
            self._call(partial(_run, self.calls))
            self.calls = []


def _run(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()


def _value(node: fx.Node) -> Any:
    """A stand-in that has the shape, layout and type of the node's result."""
    return node.meta.get("val")


def _is_small(node: fx.Node) -> bool:
    value = _value(node)
    return isinstance(value, Tensor) and value.is_contiguous() and value.numel() <= SMALL and not overwritten(node)


def _alike(operand: fx.Node, node: fx.Node) -> bool:
    return bool(_value(operand).is_contiguous() and _value(operand).shape in (_value(node).shape, ()))


def _is_sole_reader(node: Any) -> bool:
    source = node.args[0]
    return source.target in kernels.PRODUCTS and len(source.users) == 1
