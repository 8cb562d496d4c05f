"""Moving, by the rules of Thomas Hirtz's gym-hybrid: accelerate, turn and brake, to stop on a target."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.envs.hooks import SUMMARY
from lit_rl.tasks import drawing

ACCELERATE, TURN, BRAKE = range(3)
RADIUS, DT, STEP_COST, MAX_STEPS = 0.1, 0.005, 0.001, 200
MAX_GAIN, MAX_TURN, BRAKING = 0.5, math.pi / 2, 0.1


class MovingEnv(gym.Env):
    """The reward is the distance gained, plus 1 for stopping on the target. Leaving the field or timing out pays -1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        fastest = MAX_GAIN * (MAX_STEPS + 1)
        reach = 1 + fastest * DT  # The last step may leave the field.
        low = [-reach, -reach, 0, -1, -1, -1, -1, 0, 0, 0]
        high = [reach, reach, fastest, 1, 1, 1, 1, math.sqrt(2) * (reach + 1), 1, (MAX_STEPS + 1) / MAX_STEPS]
        self.observation_space = spaces.Box(np.array(low, np.float32), np.array(high, np.float32))
        parameters = spaces.Box(np.array([0, -1], np.float32), np.array([1, 1], np.float32))
        self.action_space = spaces.Tuple([spaces.Discrete(3), parameters])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.target = self.np_random.uniform(RADIUS - 1, 1 - RADIUS, 2).tolist()
        self.x, self.y = self.np_random.uniform(-1, 1, 2).tolist()
        self.heading, self.speed, self.steps = self.np_random.uniform(0, math.tau), 0.0, 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        kind, (gain, turn), before = int(action[0]), map(float, action[1]), self._distance()
        if kind == ACCELERATE:
            self.speed += MAX_GAIN * min(max(gain, 0.0), 1.0)
        elif kind == TURN:
            self.heading = (self.heading + MAX_TURN * min(max(turn, -1.0), 1.0)) % math.tau
        else:
            self.speed = max(self.speed - BRAKING, 0.0)
        self.x += DT * self.speed * math.cos(self.heading)
        self.y += DT * self.speed * math.sin(self.heading)
        self.steps += 1

        distance = self._distance()
        stopped = distance < RADIUS and self.speed == 0
        lost = not stopped and (max(abs(self.x), abs(self.y)) > 1 or self.steps > MAX_STEPS)
        reward = -1.0 if lost else before - distance - STEP_COST + stopped
        info = {SUMMARY: {"success_rate": stopped}} if stopped or lost else {}
        return self._observe(), reward, stopped or lost, False, info

    def _distance(self) -> float:
        return math.dist((self.x, self.y), self.target)

    def _observe(self) -> np.ndarray:
        distance, facing = self._distance(), (math.cos(self.heading), math.sin(self.heading))
        values = [self.x, self.y, self.speed, *facing, *self.target, distance, distance <= RADIUS]
        return np.array([*values, self.steps / MAX_STEPS], np.float32)

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        scale = 200
        image = np.full((2 * scale, 2 * scale, 3), drawing.PAPER, np.uint8)
        nose = (self.x + 0.05 * math.cos(self.heading), self.y + 0.05 * math.sin(self.heading))
        shapes = [
            (self.target, RADIUS, drawing.GOAL),
            ((self.x, self.y), 0.04, drawing.PLAYER),
            (nose, 0.02, drawing.INK),
        ]
        for (x, y), radius, colour in shapes:
            drawing.disc(image, scale * (1 + x), scale * (1 - y), scale * radius, colour)
        return image
