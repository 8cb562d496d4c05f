"""A policy or a resumed run never silently meets other spaces or code, and never drives a live system blind."""

import itertools
import multiprocessing
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import fit, saved, small
from probes import UNIT, Constant, Target
from stored_checkpoints import FIXTURES

from lit_rl import DQN, load_policy
from lit_rl.callbacks import RunCheckpoints
from lit_rl.data import replay
from lit_rl.deploy.policy import load_module
from lit_rl.utils.errors import ConfigError

BEST, LAST = Path("run/checkpoints/best.ckpt"), Path("run/checkpoints/last.ckpt")


def fit_in_folder(model, ckpt_path=None, **kwargs):
    return fit(model, ckpt_path, callbacks=[RunCheckpoints("run")], enable_checkpointing=True, **kwargs)


class Shaped(Constant):
    def __init__(self, observation_space, action_space=None, legal=None):
        super().__init__(action_space)
        self.observation_space, self.legal = observation_space, legal

    def observe(self):
        return self.observation_space.sample()


TRAINED_ON = spaces.Dict([("a", UNIT), ("b", UNIT)])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ([spaces.Dict([("z", UNIT), ("b", UNIT)])], r"were observation\['a'\].*are now observation\['z'\]"),
        ([spaces.Dict([("b", UNIT), ("a", UNIT)])], r"are now observation\['b'\], observation\['a'\]"),
        ([spaces.Dict([("a", UNIT), ("b", spaces.Box(-1.0, 1.000001, (1,)))])], r"observation\['b'\] was"),
        ([spaces.Dict([("a", UNIT), ("b", spaces.Box(-1.0, 1.0, (1,), np.float64))])], "float64"),
        ([TRAINED_ON, spaces.Discrete(2, start=1)], r"action was Discrete\(2\)"),
    ],
)
def test_every_way_of_loading_names_a_difference_of_spaces(changed, message):
    path, env = saved(fit(small(DQN, lambda: Shaped(TRAINED_ON), total_steps=10))), lambda: Shaped(*changed)
    for load in (
        lambda: fit(small(DQN, env), ckpt_path=path),
        lambda: fit(small(DQN, env, init_from=path)),
        lambda: DQN.load_from_checkpoint(path, env=env),
        lambda: load_module(Path(path), env=env),
    ):
        with pytest.raises(ConfigError, match=message):
            load()


def test_masks_that_a_run_did_not_have_are_refused():
    path = saved(fit(small(DQN, lambda: Shaped(UNIT), total_steps=10)))
    with pytest.raises(ConfigError, match="without action masks"):
        fit(small(DQN, lambda: Shaped(UNIT, None, [1, 1])), ckpt_path=path)


def test_a_run_of_the_first_release_goes_on_without_the_mask_method_that_it_ignored(caplog):
    class Masks(gym.Wrapper):
        def action_masks(self):
            return [True, False]

    path = FIXTURES / "format2/DQN.ckpt"
    for total_steps in (64, 68):
        settings = torch.load(path)["hyper_parameters"] | {"total_steps": total_steps, "wrappers": [Masks]}
        path = saved(model := fit(DQN(**settings | {"compile": False}), ckpt_path=path))
        assert model.env_steps == total_steps
    assert caplog.text.count("goes on without them") == 2


class Encoder(torch.nn.Linear):
    activation = torch.relu

    def __init__(self, observation_space):
        super().__init__(spaces.flatdim(observation_space), 8)

    def forward(self, obs):
        return type(self).activation(super().forward(obs))


def test_an_encoder_whose_code_has_changed_is_noticed(monkeypatch, caplog):
    load_policy(path := saved(fit(small(DQN, encoder=Encoder, total_steps=10))))
    assert "code changed" not in caplog.text
    monkeypatch.setattr(Encoder, "activation", torch.tanh)
    load_policy(path)
    assert "code changed" in caplog.text


def test_the_best_checkpoint_is_scored_again_after_a_fix_to_the_reward():
    class Buggy(Target):
        bonus = 100

        def __init__(self):
            super().__init__(spaces.Discrete(2), best=0 if self.bonus else 1)

        def reward(self, action):
            return super().reward(action) + self.bonus * (action == 0)

    settings = {"eval_episodes": 1, "learning_rate": 0.1, "buffer_size": 8, "batch_size": 8, "compile": False}
    fit_in_folder(small(DQN, Buggy, total_steps=30, **settings))
    assert (torch.load(BEST)["lit_rl"]["eval_return"], load_policy("run")([0.0])) == (100, 0)
    Buggy.bonus = 0
    fit_in_folder(small(DQN, Buggy, total_steps=200, exploration_final_eps=1.0, **settings), LAST)
    assert (torch.load(BEST)["lit_rl"]["eval_return"], load_policy("run")([0.0])) == (0, 1)


def test_the_best_checkpoint_holds_only_weights_that_were_evaluated(monkeypatch):
    evaluated = []

    class Watched(Constant):
        def set_evaluation(self, *_):
            self.reward = lambda _: evaluated.append(model.q.output.weight.clone()) or 1.0

    model = small(DQN, Watched, total_steps=16, train_freq=8, gradient_steps=6, eval_episodes=1, eval_interval=16)
    fit_in_folder(model, limit_train_batches=2)
    assert torch.equal(torch.load(BEST)["state_dict"]["q.output.weight"], evaluated[-1])


class Exchange(Constant):
    """Places an order at each step. From step `steady` of an episode on, it never repeats itself."""

    orders, ticks = multiprocessing.Value("i"), itertools.count()

    def __init__(self, steady=0, width=1):
        super().__init__(length=10**9)
        self.steady, self.observation_space = steady, spaces.Box(0, np.inf, (width,))

    def observe(self):
        return np.full(self.observation_space.shape, next(self.ticks) * (self.t >= self.steady), np.float32)

    def step(self, action):
        with self.orders.get_lock():
            self.orders.value += 1
        return super().step(action)


class Receipts(Exchange):
    """Its observations repeat. Only `info` differs, from step `after` of an episode on."""

    def __init__(self, receipt, after=1):
        super().__init__(steady=10**9)
        self.receipt, self.after = receipt, after

    def info(self):
        return self.receipt(next(self.ticks) * (self.t >= self.after))


class Declared(Exchange):
    nondeterministic = True


gym.register("Exchange-v0", Exchange, nondeterministic=True)


@pytest.mark.parametrize(
    ("env", "env_kwargs", "replayed"),
    [
        (Exchange, {}, 0),
        (Exchange, {"steady": 3}, 3),
        (Exchange, {"steady": 3, "width": 99}, 3),
        ("Exchange-v0", {"steady": 99}, 0),
        (Declared, {"steady": 99}, 0),
        (Receipts, {"receipt": lambda tick: {"order_id": tick}}, 1),
        (Receipts, {"receipt": lambda tick: {"session": f"s{tick}"}, "after": 0}, 0),
        (Receipts, {"receipt": lambda tick: {"fills": [SimpleNamespace(price=np.float32(tick))]}, "after": 3}, 3),
        (Receipts, {"receipt": lambda tick: {"stepTime": tick, "solver": {"wall_ms": tick, "gap": float("nan")}}}, 50),
    ],
)
def test_a_resume_stops_replaying_at_the_first_difference(env, env_kwargs, replayed):
    path = saved(fit(small(DQN, env, env_kwargs=env_kwargs, total_steps=50)))
    Exchange.orders.value = 0
    fit(small(DQN, env, env_kwargs=env_kwargs, total_steps=60), ckpt_path=path)
    assert Exchange.orders.value == 10 + replayed


def test_only_one_hogwild_worker_replays():
    make = lambda total_steps: small(DQN, Exchange, env_kwargs={"steady": 10**6}, total_steps=total_steps)  # noqa: E731
    path = saved(fit(make(50)))
    Exchange.orders.value = 0
    model = fit(make(60), ckpt_path=path, strategy="hogwild", devices=2)
    assert Exchange.orders.value <= 50 + (model.env_steps - 50) + 1


@pytest.mark.parametrize("drifts", [False, True])
def test_a_checkpoint_that_recorded_only_actions_is_replayed_only_while_the_environment_repeats_itself(drifts, caplog):
    path, calls = FIXTURES / "format2/SAC.ckpt", itertools.count()
    count = lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + drifts * next(calls))  # noqa: E731
    settings = torch.load(path)["hyper_parameters"] | {"total_steps": 64, "wrappers": [count], "compile": False}
    algorithm = type(load_policy(path).module)
    path = saved(fit(algorithm(**settings), ckpt_path=path))
    assert next(calls) == (4 + 2 if drifts else 64 + 1 + 3 + 7 + 15 + 31 + 60)
    assert ("could not be restored" in caplog.text) == drifts
    fit(algorithm(**settings | {"total_steps": 68}), ckpt_path=path)
    assert ("could not be restored" in caplog.text) == drifts


def test_damage_anywhere_in_a_checkpoint_with_a_large_replay_is_noticed(monkeypatch):
    monkeypatch.setattr(replay, "COPIED_BYTES", 0)
    model = fit_in_folder(small(DQN, total_steps=100))
    assert model.dataset.large
    whole = LAST.read_bytes()
    adam = next(iter(model.trainer.optimizers[0].state.values()))["exp_avg"]
    for part in (model.q.output.weight.detach().numpy(), adam.numpy(), model.dataset.buffer.frames[0][50]):
        Path("bad.ckpt").write_bytes(whole.replace(part.tobytes(), bytes(part.nbytes)))
        with pytest.raises(ConfigError, match="damaged"):
            fit(small(DQN), ckpt_path="bad.ckpt")
