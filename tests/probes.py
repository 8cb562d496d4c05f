"""Tiny environments whose right answers are known."""

import copy
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn

UNIT = spaces.Box(-1.0, 1.0, (1,))
HYBRID = spaces.Tuple([spaces.Discrete(2), UNIT])


def takes(algorithm, space):
    return any(kind.fits(space) for kind in algorithm.action_kinds)


def actions_of(algorithm):
    """The simplest space that an algorithm takes."""
    return next(space for space in (spaces.Discrete(2), UNIT, HYBRID) if takes(algorithm, space))


def option(action):
    return action[0] if isinstance(action, tuple) else action


class Constant(gym.Env):
    """Shows 0 and pays 1, for `length` steps. Insists on legal actions, and counts the steps of all its copies."""

    calls = 0
    legal = None  # the action mask

    def __init__(self, action_space=None, length=1, terminate=True, delay=0.0):
        self.observation_space, self.action_space = UNIT, action_space or spaces.Discrete(2)
        self.length, self.terminate, self.delay = length, terminate, delay

    def observe(self):
        return np.zeros(1, np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {} if self.legal is None else {"action_mask": np.int8(self.legal)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action if isinstance(action, tuple | dict) else np.asarray(action)), action
        assert self.legal is None or self.legal[option(action)]
        Constant.calls += 1
        if self.delay:
            time.sleep(self.delay)
        reward = self.reward(action)
        self.t += 1
        over = self.t >= self.length
        return self.observe(), reward, over and self.terminate, over and not self.terminate, self.info()


class Target(Constant):
    """Pays more the nearer the action is to `best`, measured in widths of the space."""

    def __init__(self, action_space, best):
        super().__init__(action_space)
        self.best = np.array(best)

    def reward(self, action):
        space = self.action_space
        width = space.high - space.low if isinstance(space, spaces.Box) else 1
        return -float(np.sum(np.square((action - self.best) / width)))


class Match(Constant):
    """Shows one of two observations. The best action on the first is 0 or -0.5, and on the second 1 or 0.5."""

    def __init__(self, observation_space, pair, action_space=None):
        super().__init__(action_space)
        self.observation_space, self.pair = observation_space, pair

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return copy.deepcopy(self.pair[self.side])

    def reward(self, action):
        if isinstance(self.action_space, spaces.Box):
            return -((float(action[0]) - (self.side - 0.5)) ** 2)
        return float(option(action) == self.side)


class Counter(Constant):
    """Shows [episode, step] in an array that it reuses. Episodes have random lengths, and end either way."""

    def __init__(self, longest=5, action_space=None):
        super().__init__(action_space)
        self.observation_space = spaces.Box(0, 10**6, (2,), np.int32)
        self.longest, self.array = longest, np.zeros(2, np.int32)

    def observe(self):
        if self.t == 0:
            self.array[0] = self.np_random.integers(10**6)
            self.length = self.np_random.integers(1, self.longest + 1)
            self.terminate = bool(self.np_random.integers(2))
        self.array[1] = self.t
        return self.array

    def reward(self, action):
        return self.t + 1


class Breaks(Constant):
    """Goes wrong at its 50th step."""

    def __init__(self, how, action_space=None, length=7):
        super().__init__(action_space, length)
        self.how, self.steps = how, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 50:
            if self.how == "raise":
                raise RuntimeError("the simulator crashed")
            obs, reward = (obs + np.inf, reward) if self.how == "observation" else (obs, np.nan)
        return obs, reward, *rest


class Recall(Constant):
    """Shows a cue, then nothing for three steps, and then pays for the action that matches the cue.

    With `masked`, there is a third action, which is never legal.
    """

    def __init__(self, masked=False):
        super().__init__(spaces.Discrete(2 + masked), length=4)
        self.legal = [1, 1, 0] if masked else None

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return np.float32([2 * self.cue - 1 if self.t == 0 else 0])

    def reward(self, action):
        return float(self.t == 3 and action == self.cue)


class Gated(Constant):
    """A leads to B, where action 0 pays 1, and action 1 pays 10 but is legal only in episodes that start in B."""

    def observe(self):
        if self.t == 0:
            self.length = int(self.np_random.integers(1, 3))
        self.legal = [0, 0] if self.t == self.length else [1, self.length == 1 or self.t == 0]
        return np.float32([self.t == self.length - 1])

    def reward(self, action):
        return 0.0 if self.t < self.length - 1 else 10.0 if option(action) else 1.0


class Ladder(gym.Env):
    """Achieves (episode, step), and wants (-1, -1). A goal pays 1, a step costs 0.25, and some episodes crash."""

    observation_space = spaces.Dict({name: spaces.Box(-1, 1e6, (2,)) for name in ("achieved_goal", "desired_goal")})

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(2)

    def observe(self):
        return {"achieved_goal": np.float32([self.episode, self.t]), "desired_goal": np.float32([-1, -1])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(10**5)), 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over, crashes = self.t == 1 + self.episode % 6, self.episode % 4 == 0
        return self.observe(), -0.25, over and crashes, over and not crashes, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1).astype(float)

    compute_terminated = compute_reward


class NormedEncoder(nn.Sequential):
    def __init__(self, observation_space, width=8, last=nn.Dropout):
        super().__init__(nn.Linear(spaces.flatdim(observation_space), width), nn.BatchNorm1d(width), last())


gym.register("Constant-v0", Constant)
