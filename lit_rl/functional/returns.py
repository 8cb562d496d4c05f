"""Returns and temporal-difference targets."""

import torch
from torch import Tensor


def generalized_advantage(td_error: Tensor, discount: Tensor, gae_lambda: float) -> Tensor:
    """A[t] = td_error[t] + gae_lambda * discount[t] * A[t + 1]. All are [T, N].

    Each pass doubles the number of steps that are summed, so a graph has log T operations, not T.
    """
    advantage, decay, reach = td_error.clone(), discount * gae_lambda, 1
    while reach < len(advantage):
        advantage[:-reach] += decay[: len(advantage) - reach] * advantage[reach:]
        decay, reach = decay[:-reach] * decay[reach:], 2 * reach
    return advantage


def rollout_advantage(reward: Tensor, discount: Tensor, values: Tensor, real: Tensor, gae_lambda: float) -> Tensor:
    """Each step's λ-return minus its value, detached. values: [T + 1, N]; the others and the result: [T, N].

    `real` is false on the padding after an episode. With a `gae_lambda` of 1 the return is the plain discounted sum,
    and only what a time limit cut off is estimated.
    """
    td_error = td_target(reward, discount, values[1:]) - values[:-1].detach()
    return generalized_advantage(td_error * real, discount, gae_lambda)


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """reward + discount * next_value, with no gradient through next_value. All have one shape."""
    assert reward.shape == discount.shape == next_value.shape, (reward.shape, discount.shape, next_value.shape)
    return torch.addcmul(reward, discount, next_value.detach())
