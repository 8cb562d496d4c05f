"""Networks and their parts: input scaling, encoders, action distributions, exploration."""

from lit_rl.nn.conv import ConvEncoder
from lit_rl.nn.encoders import EmbeddingEncoder
from lit_rl.nn.wordle import WordleEncoder

__all__ = ["ConvEncoder", "EmbeddingEncoder", "WordleEncoder"]
