"""Handing a graph's small operations to NumPy, which starts one in a third of torch's time.

An array and a tensor can share their memory, so a value crosses between the two libraries without a copy.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

aten = torch.ops.aten

MOST_ELEMENTS = 2**13  # beyond which torch's kernels, and its threads, make up for its slower start
MOST_FOR = {
    aten.tanh.default: 2**20,
    aten.sum.dim_IntList: 2**15,
}  # NumPy's tanh takes as little as a tenth of the time
MOST_MULTIPLICATIONS = 2**18  # beyond which NumPy's BLAS would start threads of its own, against torch's
_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool}


@cache
def _filled(value: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, value, dtype)


def _addmm(bias: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = left.dot(right)
    result += bias
    return result


def _sum(x: np.ndarray, axes: Sequence[int] | None, keepdims: Any = False) -> Any:
    if x.ndim == 2 and axes == [0] and not keepdims:  # as a product, in a quarter of the time
        return _filled(1, x.shape[:1], x.dtype).dot(x)
    return np.add.reduce(x, tuple(axes or ()) or None, keepdims=keepdims)


def _clamp(x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _tanh_backward(gradient: np.ndarray, output: np.ndarray) -> np.ndarray:
    return gradient * (1 - output * output)


def _relu_backward(gradient: np.ndarray, output: np.ndarray, threshold: float) -> np.ndarray:
    return gradient * (output > threshold)


def _mse(x: np.ndarray, target: np.ndarray, reduction: int = 1) -> Any:
    squares = np.square(x - target)
    return np.add.reduce(squares, None) / (squares.size if reduction == 1 else 1) if reduction else squares


def _mse_backward(gradient: np.ndarray, x: np.ndarray, target: np.ndarray, reduction: int) -> np.ndarray:
    return (x - target) * (gradient * (2 / x.size if reduction == 1 else 2))


_COMPARISONS: dict[Any, Any] = {
    overload: function
    for name, function in {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}.items()
    for overload in (getattr(aten, name).Tensor, getattr(aten, name).Scalar)
} | {aten.eq.Tensor: np.equal, aten.logical_and.default: np.logical_and, aten.argmax.default: np.ndarray.argmax}

# Each takes the operator's own positional arguments.
_RULES: dict[Any, Any] = _COMPARISONS | {
    aten.add.Tensor: np.add,
    aten.add_.Tensor: operator.iadd,
    aten.sub.Tensor: np.subtract,
    aten.rsub.Scalar: lambda x, number: number - x,
    aten.mul.Tensor: np.multiply,
    aten.mul.Scalar: np.multiply,
    aten.div.Tensor: np.divide,
    aten.div.Scalar: np.divide,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.addcmul.default: lambda x, left, right: x + left * right,
    aten.neg.default: np.negative,
    aten.abs.default: np.absolute,
    aten.exp.default: np.exp,
    aten.log.default: np.log,
    aten.sqrt.default: np.sqrt,
    aten.minimum.default: np.minimum,
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.where.self: np.where,
    aten.tanh.default: np.tanh,
    aten.tanh_backward.default: _tanh_backward,
    aten.relu.default: lambda x: np.maximum(x, _filled(0, x.shape, x.dtype)),  # three times as fast as with a 0
    aten.threshold_backward.default: _relu_backward,
    aten.mse_loss.default: _mse,
    aten.mse_loss_backward.default: _mse_backward,
    aten.linalg_vector_norm.default: lambda x: np.sqrt(x.dot(x)),
    aten.mm.default: np.ndarray.dot,
    aten.addmm.default: _addmm,
    aten.sum.default: lambda x: np.add.reduce(x, None),
    aten.sum.dim_IntList: _sum,
    aten.mean.default: lambda x: np.add.reduce(x, None) / x.size,
    aten.cat.default: lambda parts, axis=0: np.ascontiguousarray(np.concatenate(parts, axis)),
}


def _view(node: Any) -> tuple[Callable[..., Any], Any] | None:
    """A view of an array, as a function and its second argument."""
    if node.target is aten.t.default:
        return getattr, "T"
    if node.target in (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim):
        return np.ndarray.reshape, tuple(node.meta["val"].shape)
    if node.target in (aten.slice.Tensor, aten.select.int) and len(node.args) > 2:
        source, axis, *where = node.args
        index = where[0] if node.target is aten.select.int else slice(*where, *[None] * (3 - len(where)))
        return operator.getitem, (*[slice(None)] * (axis % source.meta["val"].ndim), index, ...)
    return None


def _suits_numpy(node: Any) -> bool:
    if node.target not in _RULES or node.kwargs:
        return False
    result, *inputs = (each.meta["val"] for each in (node, *node.all_input_nodes))
    dtypes = {each.dtype for each in inputs} - {torch.bool}
    # The two libraries differ in how they promote mixed types, and in how they lay out a result.
    plain = len(dtypes) <= 1 if node.target in _COMPARISONS else dtypes == {result.dtype} and result.is_floating_point()
    if not (plain and dtypes <= _DTYPES and result.is_contiguous()):
        return False
    if node.target in (aten.mm.default, aten.addmm.default):
        return bool(result.numel() * node.args[-1].meta["val"].shape[0] <= MOST_MULTIPLICATIONS)
    if node.target is aten.linalg_vector_norm.default and (len(node.args) > 1 or inputs[0].ndim != 1):
        return False
    if node.target is aten.argmax.default and len(node.args) != 2:
        return False
    return bool(max(each.numel() for each in (result, *inputs)) <= MOST_FOR.get(node.target, MOST_ELEMENTS))


def use_numpy(graph: fx.Graph, state: list[Tensor], arrays: bool) -> list[Any]:
    """`state` are the graph's first arguments, and their new list is returned.

    With `arrays`, the other arguments and the results are arrays too.
    """
    placeholders = graph.find_nodes(op="placeholder")
    known: dict[fx.Node, Any] = dict(zip(placeholders, state, strict=False))
    is_array = set(placeholders[len(state) :] if arrays else ())
    twins: dict[fx.Node, fx.Node] = {}  # each value in the other library

    def argument(value: Any) -> fx.Node:
        with graph.inserting_before(placeholders[0]):
            known[node := graph.placeholder(f"given_{len(known)}")] = value
        return node

    handle = cache(argument)  # Functions are passed in, because fx cannot name all of NumPy's in its code.

    def call(function: Callable[..., Any], *args: Any) -> fx.Node:
        return graph.call_function(operator.call, (handle(function), *args))

    def in_form(value: fx.Node, array: bool) -> fx.Node:
        if (value in is_array) != array and value not in twins:
            convert = Tensor.numpy if array else torch.from_numpy
            twins[value] = argument(convert(known[value])) if value in known else call(convert, value)
        return value if (value in is_array) == array else twins[value]

    for node in [node for node in graph.nodes if node.op != "placeholder"]:
        view = _view(node) if is_array.intersection(node.all_input_nodes) else None
        array = arrays if node.op == "output" else view is not None or _suits_numpy(node)
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), partial(in_form, array=array))
            if array and node.op != "output":
                function, *args = (view[0], node.args[0], view[1]) if view else (_RULES[node.target], *node.args)
                if not view and node.meta["val"].ndim == 0:  # NumPy gives a scalar, which is no tensor's memory.
                    function, args = np.asarray, [call(function, *args)]
                node.target, node.args = operator.call, (handle(function), *args)
                is_array.add(node)
    return [known[node] for node in graph.find_nodes(op="placeholder") if node in known]
