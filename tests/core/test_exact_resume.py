"""A run that is stopped and resumed ends with the very weights of one that never stopped."""

import itertools
import random
import time
from types import SimpleNamespace

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from helpers import ALGORITHMS, REPLAY, Rows, fit, saved, small
from probes import Breaks, Constant, Gated
from resuming import NEW_EPISODES, assert_identical, broken_and_whole

from lit_rl import A2C, DDPG, DQN, PPO, REINFORCE, TD3
from lit_rl.callbacks import RunCheckpoints
from lit_rl.data import restorers
from lit_rl.utils.errors import ConfigError

EVERYTHING = {"normalize_observations": True, "normalize_rewards": True, "lr_schedule": "linear", "frame_stack": 2}
EVERYTHING |= {"num_envs": 3, "observe_action": True, "env_kwargs": {"max_episode_steps": 7}, "eval_episodes": 1}


@pytest.mark.parametrize(
    ("algorithm", "compile"), [*((each, False) for each in ALGORITHMS), (DQN, "auto"), (TD3, "auto"), (A2C, "auto")]
)
def test_every_algorithm_with_everything_turned_on(algorithm, compile, caplog):
    settings = EVERYTHING | {"total_steps": 180, "compile": compile, "eval_interval": 90}
    if algorithm in REPLAY:
        settings |= {"prioritized_replay": True, "n_steps": 2, "buffer_size": 50, "batch_size": 8, "train_freq": 2}
        settings |= {"noise": "ou"} if issubclass(algorithm, DDPG) else {"target_update_interval": 20}
    else:
        settings |= {"recurrent": not compile, "lstm_size": 4, "ent_coef": 0.1}
        settings |= {"n_steps": 4, "ent_coef_final": 0.0} if issubclass(algorithm, A2C) else {"episodes_per_update": 2}
        settings |= {"sequence_length": 3, "clip_range_final": 0.0} if algorithm is PPO else {}
    stops = [66] if compile else [9, 66, 90, 129]  # Tracing takes longer than these runs do.
    assert_identical(*broken_and_whole(lambda: small(algorithm, **settings), stops))
    assert NEW_EPISODES not in caplog.text


@pytest.mark.parametrize(("algorithm", "settings"), [(PPO, {}), (DQN, {"train_freq": 8, "gradient_steps": 4})])
def test_stopped_between_two_minibatches_of_a_round(algorithm, settings):
    make = lambda: small(algorithm, total_steps=80, **settings)  # noqa: E731
    L.seed_everything(1)
    whole, _ = fit(make()), L.seed_everything(1)
    first = fit(make(), max_steps=5)
    assert first.dataset.ready()
    path = saved(first)
    assert_identical(fit(make(), ckpt_path=path), whole)


class GlobalNoise(Constant):
    def __init__(self):
        super().__init__(length=6)

    def observe(self):
        return np.float32([np.random.uniform(-0.5, 0.5) + random.uniform(-0.5, 0.5)])


class OwnGenerator(Constant):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.games, self.length = [SimpleNamespace(rng=np.random.RandomState(seed))], 5 + seed % 3
        return super().reset()

    def observe(self):
        return np.float32([self.games[0].rng.rand()])


class GivenGenerators(Constant):
    """Draws from its arguments, which it keeps out of sight, also as it is built. Its `info` has a timing."""

    def __init__(self, numpy, python, pytorch):
        super().__init__(length=int(numpy.integers(4, 9)))
        self.observe = lambda: np.float32([numpy.random() * python.random() * torch.rand(1, generator=pytorch).item()])

    def info(self):
        return {"step": self.t, "elapsed": time.perf_counter()}


GENERATORS = {"numpy": np.random.default_rng(0), "python": random.Random(0), "pytorch": torch.Generator()}


class Ageing(Constant):
    """Shows how many episodes it has played, which no seed brings back."""

    def __init__(self):
        super().__init__(length=6)
        self.age = np.zeros(1, np.float32)

    def observe(self):
        self.age += (self.t == 0) / 100
        return self.age


class SavesItsAge(Ageing):
    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, state):
        self.age = state["age"].copy()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (DQN, "CartPole-v1", {"subprocesses": True, "num_envs": 2}),
        (DQN, "CartPole-v1", {"train_freq": 5, "gradient_steps": 4}),
        (DQN, Gated, {}),
        (DQN, GlobalNoise, {"eval_episodes": 1}),
        (DQN, GlobalNoise, {"subprocesses": True, "num_envs": 2}),
        (DQN, OwnGenerator, {"num_envs": 2}),
        (DQN, GivenGenerators, {"num_envs": 2, "env_kwargs": GENERATORS, "eval_episodes": 1}),
        (DQN, SavesItsAge, {}),
        (A2C, "CartPole-v1", {"n_steps": "episode", "num_envs": 2}),
        (PPO, "CartPole-v1", {"n_steps": "episode", "num_envs": 2, "target_kl": 1e-4}),
        (A2C, "lit_rl/Wordle-v0", {"env_kwargs": {"vocabulary_size": 20, "retry_lost": 0.5}, "num_envs": 2}),
        (REINFORCE, "lit_rl/Copy-v0", {"num_envs": 2, "baseline": "mean"}),
        (REINFORCE, "lit_rl/Copy-v0", {"wrappers": [gym.Wrapper]}),
    ],
)
def test_other_environments_and_settings(algorithm, env, settings, caplog):
    make = lambda: small(algorithm, env, **{"total_steps": 160, "compile": False} | settings)  # noqa: E731
    assert_identical(*broken_and_whole(make, stops=[2, 70, 100]))
    assert NEW_EPISODES not in caplog.text


@pytest.mark.parametrize("env", [Ageing, lambda: Constant(length=10**9)])
def test_what_cannot_be_restored_starts_a_new_episode_and_says_so_once(env, caplog, monkeypatch):
    monkeypatch.setattr(restorers, "MAX_EPISODE_STEPS", 50)
    model, whole = broken_and_whole(lambda: small(DQN, env, total_steps=160), stops=[70])
    assert caplog.text.count(NEW_EPISODES) == 1
    assert (model.updates, len(model.dataset.buffer)) == (whole.updates, 160)


def test_a_state_that_no_checkpoint_could_hold_is_refused_before_training():
    class Unsaveable(SavesItsAge):
        def state_dict(self):
            return {"socket": object()}

    with pytest.raises(ConfigError, match="state_dict must hold only"):
        DQN(Unsaveable)


def test_a_state_that_becomes_unsaveable_costs_only_the_episodes(caplog):
    class Drifts(SavesItsAge):
        def state_dict(self):
            return super().state_dict() | {"socket": object() if self.age > 0.05 else None}

    model, whole = broken_and_whole(lambda: small(DQN, Drifts, total_steps=100), stops=[70])
    assert model.updates == whole.updates
    assert NEW_EPISODES in caplog.text


@pytest.mark.parametrize("algorithm", [DQN, A2C])
def test_an_environment_that_raised_once_goes_on_exactly(algorithm, caplog):
    def make(fails_at):
        steps = itertools.count()
        flaky = lambda env: gym.wrappers.TransformReward(env, lambda r: r / (next(steps) != fails_at))  # noqa: E731
        return small(algorithm, wrappers=[flaky], num_envs=2, total_steps=200)

    L.seed_everything(1)
    whole, _ = fit(make(-1)), L.seed_everything(1)
    with pytest.raises(ZeroDivisionError):
        fit(make(101), callbacks=[RunCheckpoints("run")], enable_checkpointing=True)
    assert_identical(fit(make(-1), ckpt_path="run/checkpoints/last.ckpt"), whole)
    assert NEW_EPISODES not in caplog.text


def test_a_step_that_always_fails_does_not_trap_the_run(caplog):
    make = lambda total: small(DQN, lambda: Breaks("raise", length=10**9), total_steps=total)  # noqa: E731
    with pytest.raises(RuntimeError, match="crashed"):
        fit(make(60), callbacks=[RunCheckpoints("run")], enable_checkpointing=True)
    assert fit(make(60), ckpt_path="run/checkpoints/last.ckpt").env_steps == 60
    assert NEW_EPISODES in caplog.text


@pytest.mark.parametrize("wrappers", [[], [gym.Wrapper]])
@pytest.mark.parametrize("strategy", [{}, {"strategy": "hogwild", "devices": 2}])
def test_the_curriculums_level_is_logged_and_comes_back(wrappers, strategy):
    logger, settings = Rows(), {"env": "lit_rl/Copy-v0", "wrappers": wrappers, "eval_episodes": 1}
    path = saved(fit(small(REINFORCE, env_kwargs={"level": 7}, total_steps=50, **settings)))
    fit(small(REINFORCE, **settings), ckpt_path=path, logger=logger, **strategy)
    assert (set(logger.column("episode/level")), set(logger.column("eval/level"))) == ({7}, {30})
