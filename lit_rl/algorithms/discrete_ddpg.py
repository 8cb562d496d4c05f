"""DDPG with a softmax actor."""

from typing import Any, ClassVar

from lit_rl.algorithms.hybrid_ddpg import HybridDDPG
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.compound_actions import ScoredActions


class DiscreteDDPG(HybridDDPG):
    """For Discrete actions: a hybrid action with no parameters, so the settings for those have nothing to act on."""

    action_kinds = (ScoredActions,)
    default_n_steps = 5
    search_space: ClassVar[dict[str, Any]] = {"noise_scale": None}

    def __init__(
        self, env: EnvSpec, *, gamma: float = 0.995, train_freq: int = 4, barrier_coef: float = 0.003, **kwargs: Any
    ) -> None:
        super().__init__(env, gamma=gamma, train_freq=train_freq, barrier_coef=barrier_coef, **kwargs)
