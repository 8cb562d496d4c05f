"""Returns and temporal-difference targets."""

from itertools import accumulate

import torch
from torch import Tensor


def reward_to_go(reward: Tensor, discount: Tensor) -> Tensor:
    """G[t] = reward[t] + discount[t] * G[t + 1] over one episode, in linear time. All are [T]."""
    backwards = zip(reward.flip(0).tolist(), discount.flip(0).tolist(), strict=True)
    returns = list(accumulate(backwards, lambda later, step: step[0] + step[1] * later, initial=0.0))
    return reward.new_tensor(returns[:0:-1])


def discount_to_go(discount: Tensor) -> Tensor:
    """The weight, seen from each step, of whatever follows the episode's last step. Both are [T]."""
    return discount.flip(0).cumprod(0).flip(0)


def generalized_advantage(td_error: Tensor, discount: Tensor, gae_lambda: float) -> Tensor:
    """A[t] = td_error[t] + gae_lambda * discount[t] * A[t + 1]. All are [T, N].

    Each pass doubles the steps that are summed, so a graph has log T operations, not T.
    """
    advantage, decay, reach = td_error.clone(), discount * gae_lambda, 1
    while reach < len(advantage):
        advantage[:-reach] += decay[: len(advantage) - reach] * advantage[reach:]
        decay, reach = decay[:-reach] * decay[reach:], 2 * reach
    return advantage


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """reward + discount * next_value, held constant. All have one shape."""
    assert reward.shape == discount.shape == next_value.shape, (reward.shape, discount.shape, next_value.shape)
    return torch.addcmul(reward, discount, next_value.detach())
