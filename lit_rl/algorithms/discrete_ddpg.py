"""DDPG with a softmax actor."""

from typing import Any, ClassVar

from lit_rl.algorithms.hybrid_ddpg import HybridDDPG
from lit_rl.envs.spaces.compound_actions import ScoredActions


class DiscreteDDPG(HybridDDPG):
    """For Discrete actions: a hybrid action with no parameters, so the settings for those have nothing to act on."""

    action_kinds = (ScoredActions,)
    search_space: ClassVar[dict[str, Any]] = {"noise_scale": None}
