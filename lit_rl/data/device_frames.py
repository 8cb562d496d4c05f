"""A replay buffer's frames on a GPU, so that each is transferred once instead of with every batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.envs.spaces.observations import Arrays


class DeviceFrames:
    """A copy of the frames on the host, which checkpoints still use. No method waits for the device."""

    def __init__(self, frames: Arrays, device: torch.device) -> None:
        self.frames, self.device = frames, device
        self.copies = [torch.from_numpy(leaf).to(device) for leaf in frames]

    def send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def refresh(self, slots: slice) -> None:
        for copy, leaf in zip(self.copies, self.frames, strict=True):
            copy[slots].copy_(torch.from_numpy(leaf[slots]), non_blocking=True)

    def take(self, slots: np.ndarray) -> tuple[Any, ...]:
        at = self.send(slots)
        return tuple(copy[at] for copy in self.copies)
