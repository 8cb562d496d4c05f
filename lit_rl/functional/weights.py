"""What an update does to whole lists of weights and gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor


def polyak_(target: Sequence[Tensor], source: Sequence[Tensor], tau: float) -> None:
    """target += tau * (source - target), in place. A tau of 1 is an exact copy."""
    torch._foreach_lerp_(list(target), list(source), tau)


def clip_gradients(gradients: Sequence[Tensor], max_norm: float | None, max_value: float | None) -> list[Tensor]:
    """Clip each element to `max_value`, then scale all together to a joint norm of at most `max_norm`."""
    clipped = list(gradients)
    if max_value is not None:
        clipped = [gradient.clamp(-max_value, max_value) for gradient in clipped]
    if max_norm is not None and len(clipped) == 1:  # the same in fewer operations
        clipped = [clipped[0] / (torch.linalg.vector_norm(clipped[0]) / max_norm).clamp(min=1.0)]
    elif max_norm is not None:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(clipped)))
        clipped = list(torch._foreach_div(clipped, (norm / max_norm).clamp(min=1.0)))
    return clipped
