"""The default form of each algorithm: unit-free normalisation, and exploration that persists."""

import shutil
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from helpers import REPLAY, TASKS, fit, lit_rl, saved
from probes import Constant, Gated, NormedEncoder, Target, actions_of
from resuming import assert_identical, broken_and_whole
from stored_checkpoints import FIXTURES

from lit_rl import A2C, DDPG, DQN, PDQN, PPO, REINFORCE, SAC, TD3, DiscreteDDPG, Policy, load_policy
from lit_rl.cli.configs import read_config
from lit_rl.nn.exploration import EpsilonGreedy, pink_noise
from lit_rl.nn.normalizers import CentredRewardNormalizer, DoubleNormalizer, UnitFreeNormalizer


def default(algorithm, env=None, **settings):
    """A model with nothing set but what makes it quick."""
    quick = {"total_steps": 120, "hidden_sizes": [16], "eval_episodes": 0, "compile": False}
    quick |= {"batch_size": 16} if algorithm in REPLAY else {"n_epochs": 2} if algorithm is PPO else {}
    quick |= {"num_envs": 2} if algorithm is A2C else {}
    return algorithm(env or TASKS[algorithm], **quick | settings)


def network_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


class InUnits(gym.Wrapper):
    """Also shows an element that is constant at first, and pays nothing for a long time."""

    def __init__(self, env, factor, reward_factor):
        super().__init__(gym.wrappers.TimeLimit(env, 10))
        size = env.observation_space.shape[0] + 1
        self.factor, self.offset = factor ** np.linspace(1, -1, size), 300.0 * (factor != 1)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.reward_factor, self.steps = reward_factor, 0

    def show(self, obs):
        return np.append(self.steps > 30, obs) * self.factor + self.offset

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return self.show(obs), info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        return self.show(obs), float(reward) * self.reward_factor * (self.steps > 25), *rest


@pytest.mark.parametrize("algorithm", [DQN, TD3, SAC, PPO, A2C, REINFORCE])
def test_units_do_not_matter(algorithm):
    def trained(*units):
        L.seed_everything(0, verbose=False)
        model = default(algorithm, lambda: InUnits(gym.make(TASKS[algorithm]), *units))
        before = network_weights(model)
        return network_weights(fit(model)) - before

    plain = trained(1, 1)
    for units in [(1e6, 1e-6), (1e-6, 1e6)]:
        assert (trained(*units) - plain).norm() < 0.02 * plain.norm()


@pytest.mark.parametrize(("kind", "offset"), [(UnitFreeNormalizer, 0.0), (DoubleNormalizer, 1e3)])
def test_observations_are_standardised_and_a_constant_element_is_0(kind, offset):
    normalizer, seen = kind((2,)), np.array([[1e-9, 0.1], [3e-9, 0.1]]) + offset
    normalizer.observe(seen)
    obs = np.array([[4e-9, 0.1], [1.0, 5.0]]) + offset
    result = normalizer(torch.from_numpy(obs), torch.float32)
    np.testing.assert_allclose(result, [[2, 0], [10, 0]], rtol=1e-3)  # (4 - 2) / 1, and the clip
    np.testing.assert_array_equal(normalizer.on_array(obs), result)


def test_statistics_lag_by_at_most_a_sixteenth():
    normalizer = UnitFreeNormalizer((1,))
    for step in range(1, 5_000):
        normalizer.observe(np.float32([[step]]))
        assert step - min(step / 16, 128) <= normalizer.count <= step
    assert normalizer.mean == pytest.approx((normalizer.count + 1) / 2)


def test_rewards_are_centred_on_the_value_that_leaves_no_mean_td_error():
    normalizer = CentredRewardNormalizer(2, 0.5)
    reward, discount = np.float32([1, 5]), np.float32([0.5, 0])
    normalizer.observe(reward, discount, np.array([1]))
    # The offset is (1 + 5) / (0.5 + 1) = 4. That leaves 1 - 4 / 2 = -1 and 5 - 4 = 1, whose spread is 1.
    assert (normalizer.offset, normalizer.std) == (4, 1)
    assert normalizer.normalize(reward, discount).tolist() == [-1, 1]


def test_a_rare_reward_is_not_clipped():
    normalizer, discount = CentredRewardNormalizer(10_000, 0.99), np.full(10_000, 0.99, np.float32)
    normalizer.observe(reward := np.float32([7] + [0] * 9_999), discount, np.zeros(0, int))
    assert normalizer.normalize(reward, discount)[0] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("algorithm", [DQN, DDPG, PPO])
@pytest.mark.parametrize("terminate", [False, True])
def test_values_come_back_in_the_environments_units(algorithm, terminate):
    class Chain(Constant):
        def observe(self):
            return np.float32([self.t % 2])

        def reward(self, action):
            return [1_000.0, 4_000.0][self.t]

    settings = {"gamma": 0.5, "total_steps": 1_000, "learning_rate": 0.02, "compile": "auto"}
    settings |= {"n_epochs": 20} if algorithm is PPO else {}
    policy = Policy(fit(default(algorithm, lambda: Chain(actions_of(algorithm), 2, terminate), **settings)))
    # With termination 1,000 + 4,000 / 2. Without, v = 3,000 + v / 4.
    assert np.max(policy.values([0.0])) == pytest.approx(3_000 if terminate else 4_000, rel=0.02)


@pytest.mark.parametrize(
    ("space", "settings", "normalized"),
    [
        (gym.spaces.Box(0, 500, (2,), np.int32), {}, True),
        (gym.spaces.Box(0, 500, (2,), np.int32), {"encoder": NormedEncoder}, False),
        (gym.spaces.Box(0, 500, (2,)), {"encoder": NormedEncoder}, True),
        (gym.spaces.Box(0, 255, (4, 4), np.uint8), {}, False),
        (gym.spaces.Box(0, 1, (3, 4, 4)), {}, False),
        (gym.spaces.MultiBinary(2), {}, False),
    ],
)
def test_which_observations_are_normalised(space, settings, normalized):
    model = default(
        DQN, lambda: gym.wrappers.TransformObservation(Constant(), lambda _: space.sample(), space), **settings
    )
    assert (model.preprocess.converters[0].normalizer is not None) == normalized


def test_clip_rewards_applies_to_the_environments_own_rewards():
    model = default(DQN, lambda: Constant(), clip_rewards=0.5)
    assert set(next(iter(model.dataset)).reward.tolist()) == {0.5}


@pytest.mark.parametrize("persistence", [1, 16])
def test_epsilon_is_the_share_of_random_actions(persistence):
    rng = np.random.default_rng(0)
    explorer = EpsilonGreedy(lambda _, rows: rng.integers(1, 10**9, len(rows)), persistence)
    actions = np.array([explorer.perturb(np.zeros(20, int), (), 0.3, rng) for _ in range(2_000)])
    holds = np.unique(actions[actions > 0], return_counts=True)[1]
    assert (actions > 0).mean() == pytest.approx(0.3, abs=0.02)
    assert holds.max() == persistence
    assert (holds >= 4).mean() == pytest.approx(1 / 4 * (persistence > 1), abs=0.02)


@pytest.mark.parametrize("algorithm", [DQN, DiscreteDDPG, PDQN])
def test_a_held_action_is_dropped_when_it_becomes_illegal(algorithm):
    class Alternating(Gated):
        def observe(self):
            self.legal = [1, self.t % 2]
            return np.zeros(1, np.float32)

    model = default(algorithm, lambda: Alternating(actions_of(algorithm), 50), num_envs=2, exploration_final_eps=0.9)
    assert fit(model).env_steps == 120  # The environment insists on legal actions.


@pytest.mark.parametrize(("cut_returns", "expected"), [(True, [1.75, 1.5, 1, 1.5, 1]), (False, [1.75] * 3 + [1.5, 1])])
def test_a_return_ends_ahead_of_a_random_action(cut_returns, expected):
    settings = {"n_steps": 3, "gamma": 0.5, "normalize_rewards": False, "learning_starts": 0}
    model = default(DQN, lambda: Constant(actions_of(DQN), 50), cut_returns=cut_returns, **settings)
    explores = iter([False, False, False, True, False])
    model.exploration.perturb = lambda action, *_: np.bitwise_xor(action, next(explores), out=action)
    while model.env_steps < 5:
        model.dataset.act()
    assert model.dataset.sampler.reader.read(np.arange(5)).reward.tolist() == expected


def test_the_warm_up_holds_actions_at_first_and_is_then_uniform():
    model = default(SAC, total_steps=1_000, learning_starts=800, num_envs=2, exploration_persistence=4)
    while model.env_steps < 800:
        model.dataset.act()
    held, uniform = model.dataset.buffer.action[:800].reshape(2, 200, 2)
    assert (np.diff(held, axis=0) == 0).mean() == pytest.approx(3 / 4, abs=0.08)
    assert np.diff(uniform, axis=0).all()
    assert np.abs(uniform).mean() == pytest.approx(0.5, abs=0.05)


def test_pink_noise_has_unit_variance_and_the_correlations_of_its_terms():
    noise, rng = pink_noise((5_000, 2), 4), np.random.default_rng(0)
    first, second, third = (noise.sample(rng) for _ in range(3))
    # Its three terms survive a step with the chances 0, 1/2 and 3/4.
    expected = [1, (1 / 2 + 3 / 4) / 3, (1 / 4 + 9 / 16) / 3]
    assert [(first * each).mean() for each in (first, second, third)] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_the_best_continuous_action_is_found_in_any_units(algorithm):
    def env():
        return gym.wrappers.TransformReward(Target(gym.spaces.Box(0, 10, (1,)), [7.0]), lambda r: 1e-6 * (r + 50))

    model = fit(default(algorithm, env, total_steps=600, hidden_sizes=[64, 64], compile="auto"))
    assert Policy(model)([0.0]) == pytest.approx([7], abs=0.5)


@pytest.mark.parametrize("algorithm", [DQN, TD3, SAC, PDQN, PPO, REINFORCE])
def test_a_resume_is_exact(algorithm):
    settings = {"num_envs": 2, "env_kwargs": {"max_episode_steps": 9}, "total_steps": 140}
    assert_identical(*broken_and_whole(lambda: default(algorithm, **settings), [8, 102]))


@pytest.mark.parametrize("algorithm", [DQN, SAC, PPO])
def test_traced_training_matches_eager_and_the_saved_policy_acts_alike(algorithm):
    def trained(compile):
        L.seed_everything(0, verbose=False)
        return fit(default(algorithm, lambda: InUnits(gym.make(TASKS[algorithm]), 1e3, 1), compile=compile))

    model = trained(True)
    torch.testing.assert_close(network_weights(model), network_weights(trained(False)), atol=1e-3, rtol=1e-3)
    obs = InUnits(gym.make(TASKS[algorithm]), 1e3, 1).reset(seed=0)[0]
    np.testing.assert_array_equal(load_policy(saved(model)).values(obs), Policy(model).values(obs))


def test_runs_of_the_first_release_keep_their_settings(monkeypatch):
    model = DQN.load_from_checkpoint(FIXTURES / "format2/DQN.ckpt")
    assert (model.persistence, model.n_steps, model.double_q, model.lr_schedule) == (1, 1, False, "constant")

    for algorithm, name, value in [(PPO, "n_steps", 2_048), (SAC, "learning_starts", 1_000)]:
        stored = torch.load(FIXTURES / f"format2/{algorithm.__name__}.ckpt")
        stored["hyper_parameters"] |= {name: None, "total_steps": 100_000}
        torch.save(stored, "long.ckpt")
        assert getattr(algorithm.load_from_checkpoint("long.ckpt"), name) == value

    monkeypatch.setenv("WANDB_MODE", "disabled")
    before = read_config(shutil.copytree(FIXTURES / "format2/run", Path("run")) / "config.yaml")
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 340, "--model.compile", "false") == 0
    after = torch.load("run/checkpoints/last.ckpt")["hyper_parameters"]
    expected = before["model"]["init_args"] | {"total_steps": 340, "compile": False, "exploration_persistence": 1}
    expected |= {"cut_returns": False, "target_update_interval": 1}  # a 200th of its first 300 steps
    assert {name: after[name] for name in expected} == expected
