"""The first values of weights."""

from torch import Tensor, nn

from lit_rl.graph.processor import limit_threads


def make_orthogonal(weight: Tensor, gain: float = 1.0) -> None:
    """It uses one thread, because the QR decomposition rounds differently with more, and a seed must fix a run."""
    with limit_threads(1):
        nn.init.orthogonal_(weight, gain)
