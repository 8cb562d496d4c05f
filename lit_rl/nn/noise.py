"""Exploration noise for continuous actions, of unit scale and with one row for each environment."""

import numpy as np


class GaussianNoise:
    """Independent draws from N(0, 1)."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(self.shape)

    def reset(self, envs: np.ndarray) -> None:
        """Forget the past of the given environments."""


class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Noise that drifts: x += -theta * x * dt + sqrt(dt) * N(0, 1), from x = 0."""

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
