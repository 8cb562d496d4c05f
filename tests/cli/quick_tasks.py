"""Environments of one step, whose scores are known."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym


class Pays(gym.Env):
    """Pays `reward`, and `noise` times a normal number that depends only on the seed."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, reward=0.0, noise=0.0, data="train", nan_above=None, **unused):
        self.reward, self.noise, self.data, self.nan_above = reward, noise, data, nan_above

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if self.nan_above is not None and self.reward > self.nan_above:
            return 0, float("nan"), True, False, {}
        assert self.data != "test"
        return 0, self.reward + self.noise * self.np_random.normal(), True, False, {}


class Troubled(Pays):
    """While there is a file named after the run's seed, it does what that says at its twentieth step."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps >= 20 and (file := Path(f"trouble-{os.environ['PL_GLOBAL_SEED']}")).exists():
            Path(f"pid-{os.getpid()}").touch()
            if (trouble := file.read_text()) == "raise":
                raise RuntimeError("The simulator broke.")
            os.kill(os.getpid(), signal.SIGKILL) if trouble == "die" else time.sleep(0.1)
        return super().step(action)


def options(env="Pays", steps=10, **env_kwargs):
    args = f"--model REINFORCE --model.env quick_tasks:{env} --model.total_steps {steps} --model.compile false".split()
    args += ["--model.eval_episodes", 1, "--model.hidden_sizes", "[2]", "--trainer.logger", "false"]
    return args + [f"--model.env_kwargs.{name}={value}" for name, value in env_kwargs.items()]


def wait_for_trouble(count):
    """The ids of that many processes, once they are in trouble."""
    deadline = time.monotonic() + 60
    while len(files := list(Path().glob("pid-*"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return [int(file.name[4:]) for file in files]
