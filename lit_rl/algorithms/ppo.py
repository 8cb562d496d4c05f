"""Proximal policy optimisation with a clipped objective (Schulman et al. 2017)."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lit_rl.algorithms.a2c import A2C
from lit_rl.core.diagnostics import clip_fraction, deferred
from lit_rl.core.steps import Loss
from lit_rl.data.batches import Minibatch, Segment
from lit_rl.data.minibatches import MinibatchSampler
from lit_rl.data.rollouts import OnPolicyDataset
from lit_rl.envs.make import EnvSpec
from lit_rl.utils import checks
from lit_rl.utils.specs import ClassSpec

ADAM = {"class_path": "torch.optim.Adam", "init_args": {"eps": 1e-5}}


class PPO(A2C):
    """Makes several passes over each rollout, with an objective that keeps the policy near the one that played it.

    Args:
        n_steps: Steps of each environment in a rollout, or `episode`. By default 1,024 in all and at least 32
            each, up to a tenth of the run.
        batch_size: Steps in each minibatch.
        n_epochs: Passes over each rollout.
        clip_range: The distance from 1 at which the objective clips an action's probability ratio.
        clip_range_final: The range to which it moves, linearly over the run. By default it stays.
        clip_range_vf: The distance from the rollout's value at which the value loss clips a new one. None by default.
        target_kl: End a rollout's updates once the approximate KL divergence exceeds 1.5 times this.
        sequence_length: With an LSTM, minibatches are made of runs of so many steps, through which gradients flow.
        normalize_advantage: Give each minibatch's advantages zero mean and unit variance.
    """

    clip_now: Tensor
    search_space: ClassVar[dict[str, Any]] = {
        "n_steps": None,
        "batch_size": [64, 128, 256],
        "n_epochs": [4, 10, 20],
        "clip_range": [0.1, 0.2, 0.3],
    }

    def __init__(
        self,
        env: EnvSpec,
        *,
        n_steps: int | Literal["episode"] | None = None,
        batch_size: int = 128,
        n_epochs: int = 10,
        clip_range: float = 0.2,
        clip_range_final: float | None = None,
        clip_range_vf: float | None = None,
        target_kl: float | None = None,
        sequence_length: int = 16,
        gae_lambda: float = 0.95,
        normalize_advantage: bool = True,
        num_envs: int = 1,
        total_steps: int = 100_000,
        optimizer: ClassSpec = ADAM,
        learning_rate: float = 1e-3,
        gamma: float = 0.995,
        ent_coef: float = 0.03,
        ent_coef_final: float | None = 0.0,
        **kwargs: Any,
    ) -> None:
        tenth = checks.count("total_steps", total_steps) // (10 * checks.count("num_envs", num_envs))
        super().__init__(
            env,
            n_steps=min(max(tenth, 1), max(1_024 // int(num_envs), 32)) if n_steps is None else n_steps,
            gae_lambda=gae_lambda,
            normalize_advantage=normalize_advantage,
            num_envs=num_envs,
            total_steps=total_steps,
            optimizer=optimizer,
            learning_rate=learning_rate,
            gamma=gamma,
            ent_coef=ent_coef,
            ent_coef_final=ent_coef_final,
            **kwargs,
        )
        self.batch_size, self.n_epochs = checks.count("batch_size", batch_size), checks.count("n_epochs", n_epochs)
        self.clip_range = checks.positive("clip_range", clip_range)
        self.clip_range_final = checks.optional(checks.non_negative, "clip_range_final", clip_range_final)
        self.register_buffer("clip_now", torch.tensor(self.clip_range), persistent=False)
        self.clip_range_vf = checks.optional(checks.positive, "clip_range_vf", clip_range_vf)
        self.target_kl = checks.optional(checks.positive, "target_kl", target_kl)
        self.sequence_length = checks.count("sequence_length", sequence_length)

    def make_dataset(self) -> OnPolicyDataset:
        dataset = super().make_dataset()
        dataset.epochs = MinibatchSampler(self)
        return dataset

    def follow_schedules(self) -> None:
        super().follow_schedules()
        self.clip_now.fill_(self.scheduled(self.clip_range, self.clip_range_final))
        self.reporter.add_rollout(self.dataset.epochs.rollout)  # type: ignore[attr-defined]

    @torch.no_grad()
    def evaluate_actions(self, segment: Segment) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probabilities and values that a rollout's updates start from, and the memory afterwards."""
        obs, action, memory, continues = self.prepare(segment)
        features, value, memory = self.net(obs, memory, continues)
        return self.net.policy(features, self.legal(obs)).log_prob(action), value, memory

    def loss(self, batch: Minibatch) -> Loss:  # type: ignore[override]
        features, value, _ = self.net(batch.obs, batch.memory, batch.continues)
        policy = self.net.policy(features, self.legal(batch.obs))
        log_ratio = (log_prob := policy.log_prob(batch.action)) - batch.log_prob
        ratio, advantage = log_ratio.exp(), self.normalized(batch.advantage, batch.weight > 0)
        clipped = ratio.clamp(1 - self.clip_now, 1 + self.clip_now)
        gain, change = torch.minimum(ratio * advantage, clipped * advantage), value - batch.value
        if self.anchor is not None:
            gain = gain - self.anchor.on_log_probs(batch.obs, batch.action, log_prob)
        if self.clip_range_vf is not None:
            change = change.clamp(-self.clip_range_vf, self.clip_range_vf)
        metrics = deferred(clip_fraction, ratio, clipped, batch.weight)
        metrics["approx_kl"] = ((ratio - 1 - log_ratio).detach() * batch.weight).sum()
        return self.combine(gain, change - batch.advantage, policy.entropy(), batch.weight) | metrics
