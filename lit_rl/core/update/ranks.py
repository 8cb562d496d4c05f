"""Exchanges between the ranks of torch.distributed."""

import atexit
import gc
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_rl.graph.graph import TRACING

T = TypeVar("T")


@cache
def _on_hosts(world: Any) -> Any:
    """A group of all ranks that does not go through their GPUs, which a replay would not fit."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


@atexit.register
def _leave() -> None:
    """gloo's threads abort the process if they free a tensor while Python shuts down. They end with their group."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()  # torch's wrapper of the model holds the group, in a cycle.
    _on_hosts.cache_clear()


def gather(value: T) -> list[T]:
    """Every rank's value, in order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_on_hosts(dist.group.WORLD))
    return values


def gather_on_first(value: T) -> list[T]:
    """The same for rank 0 alone. Each of the others gets only its own."""
    values: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(value if values is None else None, values, group=_on_hosts(dist.group.WORLD))
    return [value, *(values or [])[1:]]


@torch.no_grad()
def average(gradients: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
    """The gradients' means over the ranks. The buffers become theirs in place, in the same exchange.

    torch's own reducer expects one backward pass that reaches every parameter, and cannot run inside a graph.
    """
    tensors = [*gradients, *buffers]
    flat = _mean_over_ranks(torch.cat([tensor.flatten() for tensor in tensors]))
    pieces = flat.split([tensor.numel() for tensor in tensors])
    means = [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
    for buffer, mean in zip(buffers, means[len(gradients) :], strict=True):
        buffer.copy_(mean)
    return means[: len(gradients)]


@torch.library.custom_op("lit_rl::mean_over_ranks", mutates_args=())
def _mean_over_ranks(tensor: Tensor) -> Tensor:
    mean = tensor / dist.get_world_size()
    if not TRACING.get():  # A rank traces when it meets a new shape, which the others may not have.
        dist.all_reduce(mean)
    return mean
