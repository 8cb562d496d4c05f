"""Reinforcement learning as PyTorch Lightning modules."""

from lit_rl.algorithms.ddpg import DDPG
from lit_rl.algorithms.dqn import DQN
from lit_rl.algorithms.reinforce import REINFORCE
from lit_rl.core.policy import Policy, load_policy

__all__ = ["DDPG", "DQN", "REINFORCE", "Policy", "load_policy"]
