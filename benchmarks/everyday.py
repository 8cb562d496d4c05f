"""Tasks as people write them: in raw units, with no registered time limit, and each with a rule of thumb to beat.

Each has one control. It is continuous, or with `levels` a choice among that many evenly spaced values.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np


class Everyday(gym.Env[Any, Any], ABC):
    """An episode lasts `length` steps, and the control lies within `bounds`."""

    length: ClassVar[int]
    bounds: ClassVar[tuple[float, float]]

    def __init__(self, levels: int | None = None) -> None:
        self.values = None if levels is None else np.linspace(*self.bounds, levels)
        self.action_space = gym.spaces.Discrete(levels) if levels else gym.spaces.Box(*self.bounds, (1,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return np.array(self.observe(), np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = self.advance(float(action[0] if self.values is None else self.values[action]))
        self.t += 1
        return np.array(self.observe(), np.float32), reward, False, self.t >= self.length, {}

    def rule_of_thumb(self, obs: np.ndarray) -> Any:
        control = np.clip(self.rule(*obs.tolist()), *self.bounds)
        return np.array([control], np.float32) if self.values is None else int(np.abs(self.values - control).argmin())

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def observe(self) -> list[float]: ...

    @abstractmethod
    def advance(self, control: float) -> float:
        """Apply the control for one step, and return the reward."""

    @abstractmethod
    def rule(self, *obs: Any) -> float: ...


class Stock(Everyday):
    """Order goods that arrive in three days. Demand peaks at the weekend, and what is not in stock is not sold."""

    length, bounds = 90, (0.0, 400.0)
    demand = (90, 90, 100, 110, 150, 200, 100)

    def begin(self) -> None:
        self.stock, self.coming = float(self.np_random.uniform(100, 400)), [120.0, 120.0]

    def observe(self) -> list[float]:
        return [self.stock, *self.coming, self.t % 7]

    def advance(self, control: float) -> float:
        sold = min(self.stock, self.np_random.poisson(self.demand[self.t % 7]))
        left = self.stock - sold
        self.stock, self.coming = min(left + self.coming[0], 2_000), [self.coming[1], control]
        return 9 * sold - 5 * control - 0.4 * left

    def rule(self, *obs: float) -> float:
        """Order up to four days of mean demand, and a margin."""
        return 520 - sum(obs[:3])


class Battery(Everyday):
    """Charge or discharge 4,000 kWh for a week, against hourly prices near 100 from a table."""

    length, bounds = 168, (-1_000.0, 1_000.0)
    _hours = np.arange(24 * 365)
    _noise = np.convolve(np.random.default_rng(0).normal(0, 4, len(_hours)), 0.8 ** np.arange(24), "same")
    prices = 100 + 20 * np.sin(2 * np.pi * (_hours - 12) / 24) + _noise

    def begin(self) -> None:
        self.start, self.charge = 24 * int(self.np_random.integers(357)), 2_000.0

    def observe(self) -> list[float]:
        return [self.charge, self.prices[self.start + self.t], self.t % 24]

    def advance(self, control: float) -> float:
        stored = min(max(control, -self.charge), 4_000 - self.charge)
        self.charge += stored
        bought = stored / 0.97 if stored > 0 else stored * 0.97
        return -bought * self.prices[self.start + self.t] / 1_000

    def rule(self, *obs: float) -> float:
        return 1_000 if obs[1] < 88 else -1_000 if obs[1] > 112 else 0


class Queue(Everyday):
    """Staff a help desk hour by hour. An agent costs 25 and closes about six tickets. A ticket left costs 4."""

    length, bounds = 96, (0.0, 24.0)

    def begin(self) -> None:
        self.waiting = int(self.np_random.integers(60))

    def forecast(self) -> float:
        return 55 - 40 * math.cos(2 * math.pi * self.t / 24)

    def observe(self) -> list[float]:
        return [self.waiting, self.forecast(), self.t % 24]

    def advance(self, control: float) -> float:
        change = self.np_random.poisson(self.forecast()) - self.np_random.poisson(6 * round(control))
        self.waiting = min(max(self.waiting + change, 0), 500)
        return -25.0 * round(control) - 4.0 * self.waiting

    def rule(self, *obs: float) -> float:
        return (obs[0] + obs[1]) / 6


class Furnace(Everyday):
    """Hold a furnace at a set point in kelvin that jumps now and then, with a heater that is slow to warm up."""

    length, bounds = 200, (0.0, 50_000.0)

    def begin(self) -> None:
        self.kelvin, self.target = self.np_random.uniform(600, 800, 2).tolist()
        self.watts = 25_000.0

    def observe(self) -> list[float]:
        return [self.kelvin, self.target, self.watts]

    def advance(self, control: float) -> float:
        self.watts += 0.3 * (control - self.watts)
        self.kelvin += (self.watts - 60 * (self.kelvin - 293)) / 2_000 + self.np_random.normal(0, 0.5)
        error = abs(self.kelvin - self.target)
        if self.np_random.random() < 0.015:
            self.target = self.np_random.uniform(600, 800)
        return -error

    def rule(self, *obs: float) -> float:
        """The power that holds the set point, and more in proportion to the error."""
        return 60 * (obs[1] - 293) + 400 * (obs[1] - obs[0])


class Dose(Everyday):
    """Keep a drug's concentration near 2e-6 in patients who clear it at different, known rates."""

    length, bounds = 48, (0.0, 2e-6)

    def begin(self) -> None:
        self.gut = self.blood = 0.0
        self.clearance = self.np_random.uniform(0.1, 0.4)

    def observe(self) -> list[float]:
        return [self.blood, self.gut, self.clearance]

    def advance(self, control: float) -> float:
        self.gut = (self.gut + control * self.np_random.uniform(0.8, 1.2)) / 2
        self.blood += self.gut - self.clearance * self.blood
        return -abs(self.blood - 2e-6)

    def rule(self, *obs: float) -> float:
        return 2e-6 * obs[2] + 0.5 * (2e-6 - obs[0] - obs[1])


class Seats(Everyday):
    """Price 300 seats day by day. Late buyers pay more, and seats that are left on the day are worth nothing."""

    length, bounds = 30, (50.0, 450.0)

    def begin(self) -> None:
        self.seats = 300

    def observe(self) -> list[float]:
        return [self.seats, self.length - self.t]

    def advance(self, control: float) -> float:
        sold = min(self.seats, self.np_random.poisson(100 * math.exp(-control / (50 + 2 * self.t))))
        self.seats -= sold
        return sold * control

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, _, departed, info = super().step(action)
        return obs, reward, departed, False, info

    def rule(self, *obs: float) -> float:
        """The price at which the seats would sell evenly over the days that are left."""
        return (110 - 2 * obs[1]) * math.log(100 * obs[1] / max(obs[0], 1))


class Reservoir(Everyday):
    """Release water week by week. A town needs 2 million cubic metres, and floods and shortages both cost."""

    length, bounds = 104, (0.0, 8e6)

    def begin(self) -> None:
        self.volume = self.np_random.uniform(1e7, 3e7)

    def observe(self) -> list[float]:
        return [self.volume, self.t % 52]

    def advance(self, control: float) -> float:
        released = min(control, self.volume)
        inflow = self.np_random.gamma(4, 0.75e6 * (1 + 0.8 * math.sin(2 * math.pi * self.t / 52)))
        spilled = max(self.volume + inflow - released - 4e7, 0)
        self.volume += inflow - released - spilled
        return 0.01 * released - 0.1 * max(2e6 - released, 0) - 0.05 * spilled

    def rule(self, *obs: float) -> float:
        return 2e6 + max(obs[0] - 2.8e7, 0) / 2
