"""Actions of several parts, each as one flat vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from lit_rl.envs.actions import Actions, BoundedBoxActions, BoxActions, first_of_batch
from lit_rl.envs.spaces.nesting import nest, part_at, walk
from lit_rl.envs.spaces.observations import all_finite
from lit_rl.utils.errors import ConfigError

_CATEGORIES = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class CompoundActions(Actions):
    """The index of each discrete part's option, and then all the real numbers, scaled as `BoxActions` does."""

    kind = "MultiDiscrete, MultiBinary, Tuple or Dict"

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.leaves = space, [leaf for _, leaf in walk(space)]
        self.boxes = {at: BoxActions(leaf) for at, leaf in enumerate(self.leaves) if isinstance(leaf, spaces.Box)}
        options = {at: _options(leaf) for at, leaf in enumerate(self.leaves) if at not in self.boxes}
        self.choices = tuple(count for counts in options.values() for count in counts)
        self.continuous = sum(box.size for box in self.boxes.values())
        self.shape = (len(self.choices) + self.continuous,)
        self.dtype = np.float32 if self.continuous else np.int64
        widths = {at: len(counts) for at, counts in options.items()} | {at: box.size for at, box in self.boxes.items()}
        ends = np.cumsum(list(widths.values())).tolist()
        self.columns = {at: slice(end - widths[at], end) for at, end in zip(widths, ends, strict=True)}

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        leaves = [leaf for _, leaf in walk(space)]
        return bool(leaves) and all(isinstance(leaf, _CATEGORIES) or BoxActions.fits(leaf) for leaf in leaves)

    def valid(self, actions: np.ndarray) -> bool:
        return all_finite(actions) and bool((actions[:, : len(self.choices)] < self.choices).all())

    def to_env(self, actions: np.ndarray) -> Any:
        return nest(self.space, self.decode(self.played(actions)))

    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> np.ndarray:
        scores, ends = rng.random((count, sum(self.choices))) + (0 if legal is None else legal), np.cumsum(self.choices)
        picks = [scores[:, end - size : end].argmax(1) for size, end in zip(self.choices, ends, strict=True)]
        return np.column_stack([*picks, rng.uniform(-1.0, 1.0, (count, self.continuous))]).astype(self.dtype)

    def from_env(self, actions: Any) -> np.ndarray:
        parts = [np.asarray(part_at(actions, path)) for path, _ in walk(self.space)]
        columns = [
            self.boxes[at].from_env(parts[at])
            if at in self.boxes
            else (parts[at].astype(np.int64) - getattr(self.leaves[at], "start", 0)).reshape(len(parts[at]), -1)
            for at in self.columns
        ]
        return np.concatenate(columns, axis=1).astype(self.dtype)

    def to_single(self, actions: np.ndarray) -> Any:
        return nest(self.space, [first_of_batch(leaf) for leaf in self.decode(self.played(actions))])

    def decode(self, played: Any, xp: Any = np) -> list[Any]:
        """A batch for each leaf of the space. `xp` is the array library."""

        def convert(at: int, leaf: Any) -> Any:
            part = played[:, self.columns[at]]
            if at in self.boxes:
                return self.boxes[at].to_env(part, xp)
            indices = xp.asarray(part, np.int64).reshape(-1, *leaf.shape)
            return xp.asarray(indices + xp.asarray(getattr(leaf, "start", 0), np.int64), leaf.dtype)

        return [convert(at, leaf) for at, leaf in enumerate(self.leaves)]


def _options(leaf: Any) -> list[int]:
    if isinstance(leaf, spaces.MultiBinary):
        return [2] * int(np.prod(leaf.shape))
    return np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()


class HybridActions(CompoundActions):
    """A discrete choice with parameters, as a score for each option and then the parameters. The top score wins."""

    kind = "hybrid (a Tuple or Dict of one Discrete and Boxes with finite bounds)"

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(space)
        (self.options,) = self.choices
        self.shape, self.dtype = (self.size,), np.float32

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        leaves = [leaf for _, leaf in walk(space)]
        others = [leaf for leaf in leaves if not BoundedBoxActions.fits(leaf)]
        return len(leaves) > len(others) == 1 and isinstance(others[0], spaces.Discrete)

    def parameters_read(self, given: Sequence[Sequence[int]] | None) -> np.ndarray | None:
        """[options, parameters], true where an option reads a parameter. None if that is not known."""
        lists = self._one_box_each() if given is None else given
        if lists is None:
            return None
        if len(lists) != self.options or not {at for read in lists for at in read} <= set(range(self.continuous)):
            raise ConfigError(
                f"option_parameters needs a list for each of {self.options} options, of indices below "
                f"{self.continuous}, but is {lists}."
            )
        return np.array([np.isin(np.arange(self.continuous), read) for read in lists])

    def _one_box_each(self) -> list[range] | None:
        """An inner Tuple of one Box for each option pairs them up. A Dict does not: Gymnasium may sort its keys."""
        parents = {path[:-1] for path, leaf in walk(self.space) if isinstance(leaf, spaces.Box)}
        holder = part_at(self.space, *parents) if len(parents) == 1 and () not in parents else None
        if not isinstance(holder, spaces.Tuple) or len(self.boxes) != self.options:
            return None
        return [range(self.columns[at].start - 1, self.columns[at].stop - 1) for at in self.boxes]

    def valid(self, actions: np.ndarray) -> bool:
        return all_finite(actions)

    def from_env(self, actions: Any) -> np.ndarray:
        played = super().from_env(actions)
        return np.column_stack([np.eye(self.options, dtype=np.float32)[played[:, 0].astype(int)], played[:, 1:]])

    def played(self, actions: Any, xp: Any = np) -> Any:
        option = xp.asarray(actions[:, : self.options].argmax(1), np.float32)
        return xp.concatenate([option[:, None], actions[:, self.options :]], 1)

    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> np.ndarray:
        scores = rng.standard_exponential((count, self.options)) * (1.0 if legal is None else legal)
        parameters = rng.uniform(-1.0, 1.0, (count, self.continuous))
        return np.concatenate([scores / scores.sum(1, keepdims=True), parameters], axis=1, dtype=self.dtype)


class ScoredActions(HybridActions):
    """A Discrete action as a score for each option."""

    kind = "Discrete"

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Discrete)
