"""A game's own score is what is reported, and evaluation cuts only the episodes that it must."""

import json
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit, TransformReward
from helpers import Rows, fit, lit_rl, saved, small

from lit_rl import A2C, Policy
from lit_rl.callbacks import RunCheckpoints
from lit_rl.core import evaluation
from lit_rl.deploy.playback import Playback

SEED = np.random.SeedSequence(0)


class Game(gym.Env):
    """Each step pays 10, and every fourth costs a life. By default a game has three lives, and so scores 120."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, length=12, truncates=False, random=False):
        self.length, self.truncates, self.random = length, truncates, random

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.end = 0, self.length + self.random * int(self.np_random.integers(20))
        return 0, {}

    def step(self, action):
        self.steps += 1
        over = self.steps == self.end
        return 0, 10.0, over and not self.truncates, over and self.truncates, {}


class LifeLoss(gym.Wrapper):
    """Ends an episode at each lost life, and resets the game only once it is over."""

    over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.over else (0, {})

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return obs, reward, terminated or self.unwrapped.steps % 4 == 0, truncated, info


class Reporting(gym.Wrapper):
    """Puts a game's score in its last `info`."""

    def reset(self, **kwargs):
        self.rewards = []
        return self.env.reset(**kwargs)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(reward)
        report = {"episode": {"r": sum(self.rewards), "l": len(self.rewards)}} if terminated or truncated else {}
        return obs, reward, terminated, truncated, info | report


class Monitor(Reporting):
    """With the name and the list of rewards of Stable-Baselines3's."""


def arcade(recorder=RecordEpisodeStatistics, **settings):
    return ClipReward(LifeLoss(recorder(Game(**settings))), -1, 1)


def tiny(env, **settings):
    return small(A2C, env, **{"total_steps": 48, "compile": False, "eval_episodes": 3} | settings)


def evaluated(model):
    with closing(model.eval_envs) as evaluator:
        result = evaluator.play(3, SEED).summary()
    return result["return_mean"], result["length_mean"], result["episodes_cut"]


@pytest.mark.parametrize(("recorder", "subprocesses"), [(RecordEpisodeStatistics, True), (Monitor, False)])
def test_the_game_is_the_episode(recorder, subprocesses):
    model = tiny(lambda: arcade(recorder), num_envs=2, subprocesses=subprocesses, eval_interval=24)
    fit(model, logger=(logger := Rows()), callbacks=[RunCheckpoints("run")], enable_checkpointing=True)
    assert logger.column("episode/return") == logger.column("eval/return") == [120, 120]
    assert logger.column("episode/length") == logger.column("eval/length") == [12, 12]
    assert model.reporter.episodes.count == 4
    assert torch.load("run/checkpoints/best.ckpt", weights_only=True)["lit_rl"]["eval_return"] == 120


def test_a_goal_is_a_hundred_whole_games():
    model = tiny(arcade, num_envs=50, total_steps=5_000, stop_at_return=120, eval_episodes=0)
    assert fit(model).env_steps == 100 * 12


def test_a_score_that_only_info_has_counts_from_its_first_report():
    assert evaluated(tiny(lambda: arcade(Reporting))) == (120, 12, 0)
    assert evaluated(tiny(lambda: Reporting(LifeLoss(Game())))) == (40, 4, 0)  # It scores each life.
    model = fit(tiny(lambda: arcade(Reporting), eval_episodes=1, eval_interval=48))
    assert model.reporter.latest["eval/return"] == 120
    assert list(model.reporter.episodes.recent_returns) == [4, 4, 120, 120, 120, 120]


class EndsEveryThirdEarly(gym.Wrapper):
    episodes = 0

    def reset(self, **kwargs):
        self.episodes = 1 if kwargs["seed"] is not None else self.episodes + 1
        return self.env.reset(**kwargs)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or (self.episodes % 3 == 2 and self.unwrapped.steps == 6), truncated, info


class ReportsOnce(Reporting):
    reported = False

    def step(self, action):
        *result, info = super().step(action)
        info, self.reported = {} if self.reported else info, self.reported or bool(info)
        return *result, info


@pytest.mark.parametrize(
    ("env", "returns"),
    [(lambda: EndsEveryThirdEarly(Reporting(Game())), [120, 60, 120] * 2), (lambda: ReportsOnce(Game()), [120] * 5)],
)
def test_an_episode_without_a_score_is_no_lost_life_if_the_game_is_reset(env, returns):
    model = fit(tiny(env, total_steps=60, eval_interval=60))
    assert list(model.reporter.episodes.recent_returns) == returns
    assert model.reporter.latest["eval/return"] == np.mean(returns)


@pytest.mark.parametrize(
    ("env", "score", "length"),
    [
        (arcade, 120, 12),
        (lambda: TransformReward(RecordEpisodeStatistics(Game()), lambda reward: reward / 100), 120, 12),
        (lambda: TimeLimit(ClipReward(RecordEpisodeStatistics(Game()), -1, 1), 5), 50, 5),
        (lambda: TimeLimit(ClipReward(Monitor(Game()), -1, 1), 5), 50, 5),
        (lambda: TimeLimit(arcade(), 3), 120, 12),  # The game goes on after each of these limits.
        (lambda: arcade(lambda game: RecordEpisodeStatistics(game, stats_key="stats")), 120, 12),
        (lambda: Monitor(arcade(Monitor)), 120, 12),
        (lambda: RecordEpisodeStatistics(ClipReward(Game(), -1, 1)), 12, 12),
    ],
)
def test_training_evaluation_and_playback_agree(env, score, length):
    model = tiny(env)
    assert evaluated(model) == (score, length, 0)
    with closing(model.new_collector(1)) as collector:
        collector.reset(SEED)
        episodes = [episode for _ in range(2 * length) for episode in collector.step(np.zeros(1, int)).episodes]
    assert episodes == [{"return": score, "length": length}] * 2
    playback = Playback(Policy(model), env())
    for seed in (0, None):
        assert (len(list(playback.play(seed))), playback.total, playback.cut) == (1 + length, score, False)


def test_each_evaluation_plays_the_same_whole_games():
    with closing(tiny(lambda: arcade(random=True), eval_num_envs=2).eval_envs) as evaluator:
        first = evaluator.play(3, SEED).summary()  # It leaves one of the two in the middle of a game.
        assert first["return_std"] > 0
        assert evaluator.play(3, SEED).summary() == first


def test_a_limit_is_on_the_whole_game(monkeypatch):
    assert evaluated(tiny(arcade, eval_max_steps=10, eval_num_envs=2)) == (100, 10, 3)
    monkeypatch.setattr(evaluation, "LAST_RESORT_STEPS", 21)
    assert evaluated(tiny(lambda: TimeLimit(arcade(length=10**9), 100))) == (210, 21, 3)


@pytest.mark.parametrize("truncates", [False, True])
def test_an_episode_that_ends_at_the_limit_is_not_cut(truncates):
    assert evaluated(tiny(lambda: Game(truncates=truncates), eval_max_steps=12)) == (120, 12, 0)


def test_evaluation_lets_episodes_last_as_long_as_in_training(monkeypatch):
    monkeypatch.setattr(evaluation, "EVAL_MAX_STEPS", 10)
    fit(tiny(Game, total_steps=16, eval_interval=8), logger=(logger := Rows()))
    assert logger.column("eval/length") == [10, 12]  # before and after training's first episode ends


def test_the_commands_take_the_limit(monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "EVAL_MAX_STEPS", 10)
    path = saved(fit(tiny(f"{__name__}:Game", total_steps=16, eval_episodes=0)))
    for option, length, cut in ((["--eval_max_steps", 5], 5, 2), ([], 12, 0)):
        assert lit_rl("evaluate", path, "--json", "--episodes", 2, *option) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["length_mean"], result["episodes_cut"]) == (length, cut)
        assert lit_rl("play", path, "--text", "--episodes", 1, *option) == 0
        assert f"{length} steps, return {10 * length}" + (", cut short" if cut else "\n") in capsys.readouterr().out
