"""What datasets yield. No batch has a `done` flag: an episode's termination shows as a discount of 0."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from lit_rl.nn.preprocess import Observation


class Transitions(NamedTuple):
    """A minibatch from replay. Each field is [B, ...]. With n-step returns, `next_obs` lies up to n steps on."""

    obs: Observation
    action: Tensor
    reward: Tensor  # the discounted sum of the rewards up to `next_obs`
    discount: Tensor  # the weight of `next_obs`'s value: 0 where the episode terminated, but not at a time limit
    next_obs: Observation
    weight: Tensor | None = None  # importance weights, with prioritised replay


class Rollout(NamedTuple):
    """T steps of N environments or episodes. Each field is [T, N, ...], but `obs` and `continues` have one more."""

    obs: Observation
    action: Tensor
    reward: Tensor  # Where a time limit starts a new episode in the next row, it includes the bootstrapped value.
    discount: Tensor  # the weight of the next row's value: 0 where that row starts a new episode
    weight: Tensor  # each step's share of the loss: 0 on padding, and where an environment was idle
    memory: Tensor  # [N, M], the policy's recurrent state before the first step
    continues: Tensor | None = None  # 0 where the memory is reset before the step, and otherwise 1

    @property
    def acted_on(self) -> Observation:
        """The T observations on which actions were taken."""
        return tuple(leaf[:-1] for leaf in self.obs)


class Segment(NamedTuple):
    """Consecutive steps of a rollout, with the fields of a `Rollout`."""

    obs: Observation
    action: Tensor
    memory: Tensor
    continues: Tensor | None


class Minibatch(NamedTuple):
    """B steps of a rollout, [B, ...], or for a recurrent policy B sequences of L steps, [L, B, ...]."""

    obs: Observation
    action: Tensor
    log_prob: Tensor  # of the action, under the policy that chose it
    value: Tensor  # the critic's estimate, before any update on this rollout
    advantage: Tensor  # the λ-return less that value
    weight: Tensor  # each step's share of the loss: 0 on padding
    memory: Tensor  # [B, M], the policy's recurrent state before the first step
    continues: Tensor | None


Batch = Transitions | Rollout | Minibatch

GATHERED_BYTES = 2**20


def flatten(batch: tuple) -> list[Tensor]:
    fields = [field for field in batch if field is not None]
    return [tensor for field in fields for tensor in (field if type(field) is tuple else (field,))]


def unflatten[B: tuple](tensors: Iterable[Tensor], like: B) -> B:
    """The inverse of `flatten`."""
    rest = iter(tensors)

    def fill(field: Any) -> Any:
        return tuple(next(rest) for _ in field) if type(field) is tuple else None if field is None else next(rest)

    return type(like)(*map(fill, like))


def map_tensors[B: tuple](function: Callable[[Any], Any], batch: B) -> B:
    return unflatten(map(function, flatten(batch)), like=batch)


def batches_at_once(batch_bytes: int) -> int:
    """How many batches to gather in one go. For small ones, that costs little more than gathering one."""
    return max(1, GATHERED_BYTES // batch_bytes)


def unstack[B: tuple](batches: B) -> list[B]:
    """Split batches that are stacked along a first axis into views."""
    count = len(flatten(batches)[0])

    def split(field: Any) -> Iterable[Any]:
        if field is None:
            return [None] * count
        return zip(*map(Tensor.unbind, field), strict=True) if type(field) is tuple else field.unbind()

    return list(map(type(batches), *map(split, batches)))
