"""The bundled tasks, against traces that were worked out from their rules."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import lit_rl  # noqa: F401

TAPES = ["Copy", "RepeatCopy", "DuplicatedInput", "Reverse"]
LEFT, RIGHT = 0, 1


def make(name, seed=0, **kwargs):
    env = gym.make(f"lit_rl/{name}-v0", **kwargs).unwrapped
    env.reset(seed=seed)
    return env


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [*((name, {}) for name in [*TAPES, "Platform", "Moving", "Catch"]), ("Catch", {"continuous": True})],
)
def test_passes_gymnasiums_checks_stays_in_its_space_and_renders(name, kwargs):
    check_env(make(name, **kwargs))
    env = make(name, render_mode="ansi" if name in TAPES else "rgb_array", **kwargs)
    env.action_space.seed(0)
    pictures = set()
    for step in range(500):
        obs, _, over, _, _ = env.step(env.action_space.sample())
        assert obs in env.observation_space
        if step < 20:
            pictures.add(np.asarray(env.render()).tobytes())
        if over:
            env.reset()
    assert len(pictures) > 3


def lay(name, tape, target_length):
    env = make(name)
    task = env.task
    task.tape[:], task.length[:], task.target_length[:] = task.rules.base, len(tape), target_length
    task.tape[0, : len(tape)] = tape
    return env


def play(env, actions):
    """An action is a move, and a symbol to write or None."""
    steps = [env.step((move, int(symbol is not None), symbol or 0)) for move, symbol in actions]
    assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
    return [step[0] for step in steps], [step[1] for step in steps]


@pytest.mark.parametrize(
    ("name", "tape", "target"),
    [
        ("Copy", [3, 0, 4], [3, 0, 4]),
        ("RepeatCopy", [3, 0, 4], [3, 0, 4, 4, 0, 3, 3, 0, 4]),
        ("DuplicatedInput", [3, 3, 0, 0], [3, 0]),
        ("Reverse", [1, 0, 0], [0, 0, 1]),
    ],
)
def test_each_right_symbol_pays_one(name, tape, target):
    _, rewards = play(lay(name, tape, len(target)), [(RIGHT, symbol) for symbol in target])
    assert rewards == [1] * len(target)


def test_the_head_sees_blanks_off_the_tape_and_a_wrong_symbol_ends_it():
    actions = [(LEFT, None), (LEFT, None), (RIGHT, 3), (RIGHT, None), (RIGHT, None), (RIGHT, 1)]
    assert play(lay("Copy", [3, 0], 2), actions) == ([5, 5, 5, 3, 0, 5], [0, 0, 1, 0, 0, -0.5])


@pytest.mark.parametrize(("waits", "last_reward"), [(6, 1), (7, -1)])
def test_the_clock_allows_both_lengths_and_four_more(waits, last_reward):
    _, rewards = play(lay("Copy", [3, 0], 2), [(RIGHT, 3), *[(RIGHT, None)] * waits, (RIGHT, 0)])
    assert rewards[-1] == last_reward


def solve(env):
    task = env.task
    target = task.tape[0, task.rules.source(np.arange(task.target_length[0]), task.length[0])]
    total = sum(play(env, [(RIGHT, symbol) for symbol in target])[1])
    env.reset()
    return total


@pytest.mark.parametrize(
    ("name", "level", "window", "threshold", "last_returns"),
    [
        ("Copy", 2, 10, 25, {30, 31, 32}),
        ("RepeatCopy", 2, 50, 75, {90, 93, 96}),
        ("DuplicatedInput", 2, 10, 9, {15, 16}),
        ("Reverse", 1, 50, 25, {30, 31, 32}),
    ],
)
def test_promotion_takes_a_window_of_perfect_episodes_in_a_row(name, level, window, threshold, last_returns):
    env = make(name)
    assert (env.spec.reward_threshold, gym.spec(env.spec.id).max_episode_steps) == (threshold, 200)
    for _ in range(window - 1):
        solve(env)
    while not env.step((LEFT, 0, 0))[2]:  # one failure
        pass
    env.reset()
    levels = [solve(env) and env.task.level for _ in range(2 * window)]
    assert levels == [level] * (window - 1) + [level + 1] * window + [level + 2]
    env.set_evaluation(0, 1)
    env.reset()
    assert {solve(env) for _ in range(window + 10)} == last_returns


def test_episodes_that_run_side_by_side_earn_one_promotion_at_a_time():
    envs = gym.make_vec("lit_rl/Copy-v0", 128)
    obs, _ = envs.reset(seed=0)
    for _ in range(40):  # Perfect on tapes of up to 4, which level 2 has and level 4 mostly exceeds.
        obs, *_ = envs.step((np.ones(128, int), np.ones(128, int), (obs + (envs.unwrapped.task.head == 4)) % 5))
    assert 3 <= envs.unwrapped.task.level <= 5


def test_tapes_have_their_lengths_and_duplicates():
    envs = gym.make_vec("lit_rl/DuplicatedInput-v0", 300, level=5)
    envs.reset(seed=0)
    task = envs.unwrapped.task
    assert np.bincount(task.length)[[4, 6]].tolist() == pytest.approx([100, 200], abs=25)  # from 5, 6 and 7
    assert (task.tape[:, 0:32:2] == task.tape[:, 1:32:2]).all()
    assert set(task.tape[:, 0]) == set(range(5))


RUN, HOP, LEAP = range(3)


def jump(env, kind, parameter):
    return env.step((kind, (np.float32([parameter]),) * 3))


def test_platform_follows_the_trace_of_the_original_without_noise():
    trace = [(RUN, 3, 29.59, 20), (HOP, 50, 121.68, 144), (RUN, 30, 189.16, 20), (HOP, 720, 456.84, 144)]
    trace += [(RUN, 3, 486.43, 20), (LEAP, 430, 713.37, 104), (RUN, 3, 742.96, 20), (HOP, 720, 1010.63, 144)]
    env, total = make("Platform", noise=0), 0
    for kind, parameter, x, ticks in [*trace, (RUN, 3, 1035, 19)]:
        (_, took), reward, over, _, _ = jump(env, kind, parameter)
        total += reward
        assert (env.x, took, over) == (pytest.approx(x, abs=0.01), ticks, x == 1035)
    assert total == pytest.approx(1)


@pytest.mark.parametrize(
    ("x", "ground"), [(0, [250, 275, 225, 0]), (500, [275, 50, 235, 475]), (1000, [50, 0, 0, 985])]
)
def test_platform_observation(x, ground):
    env = make("Platform")
    env.x = x
    expected = [(x + 20) / 1055, 0, (730 if x > 475 else 230) / 1035, 0, *np.divide(ground, [275, 275, 235, 1035]), 0]
    assert env._observe(0)[0].tolist() == pytest.approx(expected)


def test_platform_ends_at_an_enemy_or_a_gap_and_random_play_scores_as_in_the_original():
    env = make("Platform", noise=0)
    assert [jump(env, RUN, 30)[2] for _ in range(3)] == [False, False, True]  # closing at about 100 a second from 210
    env.reset()
    assert [jump(env, RUN, 30)[2], jump(env, HOP, 720)[2]] == [False, True]  # 268 on from 67 is in the gap
    assert env.y < 40
    env, total = make("Platform"), 0
    env.action_space.seed(0)
    for _ in range(600):
        while not env.step(env.action_space.sample())[2]:
            pass
        total += env.x / 1035
        env.reset()
    assert total / 600 == pytest.approx(0.16, abs=0.025)


ACCELERATE, TURN, BRAKE = range(3)


def moving(x, heading=0.0):
    env = make("Moving")
    env.x, env.y, env.heading, env.target = x, 0.0, heading, [0.5, 0.0]
    return env


def test_moving_trace():
    env = moving(0.0)
    obs, reward, *_ = env.step((ACCELERATE, [7.0, 1.0]))  # clipped to 1, so the speed is 0.5 and the step 0.0025
    assert obs.tolist() == pytest.approx([0.0025, 0, 0.5, 1, 0, 0.5, 0, 0.4975, 0, 1 / 200])
    assert reward == pytest.approx(0.0025 - 0.001)
    obs, *_ = env.step((TURN, [1.0, -1.0]))
    assert (obs[:5].tolist(), env.heading) == (pytest.approx([0.0025, -0.0025, 0.5, 0, -1]), 1.5 * math.pi)
    assert env.step((BRAKE, [1.0, 1.0]))[0][1:3].tolist() == pytest.approx([-0.0045, 0.4])


def test_moving_ends_on_the_target_off_the_field_or_at_step_201():
    env = moving(0.45)
    assert env.step((ACCELERATE, [0.1, 0]))[2] is False  # on the target, but moving
    assert env.step((BRAKE, [0, 0]))[1:3] == (pytest.approx(0.999), True)
    assert moving(0.999).step((ACCELERATE, [1, 0]))[1:3] == (-1, True)
    env = moving(0.0)
    assert [env.step((BRAKE, [0, 0]))[1:3] for _ in range(201)] == [(-0.001, False)] * 200 + [(-1, True)]


def catch(x, drift, **kwargs):
    env = make("Catch", **kwargs)
    env.ball_x, env.drift = x, drift
    return env


@pytest.mark.parametrize(("action", "kwargs", "reward"), [(0, {}, 1), (1, {}, -1), ([-0.5], {"continuous": True}, 1)])
def test_catch_trace(action, kwargs, reward):
    env = catch(60, 8, **kwargs)
    steps = [env.step(action) for _ in range(9)]
    assert [step[1:3] for step in steps] == [(0, False)] * 8 + [(reward, True)]
    corners = [tuple(np.argwhere(step[0])[0]) for step in steps]  # The paddle starts at 32, and 14 or 0 reaches 12.
    assert corners == list(zip(range(8, 73, 8), [68, 68, 60, 52, 44, 36, 28, 20, 12], strict=True))


def test_every_ball_can_be_caught_but_not_from_one_frame():
    def landing(x, drift):
        env = catch(x, drift)
        frames = [env.step(1)[0] for _ in range(9)]
        return env.ball_x, frames

    for x in range(73):
        for drift in (-12, -10, -8, 8, 10, 12):
            goal, env = landing(x, drift)[0] - 4, catch(x, drift)
            pushes = (0 if step == 0 else np.sign(int((goal - env.paddle_x) / 4)) for step in range(9))
            assert [env.step(1 + push)[1] for push in pushes][-1] == 1  # though the first frame shows no direction
    (left, frames), (right, others) = landing(36, 12), landing(36, -12)
    assert np.array_equal(frames[5], others[5])
    assert abs(left - right) > 16 + 8 + 2 * 3 * 4  # too far apart for the paddle to keep both in reach
