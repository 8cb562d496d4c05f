"""Policies and value functions, apart or together, with or without memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.envs.actions import Actions
from lit_rl.nn.distributions import PolicyHead
from lit_rl.nn.networks import Trunk
from lit_rl.nn.preprocess import Observation


class Tower(nn.Module):
    """A trunk, and an LSTM of `lstm_size` units after it unless that is 0. Its memory is [N, 2 * lstm_size].

    It takes one step of N environments, or T steps of them, [T, N]. `continues` is 0 where an observation starts an
    episode, which wipes the memory, and otherwise 1. Gradients flow back through at most `bptt_steps` steps.
    """

    def __init__(self, trunk: Trunk, lstm_size: int, bptt_steps: int | None = None) -> None:
        super().__init__()
        self.trunk, self.size, self.bptt_steps = trunk, lstm_size or trunk.size, bptt_steps
        self.lstm = nn.LSTMCell(trunk.size, lstm_size) if lstm_size else None
        self.action_scores = 0 if lstm_size else trunk.action_scores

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


class Actor(nn.Module):
    """`forward` gives the features for `head`, and the memory afterwards."""

    def __init__(self, tower: Tower, actions: Actions, log_std_init: float) -> None:
        super().__init__()
        self.tower, self.head = tower, PolicyHead(tower.size, actions, log_std_init, tower.action_scores)

    def forward(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.tower(obs, memory)


class Critic(nn.Module):
    def __init__(self, tower: Tower) -> None:
        super().__init__()
        self.tower, self.output = tower, nn.Linear(tower.size, 1)

    def forward(self, obs: Observation, memory: Tensor) -> Tensor:
        return self.output(self.tower(obs, memory)[0]).squeeze(-1).to(self.output.weight.dtype)


class ActorCritic(nn.Module):
    """`forward` takes what a `Tower` does, and gives the features for `policy`, the values, and the new memory."""

    def __init__(
        self, make_trunk: Callable[[], Trunk], actions: Actions, shared: bool, lstm_size: int, log_std_init: float
    ) -> None:
        super().__init__()
        self.actor = Tower(make_trunk(), lstm_size)
        self.critic = None if shared else Tower(make_trunk(), lstm_size)
        for tower in filter(None, (self.actor, self.critic)):
            for layer in tower.trunk.hidden:
                if isinstance(layer, nn.Linear):
                    nn.init.orthogonal_(layer.weight, 2**0.5)
                    nn.init.zeros_(layer.bias)
        self.action_scores = self.actor.action_scores
        self.policy = PolicyHead(self.actor.size, actions, log_std_init, self.action_scores)
        self.value = nn.Linear(self.actor.size - self.action_scores, 1)
        self.memory_size = 2 * lstm_size * (1 if shared else 2)

    def forward(self, obs: Observation, memory: Tensor, continues: Tensor | None = None) -> tuple[Tensor, ...]:
        if self.critic is None:
            features, memory = self.actor(obs, memory, continues)
            critic_features = features
        else:
            half = self.memory_size // 2
            features, actor_memory = self.actor(obs, memory[:, :half], continues)
            critic_features, critic_memory = self.critic(obs, memory[:, half:], continues)
            memory = torch.cat([actor_memory, critic_memory], dim=-1)
        if self.action_scores:
            critic_features = critic_features[..., self.action_scores :]
        return features, self.value(critic_features).squeeze(-1).to(self.value.weight.dtype), memory
