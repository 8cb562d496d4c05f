"""The benchmark's workloads, in lit_rl's settings."""

from typing import Any

Settings = dict[str, Any]

# Every library does the same work: the classic form of each algorithm.
_CLASSIC = {"normalize_observations": False, "normalize_rewards": False, "lr_schedule": "constant", "gamma": 0.99}
_CARTPOLE = _CLASSIC | {"env": "CartPole-v1", "hidden_sizes": [64, 64]}
_PENDULUM = _CLASSIC | {"env": "Pendulum-v1", "hidden_sizes": [64, 64]}
_REPLAY: Settings = {"learning_rate": 1e-3, "learning_starts": 1_000, "train_freq": 1, "gradient_steps": 1}
_REPLAY |= {"n_steps": 1, "exploration_persistence": 1, "activation": "relu"}
_DQN = _CARTPOLE | _REPLAY | {"target_update_interval": 250, "exploration_fraction": 0.1, "exploration_final_eps": 0.05}
_DQN |= {"double": False, "dueling": False, "max_grad_norm": 10.0}
_SAC = _PENDULUM | _REPLAY | {"gamma": 0.98, "tau": 0.005}
_DDPG = _SAC | {"noise_scale": 0.1, "noise_final_scale": 0.1}
_SAC |= {"ent_coef_init": 1.0}
_PPO = {"learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.0}
_WIDE = {"hidden_sizes": [256, 256], "batch_size": 256}
_NATURE_CNN = {"channels": [32, 64, 64], "kernels": [8, 4, 3], "strides": [4, 2, 1], "padded": False}
A2C = _CARTPOLE | {"num_envs": 8, "n_steps": 5, "optimizer": "torch.optim.Adam"}


def _ppo(task: Settings, num_envs: int, n_steps: int, batch_size: int, n_epochs: int, rollouts: int) -> Settings:
    shape = {"num_envs": num_envs, "n_steps": n_steps, "batch_size": batch_size, "n_epochs": n_epochs}
    return task | _PPO | shape | {"total_steps": rollouts * num_envs * n_steps}


# Those that lit_rl is tuned on.
MAIN: dict[str, tuple[str, Settings]] = {
    "dqn_small": ("DQN", _DQN | {"batch_size": 32, "total_steps": 20_000}),
    "dqn_zoo": (
        "DQN",
        _DQN
        | {"hidden_sizes": [256, 256], "batch_size": 64, "train_freq": 256, "gradient_steps": 128}
        | {"learning_rate": 2.3e-3, "target_update_interval": 10, "total_steps": 20_480},
    ),
    "ddpg_small": ("DDPG", _DDPG | {"batch_size": 64, "total_steps": 16_000}),
    "ddpg_zoo": ("DDPG", _DDPG | {"hidden_sizes": [400, 300], "batch_size": 256, "total_steps": 5_000}),
    "a2c": ("A2C", A2C | {"total_steps": 120_000}),
    "ppo": ("PPO", _ppo(_CARTPOLE, 8, 32, 256, 20, rollouts=400)),
}
# Those that it is only measured on.
OTHERS: dict[str, tuple[str, Settings]] = {
    "td3": ("TD3", _DDPG | _WIDE | {"total_steps": 5_000}),
    "sac": ("SAC", _SAC | _WIDE | {"total_steps": 5_000}),
    "sac_small": ("SAC", _SAC | {"hidden_sizes": [32, 32], "batch_size": 128, "total_steps": 10_000}),
    "ppo_continuous": ("PPO", _ppo(_PENDULUM, 1, 1_024, 64, 10, rollouts=40)),
    "ppo_256_envs": ("PPO", _ppo(_CARTPOLE, 256, 16, 1_024, 4, rollouts=100)),
    "dqn_16_envs": (
        "DQN",
        _DQN | {"hidden_sizes": [128, 128], "batch_size": 128, "num_envs": 16, "total_steps": 128_000},
    ),
}
SPECIAL: dict[str, tuple[str, Settings]] = {
    "dqn_pixels": (
        "DQN",
        _DQN
        | {"env": "lit_rl/Catch-v0", "frame_stack": 4, "hidden_sizes": [512], "batch_size": 32, "train_freq": 4}
        | {"encoder": {"class_path": "lit_rl.nn.ConvEncoder", "init_args": _NATURE_CNN}}
        | {"learning_rate": 2.5e-4, "learning_starts": 200, "buffer_size": 2_400, "total_steps": 2_400},
    ),
    "ppo_recurrent": (
        "PPO",
        _ppo(_CARTPOLE, 8, 32, 256, 10, rollouts=100) | {"hidden_sizes": [64], "recurrent": True, "lstm_size": 64},
    ),
    "ppo_masked": ("PPO", _ppo(_CARTPOLE | {"env": "Taxi-v4"}, 8, 64, 256, 4, rollouts=100)),
}
SIMULATORS: dict[str, tuple[str, Settings]] = {
    "ppo_hopper_workers": ("PPO", _ppo(_CARTPOLE | {"env": "Hopper-v5", "subprocesses": True}, 64, 32, 512, 4, 40)),
    "ppo_pong": (
        "PPO",
        _ppo(_CLASSIC | {"env": "ale_py:ALE/Pong-v5", "vectorize": True}, 8, 128, 256, 4, rollouts=4)
        | {"encoder": {"class_path": "lit_rl.nn.ConvEncoder", "init_args": _NATURE_CNN}, "hidden_sizes": [512]}
        | {"activation": "relu", "shared_trunk": True, "learning_rate": 2.5e-4},
    ),
}
SIMULATORS["sac_her"] = (
    "SAC",
    _SAC | {"env": "sparse_tasks:GoalArm-v0", "her": True, "batch_size": 64, "total_steps": 5_000},
)
WORKLOADS = MAIN | OTHERS | SPECIAL | SIMULATORS
# How many times as fast as the faster peer lit_rl is to be, where that is more than once.
TARGETS = dict.fromkeys((*SPECIAL, "ppo_pong"), 1.5) | {"ppo_256_envs": 2, "ppo_hopper_workers": 2, "sac_her": 3}


def needs_contrib(settings: Settings) -> bool:
    return bool(settings.get("recurrent")) or settings["env"] == "Taxi-v4"


def warm_up(settings: Settings) -> int:
    """Where timing starts: past the random steps and past any tracing or compiling."""
    return int(settings["total_steps"]) // 4
