"""Converting raw observations to the floats that networks take."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.envs.spaces.observations import Arrays, Leaf, ObservationLayout
from lit_rl.graph.moving import Movable
from lit_rl.nn.normalizers import DoubleNormalizer, ObservationNormalizer, UnitFreeNormalizer

# One tensor for each leaf of the observation space, with any batch axes first. An action mask follows as one more.
Observation = tuple[Tensor, ...]


class Preprocessor(nn.Module):
    """Turns categories into one-hot vectors and pixels into [0, 1], and normalises Boxes.

    Args:
        normalize: `True` for the classic normaliser on every Box. `auto` for the unit-free one on all but pixels.
        keeps_integers: Whether `auto` leaves integers as they are, for an encoder that may look them up in a table.

    Attributes:
        shapes: Each leaf's shape afterwards, without batch axes.
        needs_float64: Whether float64 observations must reach `forward` uncast.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        frame_stack: int,
        normalize: bool | Literal["auto"],
        keeps_integers: bool = False,
    ) -> None:
        super().__init__()
        self.layout, self.stacked = layout, frame_stack > 1
        converters = [
            OneHot(leaf)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
            else Numbers(leaf, _normalizer(leaf, normalize, keeps_integers))
            for leaf in layout.leaves
        ]
        self.needs_float64 = any(isinstance(each, DoubleNormalizer) for part in converters for each in part.modules())
        self.converters = nn.ModuleList(converters)
        self.shapes = [(frame_stack, *each.shape) if frame_stack > 1 else each.shape for each in converters]
        self._normalizers = [
            (index, each.normalizer)
            for index, each in enumerate(converters)
            if isinstance(each, Numbers) and each.normalizer is not None
        ]
        self._shared: tuple[int, ...] = ()

    def share_statistics(self, *leaves: int) -> None:
        """Normalise these leaves by the values of them all, so that one's values can stand in for another's."""
        self._shared = leaves

    def hold_what_has_varied(self) -> None:
        for _, normalizer in self._normalizers:
            normalizer.hold_what_has_varied()

    def observe(self, frames: Arrays) -> None:
        """Update the running statistics with a batch of training frames."""
        for index, normalizer in self._normalizers:
            normalizer.observe(self._values(frames, index))

    def start_from(self, batches: Sequence[Arrays]) -> None:
        """Give the normalisers that have seen nothing the statistics of recorded frames."""
        for index, normalizer in self._normalizers:
            for frames in () if normalizer.count else batches:
                normalizer.update(self._values(frames, index))

    def _values(self, frames: Arrays, index: int) -> np.ndarray:
        return np.concatenate([frames[each] for each in self._shared]) if index in self._shared else frames[index]

    def with_normalized(self, obs: Arrays) -> Arrays:
        """Add copies that are normalised by the present statistics, which `forward` then uses in place of later ones.

        A normalised copy of each Box follows the raw leaves, ahead of any action mask. Copies already there are kept.
        """
        if not self._normalizers or self._has_normalized(obs):
            return obs
        count = len(self.shapes)
        return (*obs[:count], *[each.on_array(obs[index]) for index, each in self._normalizers], *obs[count:])

    def _has_normalized(self, obs: Arrays | Observation) -> bool:
        return len(obs) > len(self.shapes) + bool(self.layout.mask_size)

    def forward(self, obs: Observation, dtype: torch.dtype) -> Observation:
        obs = (obs,) if isinstance(obs, Tensor) else obs
        copies = obs[len(self.shapes) :] if self._has_normalized(obs) else ()
        given = {index: copy for (index, _), copy in zip(self._normalizers, copies, strict=False)}
        leaves = tuple(
            given[index].to(dtype) if index in given else convert(obs[index], dtype)
            for index, convert in enumerate(self.converters)
        )
        if not self.layout.mask_size:
            return leaves
        return (*leaves, obs[-1][..., -1, :] if self.stacked else obs[-1])


class OneHot(Movable):
    """A Discrete or MultiDiscrete leaf as concatenated one-hot vectors."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
        self.axes, self.shape = len(space.shape or ()), (sum(sizes),)
        categories = [torch.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        self.owner, self.category = torch.repeat_interleave(torch.tensor(sizes)), torch.cat(categories)

    def forward(self, leaf: Tensor, dtype: torch.dtype) -> Tensor:
        leaf = leaf.long()
        spread = leaf.flatten(-self.axes).index_select(-1, self.owner) if self.axes else leaf.unsqueeze(-1)
        return (spread == self.category).to(dtype)


class Numbers(nn.Module):
    """A Box or MultiBinary leaf as floats."""

    def __init__(self, space: Leaf, normalizer: ObservationNormalizer | None) -> None:
        super().__init__()
        self.shape = tuple(space.shape or ())
        self.pixels = is_pixels(space)
        self.normalizer = normalizer

    def forward(self, leaf: Tensor, dtype: torch.dtype) -> Tensor:
        if self.normalizer is not None:
            return self.normalizer(leaf, dtype)
        return leaf.to(dtype).mul_(1 / 255) if self.pixels else leaf.to(dtype)


def _normalizer(leaf: Leaf, setting: bool | str, keeps_integers: bool) -> ObservationNormalizer | None:
    if not setting or not isinstance(leaf, spaces.Box):
        return None
    if setting != "auto":
        return ObservationNormalizer(leaf.shape)
    # The elements of an image or a board share their units, and convolutions rely on that.
    if is_pixels(leaf) or len(leaf.shape) > 2 or (keeps_integers and leaf.dtype.kind != "f"):
        return None
    return (DoubleNormalizer if leaf.dtype.itemsize == 8 else UnitFreeNormalizer)(leaf.shape)


def is_pixels(space: Leaf) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and bool((space.high == 255).all())
