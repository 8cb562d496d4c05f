"""Building minibatches of transitions from the steps in a replay buffer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.batches import Transitions
from lit_rl.data.replay import ReplayBuffer


@dataclass
class NStepReader:
    """Reads transitions of up to `n_steps` steps. Rewards are scaled as they are read, by the latest statistics."""

    buffer: ReplayBuffer
    n_steps: int
    scale_reward: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def read(self, positions: np.ndarray, weight: Tensor | None = None) -> Transitions:
        """The transitions that start at these positions, which count from the oldest step in the buffer."""
        buffer = self.buffer
        slots = last = positions + (buffer.cursor - buffer.size)
        if self.n_steps == 1:
            discount = buffer.discount.take(slots)
            reward = torch.from_numpy(self.scale_reward(buffer.reward.take(slots), discount))
        else:
            reward, discount, last = self._returns(slots)
        action = torch.from_numpy(buffer.action.take(slots, 0))
        return Transitions(buffer.obs(slots), action, reward, torch.from_numpy(discount), buffer.next_obs(last), weight)

    def _returns(self, slots: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Each window's return, discount and last slot.

        A window stops at an episode's end, at the newest step, and ahead of an action that is off the policy.
        """
        buffer, ahead = self.buffer, np.arange(self.n_steps)
        window = slots[:, None] + ahead * buffer.num_envs
        stops = (buffer.final.take(window, mode="wrap") != 0) | (window >= buffer.cursor - buffer.num_envs)
        stops[:, :-1] |= buffer.off_policy.take(window[:, 1:], mode="wrap")
        stops[:, -1] = True
        last = stops.argmax(1)
        discounts = buffer.discount.take(window, mode="wrap")
        rewards, discounts = self.scale_reward(buffer.reward.take(window, mode="wrap"), discounts), discounts.cumprod(1)
        rewards *= ahead <= last[:, None]
        rewards[:, 1:] *= discounts[:, :-1]
        return torch.from_numpy(rewards.sum(1)), discounts[np.arange(len(slots)), last], slots + last * buffer.num_envs
