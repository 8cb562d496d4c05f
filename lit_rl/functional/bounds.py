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
    """Clip, and scale each gradient by the room that is left in its direction (Hausknecht and Stone 2016).

    Past a bound that room is negative, so the output is pushed back. Unlike tanh's, the gradient away from a bound
    never fades.
    """
    return _InvertGradients.apply(outputs)
