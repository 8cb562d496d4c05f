"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from lit_rl.algorithms.ddpg import DDPG
from lit_rl.core.settings import require_offline
from lit_rl.core.steps import Loss
from lit_rl.data.batches import Transitions
from lit_rl.data.demonstrations import stand_in_env
from lit_rl.data.recorded import OfflineDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.nn.networks import Twins
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks

ONLY_ONLINE = tuple(
    "her prioritized_replay train_freq gradient_steps learning_starts buffer_size demonstration_share "
    "exploration_persistence noise noise_scale noise_final_scale noise_decay_fraction ou_theta ou_dt".split()
)


class TD3(DDPG):
    """DDPG with two critics, targets from the lower one at a noisy action, and an actor that steps half as often.

    Args:
        target_policy_noise: The sigma of the noise on the target's action, where the bounds are -1 and 1.
        target_noise_clip: The most that this noise can move it.
        offline: Learn from `demonstrations` alone, as TD3+BC does (Fujimoto and Gu 2021). `total_steps` then counts
            updates, and `env` is only for evaluation. Without an `env` it is always offline.
        alpha: Offline, the weight of the values against that of staying near the recorded actions.
    """

    critic: Twins
    default_n_steps = 3

    def __init__(
        self,
        env: EnvSpec | None = None,
        *,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        offline: bool = False,
        alpha: float = 2.5,
        policy_delay: int = 2,
        gamma: float = 0.995,
        activation: Literal["relu", "tanh", "elu", "silu"] = "elu",
        **kwargs: Any,
    ) -> None:
        offline, env = offline or env is None, env or stand_in_env(kwargs.get("demonstrations"))
        super().__init__(env, policy_delay=policy_delay, gamma=gamma, activation=activation, **kwargs)
        self.target_policy_noise = checks.non_negative("target_policy_noise", target_policy_noise)
        self.target_noise_clip = checks.non_negative("target_noise_clip", target_noise_clip)
        self.offline, self.alpha = offline, checks.non_negative("alpha", alpha)
        if offline:
            require_offline(self, ONLY_ONLINE)

    def make_dataset(self) -> Any:
        return OfflineDataset(self, self.demonstration_sampler()) if self.offline else super().make_dataset()

    def make_critic(self) -> nn.Module:
        return Twins(super().make_critic)

    def next_value(self, obs: Observation) -> Tensor:
        action, limit = self.bound(self.actor_target(obs)), self.target_noise_clip
        noise = (self.target_policy_noise * torch.randn_like(action)).clamp(-limit, limit)
        return self.critic_target(obs, (action + noise).clamp(-1, 1)).amin(0).squeeze(-1)

    def values(self, obs: Observation) -> Tensor:
        """The actor maximises the first critic alone."""
        return self.policy_value(self.actor, self.critic[0], obs)

    def actor_loss(self, batch: Transitions) -> Loss:
        if not self.offline:
            return super().actor_loss(batch)
        value, normalizer = self.values(batch.obs), self.reward_normalizer
        uncentred = value.detach() + (normalizer.offset / normalizer.std if normalizer and normalizer.std else 0.0)
        # Inverted gradients would weigh the errors on the two sides unequally, and so pull actions towards 0.
        imitated = self.act(batch.obs) if self.bound is torch.tanh else self.actor(batch.obs)
        loss = mse_loss(imitated, batch.action) - self.alpha * value.mean() / (uncentred.abs().mean() + 1e-6)
        return self.anchored(loss, batch.obs)
