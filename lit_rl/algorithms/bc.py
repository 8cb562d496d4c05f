"""Behavioural cloning (Pomerleau 1988): the policy under which recorded actions are likeliest."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.core.on_policy_module import OnPolicyModule
from lit_rl.core.settings import require_offline
from lit_rl.core.steps import Descend, Loss, UpdateStep
from lit_rl.data.demonstrations import stand_in_env
from lit_rl.data.recorded import Examples, ExampleSampler, OfflineDataset, fill_buffer
from lit_rl.envs.actions import BoxActions
from lit_rl.envs.make import EnvSpec
from lit_rl.nn.actor_critic import ActorCritic
from lit_rl.nn.distributions import Distribution
from lit_rl.nn.preprocess import Observation
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError


class BC(OnPolicyModule):
    """Imitates recorded episodes. `total_steps` counts updates, and `env` is only for evaluation.

    Args:
        demonstrations: The folder or the id of a Minari dataset.
        batch_size: Recorded steps in each minibatch. A recurrent policy gets whole episodes that hold about as many.
        held_out: The share of episodes that are not learned from, and are scored in each evaluation. By default a
            tenth if there is no environment to evaluate in, and otherwise none.
        recurrent: Put an LSTM after the hidden layers.
        lstm_size: Its width.
    """

    search_space: ClassVar[dict[str, Any]] = {"gamma": None, "batch_size": [64, 256, 1_024]}

    def __init__(
        self,
        env: EnvSpec | None = None,
        *,
        demonstrations: str | None = None,
        batch_size: int = 256,
        held_out: float | None = None,
        recurrent: bool = False,
        lstm_size: int = 64,
        total_steps: int = 10_000,
        hidden_sizes: Sequence[int] = (128, 128),
        **kwargs: Any,
    ) -> None:
        super().__init__(
            env or stand_in_env(demonstrations), total_steps=total_steps, hidden_sizes=hidden_sizes, **kwargs
        )
        self.demonstrations = None if demonstrations is None else self.refer_to(demonstrations)
        require_offline(self, ("gamma", "normalize_rewards", "clip_rewards", "clone_coef"))
        self.reward_normalizer, self.batch_size = None, checks.count("batch_size", batch_size)
        held_out = self.derive("held_out", 0.1 * (not self.can_play)) if held_out is None else held_out
        self.held_out = checks.fraction("held_out", held_out)

        lstm_size = checks.count("lstm_size", lstm_size) if recurrent else 0
        self.net = ActorCritic(self.trunk, self.actions, lstm_size, -0.5, critic=False, plain=True)
        self.memory_size = self.net.memory_size
        # The same action through a tanh, for the algorithms that squash theirs and start from this policy.
        is_box = isinstance(self.actions, BoxActions)
        self.squashed = nn.Linear(self.net.actor.size, self.actions.size) if is_box else None

    def distribution(self, obs: Observation, memory: Tensor) -> tuple[Distribution, Tensor]:
        return self.net.distribution(obs, memory, self.legal(obs))

    def make_dataset(self) -> OfflineDataset:
        """The last episodes are the ones that are held out."""
        assert self.demonstrations is not None
        episodes = self.demonstrations.read()
        if (learned := len(episodes) - math.ceil(self.held_out * len(episodes))) < 1:
            raise ConfigError(
                f"All {len(episodes)} recorded episodes would be held out. Lower held_out, or set it to 0."
            )
        dataset = OfflineDataset(self, ExampleSampler(fill_buffer(episodes[:learned], self), self.memory_size))
        self._unseen = (
            ExampleSampler(fill_buffer(episodes[learned:], self), self.memory_size) if self.held_out else None
        )
        return dataset

    def update_steps(self) -> list[UpdateStep]:
        return [Descend("policy", nn.ModuleList(filter(None, [self.net, self.squashed])), self.loss)]

    def loss(self, batch: Examples) -> Loss:
        features, _ = self.net.actor(batch.obs, batch.memory)
        log_likelihood = (self.net.policy(features, self.legal(batch.obs)).log_prob(batch.action) * batch.weight).sum()
        if self.squashed is None:
            return -log_likelihood
        errors = (self.squashed(features).tanh() - batch.action).square().sum(-1)
        return (errors * batch.weight).sum() - log_likelihood

    @torch.no_grad()
    def held_out_metrics(self) -> dict[str, float]:
        """Means over the held-out steps: the log-likelihood, the share of right choices, and the numbers' error."""
        _, rows, parts = self.dataset, [], len(self.actions.choices)
        assert self._unseen is not None
        for episode in range(len(self._unseen.starts)):
            batch = self.prepare(self._unseen.episodes(np.array([episode])))
            policy, real = self.distribution(batch.obs, batch.memory)[0], batch.weight > 0
            errors = (policy.mode - batch.action).reshape(*real.shape, -1)[real].float()
            scores = (
                policy.log_prob(batch.action)[real],
                (errors[:, :parts] == 0).all(1),
                errors[:, parts:].square().mean(1),
            )
            rows.append(torch.stack([each.float() for each in scores], 1))
        means = zip(("log_likelihood", "accuracy", "squared_error"), torch.cat(rows).mean(0).tolist(), strict=True)
        return {
            name: value
            for (name, value), applies in zip(means, (1, parts, self.actions.continuous), strict=True)
            if applies
        }
