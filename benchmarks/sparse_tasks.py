"""Two tasks that pay only at their goals."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Each action flips one bit. Every step costs 1 until all bits are those of the goal."""

    def __init__(self, bits: int = 30) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {name: spaces.MultiBinary(bits) for name in ("achieved_goal", "desired_goal")}
        )

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state[action] ^= 1
        self.steps, done = self.steps + 1, bool(self.compute_terminated(self.state, self.goal, {}))
        return self._observe(), done - 1.0, done, self.steps == self.bits, {"is_success": done}

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0


class Arm(gym.Env):
    """A flat arm of three links, of length 1 in all. It is paid 1 if its tip gets within 0.05 of a point in 50 steps.

    It sees the cosines and sines of its links' directions, and the way from its tip to the point.
    """

    observation_space, action_space = spaces.Box(-2, 2, (8,)), spaces.Box(-1, 1, (3,))

    def _observe(self) -> np.ndarray:
        links = np.stack([np.cos(self.angles.cumsum()), np.sin(self.angles.cumsum())])
        return np.append(links, self.target - links.mean(1)).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        turn, radius = self.np_random.uniform((-1.5, 0.3), (1.5, 0.9))
        self.target, self.steps = radius * np.array([np.cos(turn), np.sin(turn)]), 0
        self.angles = self.np_random.uniform((-1.5, 0.3, 0.3), (0.0, 1.2, 1.2))
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.angles, self.steps = self.angles + 0.1 * action, self.steps + 1
        reached = bool(np.linalg.norm((obs := self._observe())[6:]) < 0.05)
        return obs, float(reached), reached, self.steps == 50, {"is_success": reached}

    @staticmethod
    def controller(obs: np.ndarray) -> np.ndarray:
        """Inverse kinematics by the Jacobian's pseudo-inverse."""
        cos, sin = obs[:6].reshape(2, 3)[:, ::-1].cumsum(1)[:, ::-1] / 3
        turns = np.linalg.pinv(np.stack([-sin, cos])) @ obs[6:] / 0.1
        return (turns / max(1, np.abs(turns).max())).astype(np.float32)


class GoalArm(Arm):
    """The same arm with Gymnasium's goal interface. Each of its 50 steps costs 1 unless the tip is at the point."""

    observation_space: Any = spaces.Dict(
        observation=spaces.Box(-1, 1, (6,)), achieved_goal=spaces.Box(-1, 1, (2,)), desired_goal=spaces.Box(-1, 1, (2,))
    )

    def _observe(self) -> Any:
        links = super()._observe()[:6]
        return {
            "observation": links,
            "achieved_goal": links.reshape(2, 3).mean(1),
            "desired_goal": np.float32(self.target),
        }

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.angles, self.steps = self.angles + 0.1 * action, self.steps + 1
        obs = self._observe()
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}))
        return obs, reward, False, self.steps == 50, {"is_success": reward == 0}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.05) - 1.0


gym.register("GoalArm-v0", f"{__name__}:GoalArm")
