"""Polyak averaging and gradient clipping, over lists of tensors."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

_moving_average = lru_cache(get_ema_multi_avg_fn)  # Building the function takes longer than calling it.


def polyak_(target: Sequence[Tensor], source: Sequence[Tensor], tau: float) -> None:
    """target += tau * (source - target), in place. A tau of 1 is an exact copy."""
    _moving_average(1 - tau)(list(target), list(source), None)


def clip_gradients(gradients: Sequence[Tensor], max_norm: float | None, max_value: float | None) -> list[Tensor]:
    """Clip each element to `max_value`, then scale all together to a joint norm of at most `max_norm`."""
    clipped = list(gradients)
    if max_value is not None:
        clipped = [gradient.clamp(-max_value, max_value) for gradient in clipped]
    if max_norm is not None:
        norms = [torch.linalg.vector_norm(gradient) for gradient in clipped]
        norm = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
        excess = (norm / max_norm).clamp(min=1.0)
        clipped = [gradient / excess for gradient in clipped]
    return clipped
