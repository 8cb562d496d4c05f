"""What every algorithm must get right, on environments whose answers are known."""

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ALGORITHMS, fit, learned_value, saved, small
from probes import Breaks, Constant, Match, Target, actions_of

from lit_rl import A2C, DDPG, DQN, REINFORCE, load_policy
from lit_rl.errors import ConfigError, NotFiniteError

BOX = spaces.Box(-1.0, 1.0, (2,))
OBSERVATIONS = {
    "box": (BOX, [np.float32([-1, 1]), np.float32([1, 1])]),
    "float64_scalar": (spaces.Box(-1, 1, (), np.float64), [np.array(-1.0), np.array(1.0)]),
    "image": (spaces.Box(0, 255, (3, 3, 1), np.uint8), [np.full((3, 3, 1), v, np.uint8) for v in (0, 255)]),
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi_discrete": (spaces.MultiDiscrete([2, 3], start=[1, -1]), [np.array([1, -1]), np.array([1, 1])]),
    "multi_binary": (spaces.MultiBinary([2, 1]), [np.int8([[0], [1]]), np.int8([[1], [0]])]),
    "nested": (
        spaces.Dict(z=BOX, a=spaces.Tuple([spaces.MultiBinary(1), spaces.Dict(cue=spaces.Discrete(2))])),
        [{"z": np.float32([0, 0]), "a": (np.int8([1]), {"cue": cue})} for cue in (0, 1)],
    ),
}


def picks(policy, pair):
    sides = []
    for obs in pair:
        policy.reset()
        action = policy(obs)
        assert policy.action_space.contains(action)
        sides.append(int(np.sum(action) > 0))
    return sides


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("settings", [{}, {"num_envs": 3, "frame_stack": 2, "normalize_observations": True}])
def test_learns_from_every_kind_of_observation(algorithm, kind, settings):
    space, pair = OBSERVATIONS[kind]
    model = small(algorithm, lambda: Match(space, pair, actions_of(algorithm)), learning_rate=0.005, **settings)
    policy = load_policy(saved(fit(model)))
    assert picks(policy, pair) == [0, 1]
    assert policy.observation_space == space


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_learns_in_subprocesses_exactly_as_in_process(algorithm):
    space, pair = OBSERVATIONS["nested"]
    states = []
    for subprocesses in (False, True):
        L.seed_everything(1)
        model = small(
            algorithm, lambda: Match(space, pair, actions_of(algorithm)), num_envs=2, subprocesses=subprocesses
        )
        states.append(fit(model).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert not torch.multiprocessing.active_children()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_value_looks_past_a_time_limit(algorithm):
    settings = {"lr_schedule": "linear", "learning_rate": 0.02, "total_steps": 3_000, "gamma": 0.9}
    settings |= {"tau": 0.1} if algorithm in (DQN, DDPG) else {}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm), length=5, terminate=False), **settings))
    assert learned_value(model, [0.0]) == pytest.approx(10, abs=0.3)  # under 4 if the limit were terminal


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_resets_are_not_taken_for_experience(algorithm):
    Constant.calls = 0
    settings = {"num_envs": 4, "gamma": 0.5, "total_steps": 1_000, "learning_rate": 0.01}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm)), **settings))
    assert learned_value(model, [0.0]) == pytest.approx(1, abs=0.05)
    assert model.env_steps == Constant.calls == model.reporter.episodes.count == 1_000


@pytest.mark.parametrize("algorithm", [DQN, REINFORCE, A2C])
def test_discrete_actions_may_start_anywhere(algorithm):
    model = fit(small(algorithm, lambda: Target(spaces.Discrete(3, start=-5), best=-4), learning_rate=0.01))
    assert load_policy(saved(model))([0.0]) == -4


@pytest.mark.parametrize("algorithm", [DDPG, REINFORCE, A2C])
@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Box(np.float32([0, -0.01]), np.float32([100, 0.03])), [70, 0.0]),
        (spaces.Box(2, 4, (), np.float64), 2.5),
        (spaces.Box(-3, 1, (2, 1)), [[0.0], [-2.0]]),
    ],
)
def test_continuous_actions_follow_the_space(algorithm, space, best):
    settings = {"total_steps": 3_000, "num_envs": 3, "learning_rate": 0.005, "lr_schedule": "linear"}
    model = fit(small(algorithm, lambda: Target(space, best), hidden_sizes=[32, 32], **settings))
    action = load_policy(saved(model))([0.0])
    assert space.contains(action)
    assert (np.abs(action - best) < 0.1 * (space.high - space.low)).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_observation_statistics_are_saved_with_the_policy(algorithm):
    space, pair = spaces.Box(0, 2000, (1,)), [np.float32([999]), np.float32([1001])]
    model = small(algorithm, lambda: Match(space, pair, actions_of(algorithm)), normalize_observations=True)
    policy = load_policy(saved(fit(model)))
    assert picks(policy, pair * 50) == [0, 1] * 50
    torch.testing.assert_close(policy.module.preprocess.state_dict(), model.preprocess.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reward_normalisation_removes_the_scale_but_not_from_reports(algorithm):
    models = []
    for scale in (1, 1024):
        L.seed_everything(0)
        wrapper = lambda env, scale=scale: gym.wrappers.TransformReward(env, lambda reward: scale * reward)  # noqa: E731
        models.append(fit(small(algorithm, wrappers=[wrapper], normalize_rewards=True)))
    torch.testing.assert_close(*(dict(model.named_parameters()) for model in models), rtol=0, atol=1e-4)
    assert models[1].reporter.episodes.return_mean == pytest.approx(1024 * models[0].reporter.episodes.return_mean)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_seed_fixes_the_run_and_evaluation_leaves_it_alone(algorithm):
    def run(seed, **settings):
        L.seed_everything(seed)
        return torch.cat([p.flatten() for p in fit(small(algorithm, **settings)).parameters()])

    assert torch.equal(run(7), run(7, eval_episodes=1, eval_interval=130))
    assert not torch.equal(run(7), run(8))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_nan_from_the_environment_stops_the_run(algorithm, what):
    with pytest.raises(NotFiniteError, match=f"{what} that is NaN or infinite at its step 50"):
        fit(small(algorithm, lambda: Breaks(what, actions_of(algorithm))))


@pytest.mark.parametrize(
    ("algorithm", "space", "advice"),
    [
        (DQN, BOX, "Use DDPG"),
        (DDPG, spaces.Discrete(2), "Use DQN"),
        (DDPG, spaces.Box(-np.inf, np.inf, (1,)), "finite bounds"),
        (DDPG, spaces.Box(0, np.inf, (1,)), "finite bounds"),
        (DDPG, spaces.Box(0, 5, (1,), np.int64), "wrapper"),
        (REINFORCE, spaces.Text(3), "wrapper"),
    ],
)
def test_a_wrong_action_space_is_refused_with_advice(algorithm, space, advice):
    with pytest.raises(ConfigError, match=f"{algorithm.__name__} needs .*{advice}"):
        algorithm(lambda: Constant(space))


def test_an_unsupported_part_of_an_observation_is_named():
    with pytest.raises(ConfigError, match=r"observation\['mission'\] is a Text space"):
        DQN(lambda: Match(spaces.Dict(image=BOX, mission=spaces.Text(5)), []))
