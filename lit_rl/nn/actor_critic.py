"""The networks of on-policy algorithms: a policy and a value function, with or without an LSTM."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from lit_rl.envs.actions import Actions
from lit_rl.nn.distributions import Distribution, PolicyHead
from lit_rl.nn.initialization import make_orthogonal
from lit_rl.nn.networks import Trunk
from lit_rl.nn.preprocess import Observation


class Tower(nn.Module):
    """A trunk, and an LSTM of `lstm_size` units after it unless that is 0. Its memory is [N, 2 * lstm_size].

    It takes one step of N environments, [N, ...], or T steps, [T, N, ...].
    `continues` is 1, or 0 where an observation starts an episode and so resets the memory.
    Gradients flow back through at most `bptt_steps` steps.
    """

    def __init__(self, trunk: Trunk, lstm_size: int, bptt_steps: int | None = None) -> None:
        super().__init__()
        self.trunk, self.size, self.bptt_steps = trunk, lstm_size or trunk.size, bptt_steps
        self.lstm = nn.LSTMCell(trunk.size, lstm_size) if lstm_size else None
        self.memory_size, self.action_scores = 2 * lstm_size, 0 if lstm_size else trunk.action_scores

    def forward(self, obs: Observation, memory: Tensor, continues: Tensor | None = None) -> tuple[Tensor, Tensor]:
        features = self.trunk(obs)
        if self.lstm is None:
            return features, memory
        state: Any = memory.chunk(2, dim=-1)
        if features.ndim == 2:
            state = self.lstm(features, state)
            return state[0], torch.cat(state, dim=-1)
        if continues is None and self.bptt_steps is None:  # All steps fit in one call of torch's fused kernel.
            first, weights = [part[None].contiguous() for part in state], tuple(self.lstm.parameters())
            sequence, *state = torch.lstm(features, first, weights, True, 1, 0.0, True, False, False)
            return sequence, torch.cat(state, dim=-1)[0]
        outputs = []
        keep = None if continues is None else continues.unsqueeze(-1)
        for step, inputs in enumerate(features):
            if self.bptt_steps and step % self.bptt_steps == 0:
                state = state[0].detach(), state[1].detach()
            state = self.lstm(inputs, state if keep is None else (state[0] * keep[step], state[1] * keep[step]))
            outputs.append(state[0])
        return torch.stack(outputs), torch.cat(state, dim=-1)


class ActorCritic(nn.Module):
    """A policy head on the tower `actor`, and a value head on the tower `critic`.

    Args:
        critic: Whether there is a value head at all.
        shared: Put the value head on the actor's tower.
        plain: Keep torch's initialisation of the hidden layers, which are otherwise orthogonal, and give the value
            head all features, where it otherwise skips an encoder's `action_scores`.
    """

    def __init__(
        self,
        make_trunk: Callable[[], Trunk],
        actions: Actions,
        lstm_size: int,
        log_std_init: float,
        bptt_steps: int | None = None,
        critic: bool = True,
        shared: bool = False,
        plain: bool = False,
    ) -> None:
        super().__init__()
        self.actor = Tower(make_trunk(), lstm_size, bptt_steps)
        self.critic = Tower(make_trunk(), lstm_size, bptt_steps) if critic and not shared else None
        towers = list(filter(None, (self.actor, self.critic)))
        for layer in (layer for tower in towers for layer in tower.trunk.hidden.modules()):
            if isinstance(layer, nn.Linear) and not plain:
                make_orthogonal(layer.weight, 2**0.5)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.policy = PolicyHead(self.actor.size, actions, log_std_init, self.actor.action_scores)
        self.skipped = 0 if plain else self.actor.action_scores
        self.value = nn.Linear(self.actor.size - self.skipped, 1) if critic else None
        self.memory_size = self.actor.memory_size * len(towers)

    def forward(self, obs: Observation, memory: Tensor, continues: Tensor | None = None) -> tuple[Tensor, ...]:
        """Takes what a `Tower` does. Returns the features for `policy`, the values, and the new memory."""
        if self.critic is None:
            features, memory = self.actor(obs, memory, continues)
            return features, self._values(features), memory
        half = self.actor.memory_size
        features, actor_memory = self.actor(obs, memory[:, :half], continues)
        critic_features, critic_memory = self.critic(obs, memory[:, half:], continues)
        return features, self._values(critic_features), torch.cat([actor_memory, critic_memory], dim=-1)

    def distribution(self, obs: Observation, memory: Tensor, legal: Tensor | None) -> tuple[Distribution, Tensor]:
        """Runs the actor alone, with its own memory."""
        features, memory = self.actor(obs, memory)
        return self.policy(features, legal), memory

    def critic_values(self, obs: Observation, memory: Tensor) -> Tensor:
        """Runs a separate critic alone, with its own memory."""
        assert self.critic is not None
        return self._values(self.critic(obs, memory)[0])

    def halves(self) -> tuple[nn.Module, nn.Module]:
        """The actor's and the critic's modules, for separate optimizers."""
        return nn.ModuleList([self.actor, self.policy]), nn.ModuleList(filter(None, [self.critic, self.value]))

    def without_critic(self) -> Self:
        self.critic = self.value = None
        return self

    def _values(self, features: Tensor) -> Tensor:
        assert self.value is not None
        features = features[..., self.skipped :] if self.skipped else features
        return self.value(features).squeeze(-1).to(self.value.weight.dtype)
