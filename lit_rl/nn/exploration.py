"""The parts that make an off-policy algorithm's actions explore. Each changes a batch of actions in place."""

from collections.abc import Callable, Sequence

import numpy as np

from lit_rl.envs.spaces.observations import Arrays


class EpsilonGreedy:
    """Takes a share epsilon of all actions from `random_actions(obs, rows)`, and holds each for a while.

    A hold lasts at least n steps with the chance 1 / n, up to `persistence` (Dabney et al. 2021). It ends with the
    episode, or when its action becomes illegal.

    Args:
        is_legal: Takes observations and an action for each, and says which are legal. None if all are.
    """

    def __init__(
        self,
        random_actions: Callable[[Arrays, np.ndarray], np.ndarray],
        persistence: int,
        is_legal: Callable[[Arrays, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.random_actions, self.persistence, self.is_legal = random_actions, persistence, is_legal
        self.mean_hold = sum(1 / steps for steps in range(1, persistence + 1))
        self.holds: dict[int, tuple[int, np.ndarray]] = {}  # the steps left and the action, by environment

    def perturb(self, action: np.ndarray, obs: Arrays, epsilon: float, rng: np.random.Generator) -> np.ndarray:
        chance = epsilon / (epsilon + self.mean_hold * (1 - epsilon)) if self.persistence > 1 else epsilon
        starts, holds = rng.random(len(action)) < chance, self.holds
        if holds:
            for row, (_, held) in holds.items():
                action[row], starts[row] = held, False
            if self.is_legal is not None:
                starts |= ~self.is_legal(obs, action)
            self.holds = {row: (left - 1, held) for row, (left, held) in holds.items() if left > 1 and not starts[row]}
        if len(rows := starts.nonzero()[0]):
            action[rows] = self.random_actions(obs, rows)
            for row in rows.tolist() if self.persistence > 1 else ():
                if (steps := min(int(1 / (1 - rng.random())), self.persistence)) > 1:
                    self.holds[row] = steps - 1, np.array(action[row])
        return action

    def reset(self, envs: np.ndarray) -> None:
        for row in envs.tolist():
            self.holds.pop(row, None)

    def get_state(self) -> list[tuple[int, int, np.ndarray]]:
        return [(row, *hold) for row, hold in self.holds.items()]

    def set_state(self, state: list[tuple[int, int, np.ndarray]]) -> None:
        self.holds = {row: (left, np.array(held)) for row, left, held in state}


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


class HeldNoise(GaussianNoise):
    """N(0, 1) noise that is a sum of Gaussians, each of which keeps its value for a while.

    Args:
        holds: The mean number of steps for which each term is kept.
    """

    def __init__(self, shape: tuple[int, int], holds: Sequence[int]) -> None:
        super().__init__(shape)
        self.chances = 1 / np.array(holds)[:, None, None]
        self.terms = np.zeros((0, *shape))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        new = rng.standard_normal((len(self.chances), *self.shape))
        kept = len(self.terms) == len(new)
        self.terms = np.where(rng.random(new.shape) < self.chances, new, self.terms) if kept else new
        return self.terms.sum(0) * len(new) ** -0.5

    def get_state(self) -> np.ndarray:
        return self.terms.copy()

    def set_state(self, state: np.ndarray) -> None:
        self.terms = state.copy()


def pink_noise(shape: tuple[int, int], persistence: int) -> GaussianNoise:
    """Noise that varies on every time scale from 1 to about `persistence` steps (Eberhard et al. 2023)."""
    return (
        HeldNoise(shape, [2**k for k in range(persistence.bit_length())]) if persistence > 1 else GaussianNoise(shape)
    )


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
