"""A run that is going nowhere says so once, with the likely cause. A healthy one prints nothing."""

import numpy as np
import pytest
from helpers import fit, small
from lightning.pytorch.callbacks import LambdaCallback
from probes import UNIT, Constant, Counter, Match

from lit_rl import A2C

SIDES = np.float32([[-1], [1]])


class Noise(Match):
    def reward(self, action):
        return self.np_random.random()


class Blind(Noise):
    def observe(self):
        return SIDES[0]


class Endless(Noise):
    def step(self, action):
        self.length = 10**9
        return super().step(action)


class Bandit(Constant):
    def reward(self, action):
        return float(action)


class Survival(Counter):
    def reward(self, action):
        return 1.0


class Mastered(Survival):
    """Its first episode is short, and all others last as long as they can."""

    def reset(self, **kwargs):
        self.length = 3 if hasattr(self, "t") else 2
        return super().reset(**kwargs)


def said(env, caplog, **trainer_kwargs):
    fit(small(A2C, env, num_envs=25, total_steps=5_000, learning_rate=1e-3, compile=False), **trainer_kwargs)
    return [each.message for each in caplog.records if each.name == "lit_rl"]


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: Endless(UNIT, SIDES), "No episode has ended"),
        (lambda: Constant(length=5), "Every reward is 1"),
        (lambda: Blind(UNIT, SIDES), "never change"),
    ],
)
def test_the_cause_is_named_once(env, cause, caplog):
    (message,) = said(env, caplog)
    assert cause in message


def test_actions_at_their_bounds_are_named(caplog):
    saturate = LambdaCallback(on_train_start=lambda _, model: model.net.policy.output.bias.data.fill_(-9))
    (message,) = said(lambda: Noise(UNIT, SIDES, UNIT), caplog, callbacks=[saturate])
    assert "bounds" in message


@pytest.mark.parametrize("env", [Bandit, Survival, Mastered, lambda: Match(UNIT, SIDES)])
def test_a_healthy_run_says_nothing(env, caplog):
    assert said(env, caplog) == []
