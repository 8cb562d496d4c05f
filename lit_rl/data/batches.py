"""What datasets yield. No batch has a `done` flag: an episode's termination shows as a discount of 0."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from torch import Tensor

from lit_rl.nn.preprocess import Observation


class Transitions(NamedTuple):
    """A minibatch from replay. Each field is [B, ...]."""

    obs: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor  # 0 where the episode terminated, and otherwise gamma, even at a time limit
    next_obs: Observation


class Episodes(NamedTuple):
    """E whole episodes, padded to one length T. Each field is [E, T, ...], but `final_obs` is [E, ...]."""

    obs: Observation
    action: Tensor
    reward_to_go: Tensor
    discount_to_go: Tensor  # the weight of `final_obs`'s value in each step's return: 0 if the episode terminated
    final_obs: Observation
    mask: Tensor  # false on padding


class Rollout(NamedTuple):
    """T steps of N environments. Each field is [T, N, ...], but `obs` and `continues` have one more step."""

    obs: Observation
    action: Tensor
    reward: Tensor  # Where the next row starts a new episode after a time limit, it includes the value that was cut.
    discount: Tensor  # the weight of the next row's value: 0 where that row starts a new episode
    weight: Tensor  # each step's share of the loss: 0 on padding
    memory: Tensor  # [N, M], the policy's before the first step
    continues: Tensor  # 0 where the memory is to be wiped first, and otherwise 1


Batch = Transitions | Episodes | Rollout
B = TypeVar("B", bound=tuple)


def flatten(batch: tuple) -> list[Tensor]:
    return [tensor for field in batch for tensor in (field if type(field) is tuple else (field,))]


def unflatten(tensors: Iterable[Tensor], like: B) -> B:
    """The inverse of `flatten`."""
    rest = iter(tensors)
    return type(like)(*(tuple(next(rest) for _ in field) if type(field) is tuple else next(rest) for field in like))
