"""A model's `forward`, `trainer.predict`, `Policy` and `evaluate`."""

import json
import math
import sys
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ALGORITHMS, fit, lit_rl, quiet_trainer, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from probes import UNIT, Constant, Counter, Recall
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_rl import (
    A2C,
    DDPG,
    DQN,
    PDQN,
    PPO,
    REINFORCE,
    SAC,
    TD3,
    ConfigError,
    HybridDDPG,
    Policy,
    evaluate,
    load_policy,
)
from lit_rl.envs.spaces.nesting import part_at, walk
from lit_rl.utils.seeds import get_globals

NESTED = spaces.Dict(a=UNIT, b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2,))]))


class Sampled(Constant):
    def __init__(self, observation_space=UNIT, action_space=None, legal=None):
        super().__init__(action_space, length=3)
        self.observation_space, self.legal = observation_space, legal

    def observe(self):
        return self.observation_space.sample()


class Shop(Constant):
    """Pays the number in a file."""

    def __init__(self, years, bonus=None):
        super().__init__()
        self.pay = float(Path(years).read_text()) + sum((bonus or {}).values())

    def reward(self, action):
        return self.pay + self.np_random.random() / 10


def randomized(model):
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def linear(layer, weight, bias):
    layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def assert_rows(batch, actions, space):
    for path, _ in walk(space):
        np.testing.assert_allclose(part_at(batch, path), [part_at(each, path) for each in actions], atol=1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_batch_gives_the_actions_of_its_observations(algorithm):
    model = randomized(small(algorithm, compile=False))
    policy, observations = Policy(model), samples(model.observation_space, 5)
    observations = [each.clip(-1, 1) for each in observations]
    actions, array = [policy(each) for each in observations], np.array(observations)
    for form in (observations, array, array.tolist(), torch.tensor(array), list(torch.tensor(array).double())):
        assert_rows(model(form), actions, model.action_space)
    assert_rows(policy.batch(array), actions, model.action_space)
    assert np.isfinite(policy.values(observations[0])).all()


@pytest.mark.parametrize("space", [NESTED, NESTED["b"], spaces.Tuple([spaces.Discrete(4)] * 3), spaces.Discrete(5)])
def test_nested_observations_and_masks_in_every_form(space):
    model = randomized(small(DQN, lambda: Sampled(space, spaces.Discrete(9), [1] * 9), compile=False))
    observations, masks = samples(space, 3), [[int(at % 3 != row) for at in range(9)] for row in range(3)]
    actions = list(map(Policy(model), observations, masks))
    assert model(observations, masks).tolist() == actions
    assert model(next(iter(DataLoader(observations, 3))), torch.tensor(masks)).tolist() == actions
    loader = DataLoader(list(zip(observations, masks, strict=True)), batch_size=2)
    assert torch.cat(quiet_trainer().predict(model, loader)).tolist() == actions
    with pytest.raises(ConfigError, match="trained with action masks"):
        model(observations)
    with pytest.raises(ConfigError, match=r"one length, but have \[3.* 2\]"):
        model(observations, masks[:2])


@pytest.mark.parametrize("precision", [32, 64])
def test_predict_on_a_fitted_model_and_from_a_checkpoint(precision):
    settings = {"total_steps": 24, "normalize_observations": True}
    path = saved(model := fit(small(SAC, **settings), precision=precision))
    observations = np.array(samples(model.observation_space, 3))
    actions = list(map(load_policy(path), observations))
    for data in (observations, observations.tolist(), TensorDataset(torch.tensor(observations))):
        loader = DataLoader(data, batch_size=3)  # Three lists of three numbers are collated into their transpose.
        assert_rows(model.trainer.predict(model, loader)[0], actions, model.action_space)
    (batch,) = quiet_trainer(precision=precision).predict(small(SAC, **settings), loader, ckpt_path=path)
    assert_rows(batch, actions, model.action_space)


def test_a_batch_of_frame_stacks():
    model = randomized(small(DDPG, lambda: Sampled(UNIT, UNIT), frame_stack=2, compile=False, hidden_sizes=[]))
    policy = Policy(model)
    assert_rows(model([[[0.1], [0.1]], [[0.1], [0.5]]]), [policy([0.1]), policy([0.5])], UNIT)
    with pytest.raises(ConfigError, match=r"stacks of .* \[batch, 2, 1\], but has the shape \[2, 1\]"):
        model([[0.1], [0.5]])


@pytest.mark.parametrize(
    ("settings", "observations", "message"),
    [
        ({}, np.zeros(4), r"shape \[batch, 4\], but has the shape \[4\]"),
        ({}, np.zeros((4, 3)), r"shape \[batch, 4\], but has the shape \[4, 3\]"),
        ({}, np.full((1, 4), np.nan), "finite"),
        ({}, {"a": 1}, "must hold"),
        ({"env": "FrozenLake-v1"}, [3, 16], r"members of Discrete\(16\)"),
        ({"env": "FrozenLake-v1"}, 3, "For a single observation"),
        ({"recurrent": True}, np.zeros((1, 4)), "the episode so far"),
        ({"observe_action": True}, np.zeros((1, 4)), "the episode so far"),
    ],
)
def test_a_bad_batch_is_refused(settings, observations, message):
    with pytest.raises(ConfigError, match=message):
        small(A2C, **settings)(observations)


@pytest.mark.parametrize("algorithm", [PPO, REINFORCE, HybridDDPG])
def test_probabilities_and_draws(algorithm):
    space = spaces.Tuple([spaces.Discrete(3), UNIT])
    model = small(algorithm, lambda: Sampled(UNIT, space, [1, 1, 1]), hidden_sizes=[], compile=False)
    linear((model.actor if algorithm is HybridDDPG else model.net.policy).output, [[0.0]] * 4, [0, math.log(3), 5, 0])
    policy, mask = Policy(model), [1, 1, 0]
    assert policy.probabilities([0.0], mask).tolist() == pytest.approx([0.25, 0.75, 0])
    options, _ = policy.batch(np.zeros((2_000, 1)), [mask] * 2_000, deterministic=False)
    assert np.bincount(options) / 2_000 == pytest.approx([0.25, 0.75], abs=0.03)
    draws = []
    for seed in (1, 1, 2):
        policy.reset(seed)
        draws.append([policy([0.0], mask, deterministic=False)[0] for _ in range(20)])
    assert draws[0] == draws[1] != draws[2]


def test_probabilities_of_several_choices_are_laid_out_as_a_mask():
    model = small(PPO, lambda: Sampled(UNIT, spaces.MultiDiscrete([2, 4])))
    assert Policy(model).probabilities([0.0]).tolist() == pytest.approx([0.5] * 2 + [0.25] * 4, abs=0.01)


def test_values():
    model = small(DQN, lambda: Sampled(UNIT, spaces.Discrete(3), [1, 1, 1]), hidden_sizes=[], normalize_rewards=True)
    linear(model.q.output, [[2.0], [4.0], [0.0]], [1.0, 0.0, 9.0])
    model.reward_normalizer.set_moments((1, np.array(0.0), np.array(100.0)))  # so that one unit is a reward of 10
    assert Policy(model).values([0.25], [1, 1, 0]).tolist() == pytest.approx([15, 10, -math.inf])
    for algorithm in (A2C, REINFORCE):
        linear((model := small(algorithm, Constant, hidden_sizes=[])).net.value, [[2.0]], [1.0])
        assert Policy(model).values([0.25]) == 1.5
    for algorithm, expected in ((TD3, 3), (SAC, 2)):  # TD3's first critic, and the lower of SAC's
        model = small(algorithm, lambda: Constant(UNIT), hidden_sizes=[])
        for critic, bias in zip(model.critic, (2.5, 1.5), strict=True):
            linear(critic.output, [[2.0, 0.0]], [bias])
        assert Policy(model).values([0.25]) == expected
    policy = Policy(small(PDQN))
    assert policy.values(policy.observation_space.sample()).shape == (3,)


def test_looking_at_an_observation_does_not_advance_the_episode():
    model = randomized(small(PPO, Recall, recurrent=True, frame_stack=2, observe_action=True, compile=False))
    curious, plain = Policy(model), Policy(model)
    for observation in ([1.0], [0.0]):
        curious.values(observation)
        assert curious.probabilities(observation).argmax() == curious(observation) == plain(observation)
    assert curious.values([0.0]) == plain.values([0.0]) != Policy(model).values([0.0])


@pytest.mark.parametrize(
    ("algorithm", "settings", "ask", "message"),
    [
        (DQN, {}, lambda policy, obs: policy(obs, deterministic=False), "DQN gives no random actions"),
        (DQN, {}, Policy.probabilities, "DQN gives no action probabilities"),
        (SAC, {}, Policy.probabilities, "Continuous actions"),
        (REINFORCE, {"baseline": "mean"}, Policy.values, "learned baseline"),
    ],
)
def test_what_an_algorithm_lacks_is_refused(algorithm, settings, ask, message):
    policy = Policy(small(algorithm, **settings))
    with pytest.raises(ConfigError, match=message):
        ask(policy, policy.observation_space.sample())


class Dropping(DQN):
    def make_body(self, inputs):
        return nn.Sequential(nn.Linear(inputs, 32), nn.BatchNorm1d(32).eval(), nn.Dropout()), 32


def test_a_live_model_acts_in_evaluation_mode_and_keeps_its_own():
    model = randomized(small(Dropping))
    modes, observations = [part.training for part in model.modules()], np.random.normal(size=(30, 4))
    actions, batch = list(map(Policy(model), observations)), model(observations).tolist()
    assert [part.training for part in model.modules()] == modes
    assert actions == batch == model.eval()(observations).tolist()


def test_a_policy_in_a_callback_leaves_the_run_as_it_was():
    def use(trainer, model, *_):
        policy, obs = Policy(model), np.ones(4, np.float32)
        policy(obs), policy(obs, deterministic=False), policy.values(obs), policy.batch([obs], deterministic=False)
        evaluate(policy, "CartPole-v1", episodes=1)

    ends = []
    for callback in (LambdaCallback(on_train_epoch_end=use), LambdaCallback()):
        L.seed_everything(0, verbose=False)
        model = small(A2C, total_steps=30, eval_interval=10, normalize_observations=True, compile="auto")
        ends.append((fit(model, callbacks=[callback]).state_dict(), get_globals()["torch"], np.random.random()))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_loaded_policy_follows_changes_to_its_module():
    policy = load_policy(saved(fit(small(DQN, Constant, total_steps=10, compile="auto"))))
    policy([0.0])
    for best in (0, 1):
        linear(policy.module.q.output, [[0.0] * 16] * 2, [0.5, float(best)])
        assert policy([0.0]) == best


def test_evaluate_the_command_and_trainer_test_agree(capsys):
    model = fit(small(A2C, num_envs=2, total_steps=8, test_episodes=5, frame_stack=2, observe_action=True))
    policy = load_policy(path := saved(randomized(model)))
    assert lit_rl("evaluate", path, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert evaluate(policy, "CartPole-v1", episodes=5, num_envs=2) == printed
    assert model.trainer.test(model, verbose=False)[0]["test/return"] == printed["return_mean"]


def test_a_function_plays_the_same_episodes_as_a_policy_in_every_form_of_environment():
    policy = Policy(small(DQN, Counter, compile=False))
    result = evaluate(policy, Counter, episodes=9)
    assert result == evaluate(lambda obs: 0, Counter(), episodes=9) == evaluate(lambda obs: 1, "probes:Counter", 9)
    assert result != evaluate(lambda obs: 0, Counter, episodes=9, seed=1)
    assert evaluate(lambda obs: 0, Constant, episodes=2, env_kwargs={"length": 9}, eval_max_steps=4) == {
        "episodes": 2,
        "episodes_cut": 2,
        "return_mean": 4,
        "return_std": 0,
        "length_mean": 4,
    }


def test_a_function_gets_raw_observations_masks_and_resets():
    class Remember:
        def reset(self):
            self.cue = None

        def __call__(self, observation, mask):
            assert mask.tolist() == [True, True, False]
            self.cue = int(observation[0] > 0) if self.cue is None else self.cue
            return self.cue

    assert evaluate(Remember(), lambda: Recall(masked=True), episodes=20, num_envs=3)["return_mean"] == 1
    space = spaces.Dict(how=UNIT, what=spaces.Discrete(3, start=-1))
    echo = lambda obs: {"how": obs["a"], "what": obs["b"][0]}  # noqa: E731
    assert evaluate(echo, lambda: Sampled(NESTED, space), episodes=2)["return_mean"] == 3


def test_the_closing_message_of_a_run_on_a_lambda_can_be_run(capsys):
    fit(small(DQN, lambda: Constant(length=3), total_steps=9, eval_episodes=1), enable_checkpointing=True)
    command = capsys.readouterr().err.partition("To evaluate it: ")[2]
    assert eval(command, {"lit_rl": sys.modules["lit_rl"], "env": Constant(length=2)})["return_mean"] == 2


def test_evaluate_leaves_an_environment_open_and_refuses_what_does_not_fit():
    env = gym.make("CartPole-v1")
    env.close = pytest.fail
    assert evaluate(lambda obs: 0, env, episodes=1)["length_mean"] < 20
    assert env.unwrapped.state is not None  # It has played this environment, and not a copy.
    with pytest.raises(ConfigError, match=r"gave 2, which is not in Discrete\(2\)"):
        evaluate(lambda obs: 2, env)
    with pytest.raises(ConfigError, match="not the one that the policy was trained on"):
        evaluate(small(DQN, Constant), env)
    with pytest.raises(ConfigError, match="use load_policy"):
        evaluate("runs/a", env)


def test_the_command_plays_the_test_data_without_the_training_data(capsys):
    for pay, years in enumerate(("train", "validation", "test", "later")):
        Path(years).write_text(str(pay))
    kwargs = {"eval_env_kwargs": {"years": "validation"}, "test_env_kwargs": {"years": "test"}}
    env_kwargs = {"years": "train", "bonus": {"a": 10, "b": 0}}
    path = saved(fit(small(DQN, "test_policy:Shop", total_steps=10, env_kwargs=env_kwargs, **kwargs)))
    Path("train").unlink(), Path("validation").unlink()
    for options, pay in (([], 12), (["--env_kwargs.years", "later", "--env_kwargs.bonus.b=1e2"], 113)):
        assert lit_rl("evaluate", path, "--episodes", 2, *options) == 0
        assert f"return {pay}.0" in (text := capsys.readouterr().out)
    assert "(mean ± standard deviation) over 2 episodes" in text
