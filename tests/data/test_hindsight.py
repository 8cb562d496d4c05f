"""Hindsight replay: which goals it picks, what they are paid, and what it learns."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, fit, in_turn, small
from probes import Ladder, actions_of
from resuming import NEW_EPISODES, assert_identical, broken_and_whole

from lit_rl import DDPG, DQN, SAC, TD3, evaluate
from lit_rl.data.hindsight import STRATEGIES
from lit_rl.utils.errors import ConfigError


@pytest.mark.parametrize(
    ("strategy", "form"), [*in_turn(STRATEGIES, ["single", "batched", "subprocesses"]), ("future", "batched")]
)
def test_goals_come_from_the_same_episode_and_are_paid_and_terminate_by_the_environments_rules(strategy, form):
    env = ladders if form == "batched" else Ladder
    settings = {
        "num_envs": 3,
        "buffer_size": 60,
        "batch_size": 50,
        "gamma": 0.5,
        "frame_stack": 2,
        "learning_starts": 30,
    }
    model = small(DQN, env, her=True, goal_selection_strategy=strategy, subprocesses=form == "subprocesses", **settings)
    offsets, lengths_left = set(), set()
    for _, batch in zip(range(150), model.dataset, strict=False):
        (episode, t), (goal_episode, goal_t) = (leaf[:40, -1].numpy().T for leaf in batch.next_obs)
        length, reached = 1 + episode % 6, t == goal_t
        assert (goal_episode == episode).all()
        assert (batch.obs[1] == batch.next_obs[1]).all()
        assert (batch.obs[1][40:] == -1).all()  # A fifth keep their own goal.
        assert batch.reward.tolist() == [*(reached - 0.25), *[-0.25] * 10]
        assert (batch.discount[:40] == 0).tolist() == (reached | ((t == length) & (episode % 4 == 0))).tolist()
        offsets |= set(goal_t - t)
        lengths_left |= set((length - goal_t)[np.isin(episode, model.envs.running.obs[0][:, -1, 0], invert=True)])
    model.envs.close()
    assert offsets == set(range(-5 if strategy == "episode" else 0, 6))
    assert (lengths_left == {0}) == (strategy == "final")


def ladders(num_envs):
    envs = gym.vector.SyncVectorEnv([Ladder] * num_envs)
    envs.compute_reward = envs.compute_terminated = envs.envs[0].compute_reward
    return envs


def test_dqn_flips_bits_at_its_defaults(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    env = "sparse_tasks:BitFlipping"
    model = fit(DQN(env, env_kwargs={"bits": 8}, her=True, total_steps=4_000, eval_episodes=0))
    assert evaluate(model, env, 50, env_kwargs={"bits": 8})["success_rate"] >= 0.9


def test_a_constant_goal_is_normalised_like_the_achieved_ones():
    model = fit(small(DQN, Ladder, her=True, normalize_observations="auto", total_steps=40))
    achieved, desired = (each.normalizer.scale for each in model.preprocess.converters)
    assert achieved.tolist() == desired.tolist()
    assert desired.all()


@pytest.mark.parametrize(("algorithm", "strategy"), in_turn([DQN, DDPG, TD3, SAC], STRATEGIES))
def test_a_resume_is_exact(algorithm, strategy, caplog):
    settings = {"num_envs": 2, "total_steps": 100, "buffer_size": 40, "batch_size": 8, "normalize_observations": "auto"}
    settings |= {"her": True, "goal_selection_strategy": strategy}
    assert_identical(
        *broken_and_whole(lambda: small(algorithm, lambda: Ladder(actions_of(algorithm)), **settings), [62])
    )
    assert NEW_EPISODES not in caplog.text


class OneAtATime(Ladder):
    def compute_reward(self, achieved, desired, info):
        return float((achieved == desired).all())


class TerminatesOneAtATime(Ladder):
    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())


def halved(env):
    return gym.wrappers.TransformObservation(env, lambda obs: {key: obs[key] / 2 for key in obs}, None)


class MovingGoal(Ladder):
    """It shows, as its next goal, the one that it has just achieved."""

    def observe(self):
        return dict.fromkeys(("achieved_goal", "desired_goal"), super().observe()["achieved_goal"])


def test_a_goal_that_was_never_paid_for_is_not_subtracted():
    model = small(DQN, MovingGoal, her=True, batch_size=50, learning_starts=30)
    assert set(next(iter(model.dataset)).reward[:40].tolist()) == {0, 1}


class NeedsInfo(Ladder):
    def compute_reward(self, achieved, desired, info):
        return info["distance"]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "achieved_goal and desired_goal"),
        (Ladder, {"n_steps": 3}, "n_steps must be 1"),
        (Ladder, {"prioritized_replay": True}, "prioritized_replay"),
        (Ladder, {"normalize_rewards": True}, "normalize_rewards"),
        (Ladder, {"wrappers": [lambda env: gym.wrappers.ClipReward(env, 0, 1)]}, "wrapper changes the rewards"),
        (OneAtATime, {}, "a value for each"),
        (TerminatesOneAtATime, {}, "compute_terminated must give a value for each"),
        (Ladder, {"wrappers": [halved]}, "or the goals"),
        (NeedsInfo, {}, "nothing from info"),
    ],
)
def test_what_cannot_be_right_is_refused(env, settings, message):
    with pytest.raises(ConfigError, match=message):
        fit(small(DQN, env, her=True, total_steps=40, **settings))
