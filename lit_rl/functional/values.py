"""Action values."""

from torch import Tensor


def value_of(q: Tensor, action: Tensor) -> Tensor:
    """The value of the given actions. q: [B, A]; action and result: [B]."""
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def dueling_q(outputs: Tensor) -> Tensor:
    """Q = V + A - mean(A) (Wang et al. 2016). outputs: [B, 1 + A], the state's value first; result: [B, A]."""
    value, advantage = outputs[..., :1], outputs[..., 1:]
    return value + advantage - advantage.mean(-1, keepdim=True)
