"""Catch: a paddle under a ball that falls at an angle, seen as pixels."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.tasks import drawing

# Sizes are in pixels, and speeds in pixels per step. Positions are those of top left corners.
SIDE, BALL = 80, 8
PADDLE_WIDTH, PADDLE_HEIGHT, PADDLE_SPEED = 16, 4, 4
FALL, DRIFTS = 8, (-12, -10, -8, 8, 10, 12)
PADDLE_TOP = 72


class CatchEnv(gym.Env):
    """The ball bounces off the walls, and is too quick for the paddle to follow. A catch pays 1, and a miss -1.

    Args:
        continuous: The action is the paddle's speed, from -1 to 1, and not one of left, stay and right.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, continuous: bool = False) -> None:
        self.render_mode, self.continuous = render_mode, continuous
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
        self.action_space = spaces.Box(-1.0, 1.0, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.ball_x, self.ball_y = int(self.np_random.integers(SIDE - BALL + 1)), 0
        self.drift = DRIFTS[self.np_random.integers(len(DRIFTS))]
        self.paddle_x = (SIDE - PADDLE_WIDTH) / 2
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        push = min(max(np.asarray(action).item(), -1.0), 1.0) if self.continuous else int(action) - 1
        self.paddle_x = min(max(self.paddle_x + PADDLE_SPEED * push, 0), SIDE - PADDLE_WIDTH)
        self.ball_x, self.ball_y = self.ball_x + self.drift, self.ball_y + FALL
        if (wall := min(max(self.ball_x, 0), SIDE - BALL)) != self.ball_x:
            self.ball_x, self.drift = 2 * wall - self.ball_x, -self.drift
        landed = self.ball_y >= PADDLE_TOP
        caught = -BALL < self.ball_x - self.paddle_x < PADDLE_WIDTH
        return self._observe(), (1.0 if caught else -1.0) if landed else 0.0, landed, False, {}

    def _observe(self) -> np.ndarray:
        image = np.zeros((SIDE, SIDE), np.uint8)
        drawing.rectangle(image, self.paddle_x, SIDE - PADDLE_HEIGHT, PADDLE_WIDTH, PADDLE_HEIGHT, 255)
        drawing.rectangle(image, self.ball_x, self.ball_y, BALL, BALL, 255)
        return image

    def render(self) -> Any:
        return np.kron(self._observe()[..., None], np.ones((4, 4, 3), np.uint8)) if self.render_mode else None
