"""Reinforcement learning as PyTorch Lightning modules."""

from lit_rl.utils.memory import no_garbage_collection

with no_garbage_collection():  # Collections would take a quarter of the time of importing torch and Lightning.
    from lit_rl import tasks as tasks  # This registers their Gymnasium ids.
    from lit_rl.algorithms.a2c import A2C
    from lit_rl.algorithms.a3c import A3C
    from lit_rl.algorithms.bc import BC
    from lit_rl.algorithms.ddpg import DDPG
    from lit_rl.algorithms.discrete_ddpg import DiscreteDDPG
    from lit_rl.algorithms.dqn import DQN
    from lit_rl.algorithms.hybrid_ddpg import HybridDDPG
    from lit_rl.algorithms.pdqn import PDQN
    from lit_rl.algorithms.ppo import PPO
    from lit_rl.algorithms.reinforce import REINFORCE
    from lit_rl.algorithms.sac import SAC
    from lit_rl.algorithms.td3 import TD3
    from lit_rl.deploy.evaluation import evaluate
    from lit_rl.deploy.policy import Policy, load_policy
    from lit_rl.deploy.recording import record
    from lit_rl.strategies import HogwildStrategy
    from lit_rl.utils.errors import ConfigError

__all__ = [
    "A2C",
    "A3C",
    "BC",
    "DDPG",
    "DQN",
    "PDQN",
    "PPO",
    "REINFORCE",
    "SAC",
    "TD3",
    "ConfigError",
    "DiscreteDDPG",
    "HogwildStrategy",
    "HybridDDPG",
    "Policy",
    "evaluate",
    "load_policy",
    "record",
]
