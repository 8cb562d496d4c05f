"""Metrics that show how an actor-critic is learning. Padding has a weight of 0, and so is left out of all."""

import torch
from torch import Tensor

from lit_rl.data.batches import Minibatch


def explained_variance(error: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """1 - Var(error) / Var(target), or 0 if the targets do not vary. All have one shape."""
    both, weight = torch.stack([error, target]).flatten(1), weight.flatten()
    centred = both - (both * weight).sum(1, keepdim=True) / weight.sum()
    error_variance, target_variance = (centred * centred * weight).sum(1)
    return (1 - error_variance / target_variance).nan_to_num(0.0, 0.0, 0.0)


def rollout_metrics(rollout: Minibatch | None) -> dict[str, Tensor]:
    """The explained variance of a whole rollout, by the critic as it was before learning from it."""
    if rollout is None:
        return {}
    target = rollout.advantage + rollout.value[: len(rollout.advantage)]
    return {"train/explained_variance": explained_variance(rollout.advantage, target, rollout.weight)}


@torch.no_grad()
def ratio_metrics(log_ratio: Tensor, ratio: Tensor, clipped: Tensor, weight: Tensor) -> dict[str, Tensor]:
    """An estimate of the KL divergence from the policy that played, and the share of the ratios that were clipped."""
    return {"approx_kl": ((ratio - 1 - log_ratio) * weight).sum(), "clip_fraction": ((ratio != clipped) * weight).sum()}
