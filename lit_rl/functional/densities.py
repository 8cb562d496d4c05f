"""Log-densities of continuous actions."""

import math

import torch
from torch import Tensor


def gaussian_log_density(noise: Tensor | float, log_std: Tensor) -> Tensor:
    """The elementwise log-density of a Gaussian at `noise` standard deviations from its mean."""
    return -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std * noise), [..., D], and its log-density, [...], where the noise is a draw from N(0, 1)."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 - tanh²), in a form that stays finite where tanh rounds to 1
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
    return raw.tanh(), (gaussian_log_density(noise, log_std) - log_slope).sum(-1)
