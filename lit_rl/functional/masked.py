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


def standardized(values: Tensor, mask: Tensor) -> Tensor:
    """Shift and scale to zero mean and unit variance. A single value is kept, since it would always become 0."""
    weight = mask.to(values.dtype)
    count = weight.sum()
    centred = values - (values * weight).sum() / count
    std = ((centred * centred * weight).sum() / count).sqrt()
    return torch.where(count > 1, centred / (std + 1e-8), values)
