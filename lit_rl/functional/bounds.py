"""Keeping a deterministic actor's outputs between -1 and 1."""

import torch
from torch import Tensor


class _InvertGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, outputs: Tensor) -> Tensor:
        ctx.save_for_backward(outputs)
        return outputs.clamp(-1.0, 1.0)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> Tensor:
        (outputs,) = ctx.saved_tensors  # type: ignore[attr-defined]
        # A loss's negative gradient raises the output, and is scaled by (1 - p) / 2; a positive one by (1 + p) / 2.
        return torch.addcmul(gradient, gradient.abs(), outputs) / 2


def clip_inverting_gradients(outputs: Tensor) -> Tensor:
    """Clip to [-1, 1], and scale each gradient by the distance to the bound ahead (Hausknecht and Stone 2016).

    Past a bound that distance is negative, so the output is pushed back. Unlike with tanh, the gradient that leads away
    from a bound never vanishes.
    """
    return _InvertGradients.apply(outputs)
