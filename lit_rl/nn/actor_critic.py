"""A policy and a value function, on one trunk or two, with or without memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lit_rl.envs.actions import Actions
from lit_rl.nn.distributions import PolicyHead
from lit_rl.nn.networks import Trunk
from lit_rl.nn.preprocess import Observation


class Tower(nn.Module):
    """A trunk, and an LSTM of `lstm_size` units after it unless that is 0. Its memory is [N, 2 * lstm_size]."""

    def __init__(self, trunk: Trunk, lstm_size: int) -> None:
        super().__init__()
        self.trunk, self.size = trunk, lstm_size or trunk.size
        self.lstm = nn.LSTMCell(trunk.size, lstm_size) if lstm_size else None
        for layer in trunk.hidden:
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, 2**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, obs: Observation, memory: Tensor, continues: Tensor | None) -> tuple[Tensor, Tensor]:
        features = self.trunk(obs)
        if self.lstm is None:
            return features, memory
        state = memory.chunk(2, dim=-1)
        if continues is None:
            state = self.lstm(features, state)
            return state[0], torch.cat(state, dim=-1)
        outputs = []
        for inputs, keep in zip(features, continues.unsqueeze(-1), strict=True):
            state = self.lstm(inputs, (state[0] * keep, state[1] * keep))
            outputs.append(state[0])
        return torch.stack(outputs), torch.cat(state, dim=-1)


class ActorCritic(nn.Module):
    """`forward` gives the features for `policy`, the values, and the memory afterwards.

    It takes one step of N environments, or T steps of them, [T, N], with `continues`: 0 where an observation starts an
    episode, which wipes the memory, and otherwise 1.
    """

    def __init__(
        self, make_trunk: Callable[[], Trunk], actions: Actions, shared: bool, lstm_size: int, log_std_init: float
    ) -> None:
        super().__init__()
        self.actor = Tower(make_trunk(), lstm_size)
        self.critic = None if shared else Tower(make_trunk(), lstm_size)
        self.action_scores = 0 if lstm_size else self.actor.trunk.action_scores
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
