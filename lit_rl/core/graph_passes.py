"""Rewrites that make a traced graph faster and leave its results as they are, up to rounding."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from lit_rl.core.graph_arrays import MOST_MULTIPLICATIONS

aten = torch.ops.aten

# Operators whose binding in `torch` or on `Tensor` takes the same arguments. It costs about 1 µs less for each call.
_FUNCTIONS = frozenset(
    "_foreach_add_ _foreach_div _foreach_lerp_ _foreach_norm _fused_adam_ _fused_adamw_ add addcmul addmm amax argmax "
    "cat clamp div exp gather mean mm mul neg ones_like relu scatter_add select squeeze stack sub sum t tanh "
    "unsqueeze".split()
)
_VIEWS = (aten.t.default, aten.select.int, aten.slice.Tensor, aten.unsqueeze.default, aten.view.default)
_FOLDABLE = (
    *_VIEWS,
    *(aten.div.Scalar, aten.div.Tensor, aten.expand.default, aten.mul.Tensor, aten.neg.default),
    *(aten.scalar_tensor.default, aten.stack.default),
)
_CONVERSIONS = (aten.view.default, aten.permute.default, aten._to_copy.default, aten.clone.default)
_METHODS = frozenset(["expand", "new_zeros", "view"])

# oneDNN costs 10 µs more for each call than MKL, and repays that from about this many multiplications.
_ONEDNN_FROM = 1_250_000


def simplify(graph: fx.Graph) -> None:
    """Drop what only autograd needed: detaches, double transposes, and results that nothing reads."""
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.t.default and node.args[0].target is aten.t.default:
            node.replace_all_uses_with(node.args[0].args[0])
        elif node.target is aten.view.default and _is_padded_sum(node.args[0], node):  # a bias's gradient
            node.target, node.args = aten.sum.dim_IntList, node.args[0].args[:2]
    graph.eliminate_dead_code()


def share_conversions(graph: fx.Graph) -> None:
    """Convert a tensor once, however many networks want it in the same form, as each does with a batch of images."""
    constant: set[fx.Node] = set()  # within one call
    first: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(graph.nodes):
        if not isinstance(node.target, torch._ops.OpOverload) or not _only_read(node):
            continue
        source = node.args[0]
        if node.target in _CONVERSIONS and source in constant:
            if (twin := first.setdefault((node.target, source, str((node.args[1:], node.kwargs))), node)) is not node:
                node.replace_all_uses_with(twin)
            constant.add(node)
        elif node.target is aten.mul_.Tensor and source.target is aten._to_copy.default and len(source.users) == 1:
            constant.add(node)  # pixels, scaled to [0, 1]
    graph.eliminate_dead_code()


def _is_padded_sum(node: fx.Node, view: fx.Node) -> bool:
    summed = node.target is aten.sum.dim_IntList and node.args[1:] == ([0], True) and not node.kwargs
    return summed and view.meta["val"].shape == node.meta["val"].shape[1:]


def precompute(graph: fx.Graph, state: list[Tensor]) -> list[Tensor]:
    """Compute once what is the same in every call: constants, and views of weights, which follow their weights.

    `state` are the graph's first arguments. The results become arguments too, and the new list is returned.
    """
    known: dict[fx.Node, Tensor] = dict(zip(graph.find_nodes(op="placeholder"), state, strict=False))
    constants: set[fx.Node] = set()

    def as_argument(value: Tensor) -> fx.Node:
        with graph.inserting_before(next(iter(graph.nodes))):
            known[argument := graph.placeholder(f"fixed_{len(known)}")] = value
        argument.meta["val"] = value
        return argument

    def as_constant(value: Tensor) -> fx.Node:
        constants.add(argument := as_argument(value))
        return argument

    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        if node.target in _VIEWS and inputs[0] in known and inputs[0] not in constants:
            node.replace_all_uses_with(as_argument(node.target(known[inputs[0]], *node.args[1:])))
        elif node.target is aten.ones_like.default and not node.kwargs.get("dtype") and _only_read(node):
            like = inputs[0].meta["val"]  # where backward starts
            node.replace_all_uses_with(as_constant(torch.ones(like.shape, dtype=like.dtype, device=like.device)))
        elif node.target in _FOLDABLE and constants.issuperset(inputs) and _only_read(node):
            value = node.target(*fx.map_arg(node.args, known.__getitem__), **node.kwargs)
            node.replace_all_uses_with(as_constant(value))
        elif node.target is aten._foreach_add_.Scalar and len(node.args[0]) == 1 and not node.users:
            node.target, node.args, node.meta["val"] = aten.add_.Tensor, (*inputs, node.args[1]), inputs[0].meta["val"]
        elif node.target is aten._foreach_add_.Scalar:  # which would make the number a tensor anew for each item
            like = inputs[0].meta["val"]
            number = as_constant(torch.tensor(node.args[1], dtype=like.dtype, device=like.device))
            node.target, node.args, node.kwargs = aten._foreach_add_.Tensor, (node.args[0], number), {"alpha": 1}
    graph.eliminate_dead_code()
    return [known[node] for node in graph.find_nodes(op="placeholder") if node in known]


def _only_read(node: fx.Node) -> bool:
    """Whether nothing can write to a node's result: not its users, not through a view, and not the graph's caller."""
    return all(
        isinstance(user.target, torch._ops.OpOverload)
        and not user.target._schema.is_mutable
        and (not user.target.is_view or _only_read(user))
        for user in node.users
    )


def keep_lstm_workspace(graph: fx.Graph) -> bool:
    """oneDNN's LSTM keeps what its backward pass needs only in grad mode. Returns whether the graph has such a pass."""
    passes = graph.find_nodes(op="call_function", target=aten.mkldnn_rnn_layer_backward.default)
    for node in passes:
        node.args[-1].args[0].target = _lstm_with_workspace
    return bool(passes)


def _lstm_with_workspace(*args: Any) -> Any:
    with torch.enable_grad():
        return aten.mkldnn_rnn_layer.default(*args)


def call_directly(graph: fx.Graph) -> None:
    """Call operators by their quickest binding, and apply activations in place."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
            name = node.target.overloadpacket.__name__
            if name in ("relu", "tanh") and node.args[0].target is torch.addmm and len(node.args[0].users) == 1:
                node.target = getattr(torch, f"{name}_")
            elif name in _FUNCTIONS:
                node.target = getattr(torch, name)
            elif name in _METHODS:
                node.op, node.target = "call_method", name


def use_faster_matmul(graph: fx.Graph) -> None:
    """Hand large float32 matrix products to oneDNN on processors where MKL, torch's default, runs at half speed."""
    if not _onednn_is_faster():
        return
    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = node.args
        (rows, inner), columns = left.meta["val"].shape, right.meta["val"].shape[1]
        if not bias and columns < 16 and rows * inner * columns > MOST_MULTIPLICATIONS:
            _turn_round(graph, node)
        large = rows * inner * columns >= _ONEDNN_FROM and min(rows, inner, columns) >= 16
        if large and node.meta["val"].dtype == torch.float32 and all(b.meta["val"].shape == (columns,) for b in bias):
            with graph.inserting_before(node):
                weight = graph.call_function(aten.t.default, (right,))
                if not _is_dense(right.meta["val"]):  # On a slice of a matrix, oneDNN is a hundred times slower.
                    weight = graph.call_function(
                        aten.clone.default, (weight,), {"memory_format": torch.contiguous_format}
                    )
            weight.meta["val"] = right.meta["val"].t()
            node.target = torch.ops.mkldnn._linear_pointwise.default
            relus = [user for user in node.users if user.target is aten.relu.default and len(node.users) == 1]
            node.args = (left, weight, bias[0] if bias else None, "relu" if relus else "none", [], "")
            for relu in relus:
                relu.replace_all_uses_with(node)
    simplify(graph)


def _turn_round(graph: fx.Graph, product: fx.Node) -> None:
    """There MKL takes several times as long over a result with few columns as over its transpose."""
    with graph.inserting_before(product):
        right, left = (graph.call_function(torch.t, (each,)) for each in product.args)
        turned = graph.call_function(torch.t, (graph.call_function(torch.mm, (left, right)),))
    product.target, product.args = aten.clone.default, (turned,)
    product.kwargs = {"memory_format": torch.contiguous_format}


def _is_dense(matrix: Tensor) -> bool:
    return matrix.stride() in ((matrix.shape[1], 1), (1, matrix.shape[0]))


@cache
def _onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu["cpu_name"] and cpu.get("avx512_f", False)
