"""Alias analysis: which values of a traced graph share memory, according to their operators' schemas."""

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# The schemas of these do not say that they return views, or that they update running statistics in place.
_UNMARKED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_UNMARKED_WRITERS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)


def is_operator(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_view(node: Any) -> bool:
    if is_operator(node):
        return node.target.is_view or node.target in _UNMARKED_VIEWS
    return node.target is operator.getitem and is_view(node.args[0])


def mutates(node: Any) -> bool:
    """Whether a node may change any of its operands."""
    return is_operator(node) and (node.target._schema.is_mutable or node.target in _UNMARKED_WRITERS)


def output_operand(node: Any) -> fx.Node | None:
    """The operand that a node writes its result to: the first one of `add_`, or the `out` of `add`."""
    call, index = node.args if node.target is operator.getitem else (node, 0)
    if not mutates(call) or (call is node and len(node.target._schema.returns) != 1):
        return None
    schema = call.target._schema
    if index < len(schema.returns) and (alias := schema.returns[index].alias_info) is not None:
        for at, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.before_set == alias.before_set:
                return call.args[at] if at < len(call.args) else call.kwargs[argument.name]
    return None


def memory_owner(node: Any) -> fx.Node:
    """The node that allocated the memory of this node's result, found by following views and in-place operations."""
    while isinstance(source := node.args[0] if is_view(node) else output_operand(node), fx.Node):
        node = source
    return node


def is_read_only(node: fx.Node) -> bool:
    """Whether nothing can write to a node's result: not its users, not through a view, and not the graph's caller."""
    return all(is_operator(by) and not mutates(by) and (not is_view(by) or is_read_only(by)) for by in node.users)
