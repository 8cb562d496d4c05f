"""Action values."""

import torch
from torch import Tensor

# The score of an illegal action. It is not -inf, whose product with a probability or a discount of 0 would be NaN.
ILLEGAL = -1e30


def only_legal(scores: Tensor, legal: Tensor | None) -> Tensor:
    """Values or logits, [..., A], with those of illegal actions so low that no maximum or softmax picks them."""
    return scores if legal is None else torch.where(legal, scores, ILLEGAL)


def value_of(q: Tensor, action: Tensor) -> Tensor:
    """The value of the given actions. q: [B, A]; action and result: [B]."""
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def dueling_q(outputs: Tensor) -> Tensor:
    """Q = V + A - mean(A) (Wang et al. 2016). outputs: [B, 1 + A], the state's value first; result: [B, A]."""
    value, advantage = outputs[..., :1], outputs[..., 1:]
    return value + advantage - advantage.mean(-1, keepdim=True)
