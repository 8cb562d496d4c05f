"""Platform (Masson, Ranchod and Konidaris 2016): run, hop and leap over enemies and gaps."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.envs.hooks import SUMMARY
from lit_rl.tasks import drawing

RUN, HOP, LEAP = range(3)
LARGEST_PARAMETER = (30.0, 720.0, 430.0)
LIFT = {HOP: 35.0, LEAP: 25.0}

# Positions are those of lower left corners.
PLATFORMS = ((0.0, 250.0), (475.0, 750.0), (985.0, 1035.0))
GROUND, GOAL = 40.0, 1035.0
WIDTH, HEIGHT = 20.0, 30.0  # of the player and of an enemy
ENEMY_SPEED, GRAVITY, DT, RUN_TICKS, JITTER = 30.0, 9.8, 0.05, 20, 0.025


class PlatformEnv(gym.Env):
    """A step's reward is the fraction of the distance to the goal that it covers.

    Args:
        noise: A factor on all the noise in the motion.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, noise: float = 1.0) -> None:
        self.render_mode, self.noise = render_mode, noise
        self.observation_space = spaces.Tuple([spaces.Box(0.0, 1.0, (9,)), spaces.Discrete(200)])
        parameters = spaces.Tuple([spaces.Box(0.0, largest, (1,)) for largest in LARGEST_PARAMETER])
        self.action_space = spaces.Tuple([spaces.Discrete(3), parameters])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.x, self.y, self.vx, self.vy = 0.0, GROUND, 0.0, 0.0
        self.enemy_x = [right - WIDTH for _, right in PLATFORMS[:2]]
        self.enemy_vx = [-ENEMY_SPEED, -ENEMY_SPEED]
        self.trail: list[tuple[float, float]] = []
        return self._observe(0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        kind = int(action[0])
        parameter = min(max(np.asarray(action[1][kind]).item(), 0.0), LARGEST_PARAMETER[kind])
        before, ticks, over, standing, draws = self.x, 0, False, self._standing(), self._draws()
        while not over and (ticks < RUN_TICKS if kind == RUN else ticks == 0 or not standing):
            self._accelerate(kind, parameter, standing, draws)
            over = self._move(next(draws))
            ticks, standing = ticks + 1, self._standing()
            if self.render_mode is not None:
                self.trail.append((self.x, self.y))
        info = {SUMMARY: {"success_rate": self.x >= GOAL}} if over else {}
        return self._observe(ticks), (self.x - before) / GOAL, over, False, info

    def _draws(self) -> Iterator[float]:
        while True:
            yield from (self.noise * self.np_random.standard_normal(64)).tolist()

    def _standing(self) -> bool:
        return self.y == GROUND and any(left - WIDTH <= self.x <= right for left, right in PLATFORMS)

    def _accelerate(self, kind: int, parameter: float, standing: bool, draws: Iterator[float]) -> None:
        if not standing:
            ax, ay = 0.0, -GRAVITY * DT
        elif kind == RUN:
            ax, ay = parameter, 0.0
        else:
            flight = 2 * LIFT[kind] / GRAVITY + 1
            ax = min(max(parameter / flight - self.vx - abs(next(draws)), -30.0), 30.0)
            ay = LIFT[kind] - abs(next(draws))
        # The limits of 200 on vertical speed are left out: no jump comes near them, and a fall ends the episode.
        self.vx = min(max(self.vx + ax - JITTER * abs(next(draws)), 0.0), 70.0 if standing else 100.0)
        self.vy += ay

    def _move(self, draw: float) -> bool:
        """Advance the physics by one tick. Returns whether the episode is over."""
        enemy = self._enemy()
        x, y = min(self.x + self.vx * DT, GOAL), self.y + self.vy * DT
        self.vx *= 0.99

        left, right = PLATFORMS[enemy]
        at, speed = self.enemy_x[enemy], self.enemy_vx[enemy]
        speed = (speed if left < at < right - WIDTH else -speed) + JITTER * draw
        speed = self.enemy_vx[enemy] = min(max(speed, -ENEMY_SPEED), ENEMY_SPEED)
        self.enemy_x[enemy] = min(max(at + speed * DT, left), right - WIDTH)

        for left, right in PLATFORMS if -HEIGHT < y < GROUND else ():
            if left - WIDTH < x < right:
                side = left - WIDTH if x < left else right if x > right - WIDTH else None
                if side is not None and abs(side - x) < GROUND - y:
                    x = side
                else:
                    y, self.vy = GROUND, 0.0
                self.vx = 0.0
        self.x, self.y = x, y
        return y < GROUND or x >= GOAL or (y < GROUND + HEIGHT and any(abs(x - at) < WIDTH for at in self.enemy_x))

    def _enemy(self) -> int:
        return int(self.x > PLATFORMS[1][0])

    def _observe(self, ticks: int) -> tuple[np.ndarray, np.int64]:
        enemy, index = self._enemy(), sum(self.x >= left for left, _ in PLATFORMS[1:])
        (left, right), (next_left, next_right) = (*PLATFORMS, (GOAL, GOAL))[index : index + 2]
        player = [(self.x + WIDTH) / (GOAL + WIDTH), self.vx / 100]
        foe = [self.enemy_x[enemy] / GOAL, (self.enemy_vx[enemy] + ENEMY_SPEED) / (2 * ENEMY_SPEED)]
        ground = [(right - left) / 275, (next_right - next_left) / 275, (next_left - right) / 235, left / GOAL, 0.0]
        return np.array([*player, *foe, *ground], np.float32), np.int64(ticks)

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        image = np.full((160, int(GOAL + WIDTH) + 1, 3), drawing.PAPER, np.uint8)
        floor = len(image)
        for left, right in PLATFORMS:
            drawing.rectangle(image, left, floor - GROUND, right - left, GROUND, drawing.INK)
        for x, y in self.trail[::4]:
            drawing.rectangle(image, x + WIDTH / 2 - 1, floor - y - HEIGHT / 2, 2, 2, drawing.PLAYER)
        for x in self.enemy_x:
            drawing.rectangle(image, x, floor - GROUND - HEIGHT, WIDTH, HEIGHT, drawing.DANGER)
        drawing.rectangle(image, self.x, floor - self.y - HEIGHT, WIDTH, HEIGHT, drawing.PLAYER)
        return image
