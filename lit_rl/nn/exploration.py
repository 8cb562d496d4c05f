"""The parts that make an off-policy algorithm's actions explore. Each changes a batch of actions in place."""

from collections.abc import Callable

import numpy as np

from lit_rl.envs.spaces.observations import Arrays


class EpsilonGreedy:
    """Replaces each action with probability epsilon by one from `random_actions(obs, rows)`."""

    def __init__(self, random_actions: Callable[[Arrays, np.ndarray], np.ndarray]) -> None:
        self.random_actions = random_actions

    def perturb(self, action: np.ndarray, obs: Arrays, epsilon: float, rng: np.random.Generator) -> np.ndarray:
        rows = (rng.random(len(action)) < epsilon).nonzero()[0]
        if len(rows):
            action[rows] = self.random_actions(obs, rows)
        return action


def gumbel_softmax(action: np.ndarray, options: int, rng: np.random.Generator) -> np.ndarray:
    """Replace the probabilities in the first `options` columns by a relaxed sample, whose argmax is a true one."""
    scores = action[:, :options] / rng.standard_exponential((len(action), options))
    action[:, :options] = scores / scores.sum(1, keepdims=True)
    return action


class GaussianNoise:
    """Independent draws from N(0, 1), of the shape [environments, continuous dimensions]."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape

    def perturb(self, action: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
        """Add scaled noise to the continuous dimensions, which come last, and clip them to [-1, 1]."""
        numbers = action[:, action.shape[1] - self.shape[1] :]
        numbers[:] = np.minimum(np.maximum(numbers + scale * self.sample(rng), -1.0), 1.0)
        return action

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(self.shape)

    def reset(self, envs: np.ndarray) -> None:
        """Forget the past of the given environments."""


class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Noise that is correlated over time: x += -theta * x * dt + sqrt(dt) * N(0, 1), from x = 0."""

    def __init__(self, shape: tuple[int, int], theta: float, dt: float) -> None:
        super().__init__(shape)
        self.theta, self.dt = theta, dt
        self.state = np.zeros(shape)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        self.state = (1 - self.theta * self.dt) * self.state + self.dt**0.5 * super().sample(rng)
        return self.state.copy()

    def reset(self, envs: np.ndarray) -> None:
        self.state[envs] = 0.0

    def get_state(self) -> np.ndarray:
        return self.state.copy()

    def set_state(self, state: np.ndarray) -> None:
        self.state[:] = state
