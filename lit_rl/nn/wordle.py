"""An encoder for Wordle's observations."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.nn.networks import mlp
from lit_rl.tasks.wordle.rules import TURNS
from lit_rl.utils.errors import ConfigError

FEATURE_SCALE = 0.25


class WordleEncoder(nn.Module):
    """An MLP over the whole board, and one small network that scores each letter's places from what is known of it.

    All letters share that network, so a lesson such as "keep a green" is learned once and not 130 times.

    Args:
        hidden_sizes: The widths of the MLP.
        letter_size: The width of the letters' network.
    """

    def __init__(
        self, observation_space: spaces.Space, hidden_sizes: Sequence[int] = (384, 256), letter_size: int = 32
    ) -> None:
        super().__init__()
        shape = observation_space.shape or ()
        self.rows, rest = divmod(shape[0] - (TURNS + 1), 26) if len(shape) == 1 else (0, 1)
        if rest or self.rows < 6:
            raise ConfigError(f"WordleEncoder needs the observations of lit_rl/Wordle-v0, not {observation_space}.")
        self.board = mlp(shape[0], hidden_sizes, "relu")
        # Without this norm, the critic's early errors inflate the features and the logits, which ends exploration.
        self.board.append(nn.LayerNorm(hidden_sizes[-1], elementwise_affine=False))
        self.context = nn.Linear(hidden_sizes[-1], letter_size)
        self.letter_in = nn.Linear(self.rows, letter_size, bias=False)
        self.letter_bias = nn.Parameter(torch.zeros(26, letter_size))
        self.letter_out = nn.Linear(letter_size, self.rows // 2, bias=False)  # a word has half as many rows of features
        nn.init.normal_(self.letter_in.weight)
        nn.init.zeros_(self.letter_out.weight)
        self.action_scores = 26 * self.letter_out.out_features

    def forward(self, obs: Tensor) -> Tensor:
        board = self.board(obs) * FEATURE_SCALE
        letters = obs[:, : 26 * self.rows].unflatten(1, (self.rows, 26)).transpose(1, 2)
        hidden = self.letter_in(letters) + self.letter_bias + self.context(board).unsqueeze(1)
        scores = self.letter_out(hidden.relu()).transpose(1, 2).flatten(1)
        return torch.cat([scores, board], dim=1)
