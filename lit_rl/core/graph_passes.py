"""Rewrites that make a traced graph faster and leave its results as they are, up to rounding."""

from functools import cache

import torch
from torch import Tensor, fx

aten = torch.ops.aten

# Operators whose binding in `torch` or on `Tensor` takes the same arguments. It costs about 1 µs less for each call.
_FUNCTIONS = frozenset(
    "_foreach_add_ _foreach_div _foreach_lerp_ _foreach_norm _fused_adam_ _fused_adamw_ add addcmul addmm amax argmax "
    "cat clamp div exp gather mean mm mul neg ones_like relu scatter_add select squeeze stack sub sum t tanh "
    "unsqueeze".split()
)
_METHODS = frozenset(["expand", "new_zeros", "view"])

# oneDNN costs 10 µs more for each call than MKL, and repays that from about this many multiplications.
_ONEDNN_FROM = 2**21


def simplify(graph: fx.Graph) -> None:
    """Drop what only autograd needed: detaches, double transposes, and results that nothing reads."""
    for node in graph.nodes:
        if node.target is aten.detach.default:
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.t.default and node.args[0].target is aten.t.default:
            node.replace_all_uses_with(node.args[0].args[0])
    graph.eliminate_dead_code()


def hoist_transposes(graph: fx.Graph, state: list[Tensor]) -> list[Tensor]:
    """Transpose weights once: a view follows its weight. `state` are the first arguments; returns the new ones."""
    arguments = dict(zip(graph.find_nodes(op="placeholder"), state, strict=False))
    views: list[Tensor] = []
    for node in graph.find_nodes(op="call_function", target=aten.t.default):
        if node.args[0] in arguments:
            views.insert(0, arguments[node.args[0]].t())
            with graph.inserting_before(next(iter(graph.nodes))):
                node.replace_all_uses_with(graph.placeholder(f"view_of_{node.name}"))
            graph.erase_node(node)
    return views + state


def call_directly(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
            name = node.target.overloadpacket.__name__
            if name in _FUNCTIONS:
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
        large = rows * inner * columns >= _ONEDNN_FROM and min(rows, inner, columns) >= 32
        if large and node.meta["val"].dtype == torch.float32 and all(b.meta["val"].shape == (columns,) for b in bias):
            with graph.inserting_before(node):
                weight = graph.call_function(aten.t.default, (right,))
            node.target = torch.ops.mkldnn._linear_pointwise.default
            node.args = (left, weight, bias[0] if bias else None, "none", [], "")
    simplify(graph)


@cache
def _onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu["cpu_name"] and cpu.get("avx512_f", False)
