"""Keeping a deterministic actor's outputs between -1 and 1."""

import math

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


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std * noise), [..., D], and its log-density, [...], where the noise is a draw from N(0, 1)."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 - tanh²), in a form that stays finite where tanh rounds to 1
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
    return raw.tanh(), -(0.5 * (noise * noise + math.log(2 * math.pi)) + log_std + log_slope).sum(-1)
