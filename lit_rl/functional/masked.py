"""Statistics of padded batches. A mask has the values' shape, and is true on real steps."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    assert values.shape == mask.shape, (values.shape, mask.shape)
    return (values * mask).sum() / mask.sum()


def unit_variance(values: Tensor, mask: Tensor) -> Tensor:
    """Divide by the standard deviation. Values with no spread, such as a single one, stay as they are."""
    mean = masked_mean(values, mask)
    std = masked_mean((values - mean).square(), mask).sqrt()
    return values / torch.where(std > 1e-5 * mean.abs(), std, 1.0)
