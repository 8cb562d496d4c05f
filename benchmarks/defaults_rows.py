"""The rows of the defaults suite: an algorithm, a task, a number of steps, and the score to reach."""

from functools import cache, partial
from typing import Any, NamedTuple

import everyday
import gymnasium as gym
import numpy as np

from lit_rl import evaluate

EPISODES = 100
LEVELS = 9  # the choices in the discrete form of an everyday task
SHARE = 0.9  # of the way from random play to the rule of thumb

# For each Gymnasium task, its floor and each algorithm's thousands of steps.
GYMNASIUM: dict[str, tuple[float, dict[str, int]]] = {
    "CartPole-v1": (475, {"DQN": 50, "PPO": 100, "A2C": 300, "REINFORCE": 300, "A3C": 300, "DiscreteDDPG": 50}),
    "Acrobot-v1": (-90, {"DQN": 100, "PPO": 200}),
    "MountainCar-v0": (-120, {"DQN": 150}),
    "FrozenLake-v1": (0.65, {"DQN": 50, "PPO": 200}),
    "Taxi-v4": (7, {"DQN": 150, "PPO": 300}),
    "LunarLander-v3": (200, {"DQN": 150, "PPO": 500}),
    "Pendulum-v1": (-180, {"SAC": 15, "TD3": 15, "DDPG": 15, "PPO": 200}),
    "MountainCarContinuous-v0": (90, {"SAC": 50, "TD3": 50}),
    "LunarLanderContinuous-v3": (200, {"SAC": 100, "TD3": 100}),
    "InvertedDoublePendulum-v5": (9_000, {"SAC": 50, "PPO": 300}),
    "HalfCheetah-v5": (6_200, {"SAC": 100}),
}
SLOW = ("LunarLanderContinuous-v3", "InvertedDoublePendulum-v5", "HalfCheetah-v5")  # These get three seeds.
EVERYDAY = ("Stock", "Battery", "Queue", "Furnace")
HELD_OUT = ("Dose", "Seats", "Reservoir")  # No default is tuned on these, and each is tried once.
EVERYDAY_STEPS = {"DQN": 30, "PPO": 100, "SAC": 15, "TD3": 15}


class Row(NamedTuple):
    """An everyday task's score is its share of the way from random play to the rule of thumb."""

    task: str
    algorithm: str
    steps: int
    floor: float

    @property
    def name(self) -> str:
        return f"{self.task}/{self.algorithm}"

    @property
    def seeds(self) -> range:
        """None of these served for tuning, which lower ones did for the algorithms with replay."""
        first = 1 if self.algorithm in ("PPO", "A2C", "A3C", "REINFORCE") else 11
        return range(first, first + (1 if self.task in HELD_OUT else 3 if self.task in SLOW else 5))

    def make_env(self) -> gym.Env:
        if self.task in GYMNASIUM:
            return gym.make(self.task)
        return getattr(everyday, self.task)(LEVELS if self.algorithm == "DQN" else None)

    def score(self, mean_return: float) -> float:
        if self.task in GYMNASIUM:
            return mean_return
        random, rule = _baselines(self)
        return (mean_return - random) / (rule - random)

    def holds(self, scores: list[float]) -> bool:
        return bool(np.median(scores) >= self.floor) and sum(score < self.floor for score in scores) <= 1


ROWS = [
    *[Row(task, name, 1_000 * k, floor) for task, (floor, steps) in GYMNASIUM.items() for name, k in steps.items()],
    *[Row(task, name, 1_000 * k, SHARE) for task in (*EVERYDAY, *HELD_OUT) for name, k in EVERYDAY_STEPS.items()],
]


@cache
def _baselines(row: Row) -> tuple[float, float]:
    env: Any = row.make_env()
    env.action_space.seed(0)
    play = partial(evaluate, env=row.make_env, episodes=EPISODES)
    return play(lambda _: env.action_space.sample())["return_mean"], play(env.rule_of_thumb)["return_mean"]


def in_other_units(env: gym.Env, seed: int) -> tuple[gym.Env, float]:
    """The environment with its own factor and offset on each element of a Box, and the factor on its rewards."""
    rng, space = np.random.default_rng(seed), env.observation_space
    if isinstance(space, gym.spaces.Box):
        factor = 10.0 ** rng.uniform(-6, 6, space.shape)
        offset = factor * rng.uniform(-10, 10, space.shape)
        scaled = gym.spaces.Box(-np.inf, np.inf, space.shape, np.float64)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs * factor + offset, scaled)
    reward_factor = 1e6 if seed % 2 else 1e-6
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) * reward_factor), reward_factor
