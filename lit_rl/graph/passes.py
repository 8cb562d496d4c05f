"""Rewrites that make a traced graph faster and leave its results as they are, up to rounding."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from lit_rl.graph.aliases import is_operator, is_read_only, mutates
from lit_rl.graph.processor import ONEDNN_FROM, SMALL, is_amd, mkl_is_slow, numpy_multiplications

aten = torch.ops.aten

_FOLDABLE = (
    *(aten.t.default, aten.select.int, aten.slice.Tensor, aten.unsqueeze.default, aten.view.default),
    *(aten.div.Scalar, aten.div.Tensor, aten.expand.default, aten.mul.Tensor, aten.neg.default),
    *(aten.scalar_tensor.default, aten.stack.default),
)
_CONVERSIONS = (aten.view.default, aten.permute.default, aten._to_copy.default, aten.clone.default)
_OUT_OF_PLACE = {
    aten.as_strided_.default: aten.as_strided.default,
    aten.detach_.default: aten.detach.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}


def replace_in_place_views(graph: fx.Graph) -> None:
    """Replace `squeeze_` with `squeeze`, and so on, or they would reshape their operand again at each call."""
    for node in graph.nodes:
        node.target = _OUT_OF_PLACE.get(node.target, node.target)


def simplify(graph: fx.Graph) -> None:
    """Drop what only autograd needed: detaches, double transposes, and results that nothing reads."""
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.t.default and node.args[0].target is aten.t.default:
            node.replace_all_uses_with(node.args[0].args[0])
        elif node.target is aten.view.default and _is_keepdim_sum(node.args[0], node):  # a bias's gradient
            node.target, node.args = aten.sum.dim_IntList, node.args[0].args[:2]
    _drop_unused(graph)


def share_conversions(graph: fx.Graph) -> None:
    """Merge repeated conversions of one tensor, as when several networks permute and cast the same images."""
    constant: set[fx.Node] = set()  # values that do not change during a call
    first: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(graph.nodes):
        if not is_operator(node) or not is_read_only(node):
            continue
        source = node.args[0]
        if node.target in _CONVERSIONS and source in constant:
            earlier = first.setdefault((node.target, source, str((node.args[1:], node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
            constant.add(node)
        elif node.target is aten.mul_.Tensor and source.target is aten._to_copy.default and len(source.users) == 1:
            constant.add(node)  # pixels, scaled to [0, 1]
    _drop_unused(graph)


def _is_keepdim_sum(node: fx.Node, view: fx.Node) -> bool:
    summed = node.target is aten.sum.dim_IntList and node.args[1:] == ([0], True) and not node.kwargs
    return summed and view.meta["val"].shape == node.meta["val"].shape[1:]


def precompute(graph: fx.Graph, state: list[Tensor]) -> list[Tensor]:
    """Constant folding: compute once what is the same in every call.

    `state` holds the graph's first arguments. The constants become arguments too, and the new list is returned.
    """
    known: dict[fx.Node, Tensor] = dict(zip(graph.find_nodes(op="placeholder"), state, strict=False))
    constants: set[fx.Node] = set()

    def as_constant(value: Tensor) -> fx.Node:
        with graph.inserting_before(next(iter(graph.nodes))):
            known[argument := graph.placeholder(f"fixed_{len(known)}")] = value
        argument.meta["val"] = value
        constants.add(argument)
        return argument

    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        if node.target is aten.ones_like.default and not node.kwargs.get("dtype") and is_read_only(node):
            like = inputs[0].meta["val"]  # This is the gradient from which a backward pass starts.
            node.replace_all_uses_with(as_constant(torch.ones(like.shape, dtype=like.dtype, device=like.device)))
        elif node.target in _FOLDABLE and constants.issuperset(inputs) and is_read_only(node):
            value = node.target(*fx.map_arg(node.args, known.__getitem__), **node.kwargs)
            node.replace_all_uses_with(as_constant(value))
        elif node.target is aten._foreach_add_.Scalar and len(node.args[0]) == 1 and not node.users:
            node.target, node.args, node.meta["val"] = aten.add_.Tensor, (*inputs, node.args[1]), inputs[0].meta["val"]
        elif node.target is aten._foreach_add_.Scalar:  # It would convert the number again for each tensor.
            like = inputs[0].meta["val"]
            number = as_constant(torch.tensor(node.args[1], dtype=like.dtype, device=like.device))
            node.target, node.args, node.kwargs = aten._foreach_add_.Tensor, (node.args[0], number), {"alpha": 1}
    _drop_unused(graph)
    return [known[node] for node in graph.find_nodes(op="placeholder") if node in known]


def _drop_unused(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.is_impure() or mutates(node))


def keep_lstm_workspace(graph: fx.Graph) -> None:
    """Run oneDNN's LSTM in grad mode, since only then does it keep the workspace that its backward pass needs."""
    for node in graph.find_nodes(op="call_function", target=aten.mkldnn_rnn_layer_backward.default):
        node.args[-1].args[0].target = _lstm_with_workspace


def _lstm_with_workspace(*args: Any) -> Any:
    with torch.enable_grad():
        return aten.mkldnn_rnn_layer.default(*args)


def use_faster_matmul(graph: fx.Graph) -> None:
    """On AMD's processors, rewrite the matrix products that MKL is slow at. Large ones go to oneDNN, for AVX-512."""
    if not is_amd() or numpy_multiplications() == math.inf:
        return
    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = node.args
        (rows, inner), columns = left.meta["val"].shape, right.meta["val"].shape[1]
        if not bias and columns < 16 and rows * inner > SMALL:
            _compute_transposed(graph, node)
        large = rows * inner * columns >= ONEDNN_FROM and min(rows, inner, columns) >= 16
        plain_bias = all(b.meta["val"].shape == (columns,) and b.meta["val"].is_contiguous() for b in bias)
        if large and mkl_is_slow() and plain_bias and node.meta["val"].dtype == torch.float32:
            with graph.inserting_before(node):
                weight = _insert(graph, aten.t.default, right)
                if not _is_dense(right.meta["val"]):  # On a slice of a matrix, oneDNN is a hundred times slower.
                    weight = _insert(graph, aten.clone.default, weight, memory_format=torch.contiguous_format)
            node.target = torch.ops.mkldnn._linear_pointwise.default
            relus = [user for user in node.users if user.target is aten.relu.default and len(node.users) == 1]
            node.args = (left, weight, bias[0] if bias else None, "relu" if relus else "none", [], "")
            for relu in relus:
                relu.replace_all_uses_with(node)
    simplify(graph)


def _compute_transposed(graph: fx.Graph, product: fx.Node) -> None:
    """Compute AB as (BᵀAᵀ)ᵀ. On AMD, MKL is several times slower for a result with few columns than with few rows."""
    with graph.inserting_before(product):
        right, left = (_insert(graph, aten.t.default, each) for each in product.args)
        result = _insert(graph, aten.t.default, _insert(graph, aten.mm.default, left, right))
    product.target, product.args = aten.clone.default, (result,)
    product.kwargs = {"memory_format": torch.contiguous_format}


def _insert(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node, with shape and dtype metadata for its result."""
    node = graph.call_function(target, args, kwargs)
    values = [each.meta["val"] for each in args]
    node.meta["val"] = target(*(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values), **kwargs)
    return node


def _is_dense(matrix: Tensor) -> bool:
    return matrix.stride() in ((matrix.shape[1], 1), (1, matrix.shape[0]))
