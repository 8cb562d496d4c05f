"""Compiling a traced graph to C++. Importing Inductor takes a second, so this file is imported only when needed."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental.proxy_tensor import make_fx


class _CallOneDnn(CustomGraphPass):
    """Inductor's own rule for oneDNN's product is for constant weights, so have it call the operator as it is."""

    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if getattr(node.target, "namespace", None) == "mkldnn":
                node.meta["should_fallback"] = True

    def uuid(self) -> str:
        return "call-onednn"


# Inductor would call this operator as it is, and so could not fuse it with its neighbours.
_DECOMPOSITIONS = {
    torch.ops.aten._foreach_norm.Scalar: lambda tensors, *rest: [torch.linalg.vector_norm(t, *rest) for t in tensors],
}

_OPTIONS = {
    "cpp_wrapper": True,
    "size_asserts": False,
    "fallback_random": True,  # the same random numbers as in eager mode
    "post_grad_custom_post_pass": _CallOneDnn(),
    # These three cut a cold compile from 15 s to 5 s. They only pay in programs with many graphs, or large ones.
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
    "pattern_matcher": False,
}


def compile_graph(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        module = make_fx(module, _DECOMPOSITIONS, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
        for node in module.graph.nodes:
            node.meta.clear()  # Inductor would take the tracer's fake tensors for its own.
        return torch._inductor.compile(module, list(inputs), _OPTIONS)
