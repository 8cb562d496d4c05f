"""A setting that is changed takes effect, or the change is refused."""

import lightning as L
import numpy as np
import pytest
import torch
from helpers import ALGORITHMS, fit, quiet_trainer, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from probes import Constant

from lit_rl import A2C, DDPG, DQN, PPO, REINFORCE, SAC, load_policy
from lit_rl.core import settings
from lit_rl.utils.errors import ConfigError


def run(algorithm, change=None, at_epoch=1, **built):
    def apply(trainer, model):
        if change and trainer.current_epoch == at_epoch:
            change(model)

    L.seed_everything(0, verbose=False)
    model = small(algorithm, **{"total_steps": 64, "eval_interval": 32, "compile": False} | built)
    return fit(model, callbacks=[LambdaCallback(on_train_epoch_start=apply)])


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [
        *[(DQN, *pair) for pair in {"gamma": 0.5, "learning_rate": 0.1, "batch_size": 3, "n_steps": 3}.items()],
        *[(DQN, *pair) for pair in {"gradient_steps": 2, "train_freq": 4, "exploration_final_eps": 1.0}.items()],
        *[(PPO, *pair) for pair in {"gamma": 0.5, "batch_size": 3, "n_steps": 4, "clip_range": 1e-4}.items()],
        (PPO, "n_epochs", 1),
        (DDPG, "tau", 1.0),
        (DDPG, "critic_learning_rate", 0.1),
        (SAC, "ent_coef", 3.0),
        (A2C, "lr_schedule", "linear"),
        (REINFORCE, "gamma", 0.5),
    ],
)
def test_a_change_by_a_callback_does_what_building_the_model_with_it_does(algorithm, name, value):
    changed = run(algorithm, lambda model: setattr(model, name, value), at_epoch=0)
    assert torch.equal(weights_of(changed), weights_of(run(algorithm, **{name: value})))
    assert not torch.equal(weights_of(changed), weights_of(run(algorithm)))
    assert changed.hparams[name] == value


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_live_setting_is_an_attribute_of_its_name(algorithm):
    model = small(algorithm)
    assert [name for name in settings.LIVE.keys() & model.hparams.keys() if not hasattr(model, name)] == []


@pytest.mark.parametrize("compile", [False, "auto"])
def test_a_change_in_mid_fit_reaches_replay_and_the_optimizer_and_outlasts_a_resume(compile):
    def change(model):
        model.gamma, model.hparams.learning_rate = 0.5, 0.25

    first = run(DQN, change, compile=compile)
    second = fit(small(DQN, total_steps=80, compile=False), ckpt_path=saved(first))
    for model in (first, second):
        assert set(model.dataset.buffer.discount) == {0, 0.5}
        assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.25
    assert fit(small(DQN, total_steps=80, gamma=0.75), ckpt_path="model.ckpt").gamma == 0.75


@pytest.mark.parametrize(("algorithm", "built"), [(A2C, {"n_steps": 40}), (REINFORCE, {"episodes_per_update": 40})])
def test_a_new_gamma_reaches_the_steps_of_an_unfinished_rollout(algorithm, built):
    make = lambda **more: small(algorithm, lambda: Constant(length=3, terminate=False), **built, **more)  # noqa: E731
    model = make(gamma=0.5)
    fit(model, saved(fit(make(eval_interval=20), max_epochs=1)), max_epochs=1)
    assert set(next(iter(model.dataset)).discount.unique().tolist()) - {0} == {0.5}


def test_a_learning_rate_that_a_callback_writes_into_the_optimizer_goes_on_down_the_schedule():
    def halve(model):
        model.trainer.optimizers[0].param_groups[0]["lr"] /= 2

    model = small(DQN, total_steps=100, eval_interval=25, learning_rate=0.8, lr_schedule="linear")
    fit(model, max_epochs=2, callbacks=[LambdaCallback(on_train_epoch_end=lambda t, m: t.current_epoch or halve(m))])
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.8 / 2 * 0.5)


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_a_written_learning_rate_outlasts_a_resume_and_a_second_fit_unless_the_setting_changes(schedule):
    def halve(trainer, model):
        if model.env_steps == 16:
            trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def build(**settings):
        L.seed_everything(0, verbose=False)
        return small(DQN, total_steps=64, eval_interval=16, lr_schedule=schedule, **settings)

    halving = {"callbacks": [LambdaCallback(on_train_epoch_end=halve)]}
    whole, path = fit(build(), **halving), saved(halted := fit(build(), max_epochs=1, **halving))
    assert torch.equal(weights_of(fit(halted)), weights_of(whole))
    assert torch.equal(weights_of(fit(build(), path)), weights_of(whole))
    rate = fit(build(learning_rate=0.5), path, max_epochs=2).trainer.optimizers[0].param_groups[0]["lr"]
    assert rate == {"constant": 0.5, "linear": 0.25}[schedule]


def test_a_goal_is_judged_on_the_task_that_is_played_now():
    def build(length):
        return small(DQN, Constant, env_kwargs={"length": length}, stop_at_return=2, total_steps=250, train_freq=50)

    path = saved(first := fit(build(2)))
    assert (first.env_steps, fit(build(2), path).env_steps, fit(build(1), path).env_steps) == (200, 200, 250)


def test_a_change_inside_a_setting_is_refused():
    with pytest.raises(ConfigError, match="env_kwargs cannot be changed"):
        run(DQN, lambda model: model.hparams.env_kwargs.update(length=3), env=Constant, env_kwargs={"length": 2})


def test_a_subclass_may_keep_its_own_settings_in_any_way():
    class Mine(DQN):
        def __init__(model, env, in_hparams=1.0, in_buffer=1.0, inverted=4.0, **kwargs):
            super().__init__(env, **kwargs)
            model.register_buffer("in_buffer", torch.tensor(in_buffer))
            model.inverted, model.hidden_sizes = 1 / inverted, [3]

        def on_train_epoch_end(self):
            self.hparams.in_hparams /= 2
            self.in_buffer /= 2
            self.inverted /= 2
            self.hparams["score"] = self.env_steps

    first = fit(small(Mine, total_steps=20, eval_interval=10))
    second = fit(small(Mine, total_steps=30, eval_interval=10), saved(first))
    assert [second.hparams[name] for name in ("in_hparams", "in_buffer", "inverted", "score")] == [1 / 8, 1, 4, 30]
    assert (first.inverted, second.in_buffer, callable(second.score)) == (1 / 16, 1 / 8, True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("hidden_sizes", [8], "cannot be changed"),
        ("double", True, "resume that from a checkpoint"),
        ("normalize_observations", True, "cannot be changed"),
        ("gamma", 2, "between 0 and 1"),
    ],
)
def test_a_change_that_would_not_take_effect_is_refused(name, value, message):
    with pytest.raises(ConfigError, match=message):
        setattr(small(DQN), name, value)
    with pytest.raises(ConfigError, match=message):
        run(DQN, lambda model: model.hparams.update({name: value}))


def test_a_subclass_may_set_settings_as_it_is_built_and_its_own_at_any_time():
    class Mine(DQN):
        def __init__(self, env, temperature=1.0, **kwargs):
            super().__init__(env, **kwargs)
            self.temperature, self.hidden_sizes = temperature, [3]

    model = Mine("CartPole-v1")
    model.temperature = 2.0
    assert (model.temperature, model.hparams.temperature, model.hidden_sizes) == (2.0, 2.0, [3])


@pytest.mark.parametrize("search", ["scale_batch_size", "lr_find"])
def test_the_tuner_is_refused(search):
    with pytest.raises(ConfigError, match="does not apply here"):
        getattr(Tuner(quiet_trainer()), search)(small(DQN))


@pytest.mark.parametrize(
    ("algorithm", "before", "after"),
    [
        (SAC, {}, {"ent_coef_init": 0.5}),
        (A2C, {}, {"log_std_init": 0.0}),
        (DQN, {}, {"init_from": "elsewhere"}),
        (DDPG, {}, {"inverting_gradients": True}),
        (DQN, {"learning_starts": 5}, {"learning_starts": 50}),
        (DQN, {"gamma": 0.0}, {"gamma": 0.5}),
    ],
)
def test_a_resume_refuses_what_it_cannot_apply(algorithm, before, after):
    path = saved(fit(small(algorithm, total_steps=16, **before)))
    with pytest.raises(ConfigError, match=next(iter(after))):
        fit(small(algorithm, total_steps=80, **after), ckpt_path=path)


def test_weights_do_not_load_under_settings_that_change_their_meaning():
    path = saved(fit(small(DQN, total_steps=16)))
    for load in (load_policy, DQN.load_from_checkpoint):
        with pytest.raises(ConfigError, match="activation relu, not tanh"):
            load(path, activation="tanh")


@pytest.mark.parametrize("algorithm", [DQN, SAC, PPO])
def test_a_second_fit_of_one_model_ends_as_an_unbroken_run_does(algorithm):
    whole = run(algorithm)
    L.seed_everything(0, verbose=False)
    halted = fit(small(algorithm, total_steps=64, eval_interval=32, compile=False), max_epochs=1)
    torch.rand(3)
    assert torch.equal(weights_of(fit(halted)), weights_of(whole))


def test_a_larger_total_steps_makes_room_in_replay():
    model = fit(small(DQN, total_steps=30))
    model.total_steps = 50
    assert len(fit(model).dataset.buffer) == 50


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [
        *[(DQN, name, 1e9) for name in ("frame_stack", "n_steps", "num_envs", "gradient_steps", "eval_episodes")],
        *[(PPO, name, 1e9) for name in ("n_steps", "n_epochs")],
        (DQN, "n_steps", 1e5),
        (DQN, "total_steps", 10**400),
        (DQN, "learning_rate", 10**400),
        *[(DQN, "hidden_sizes", sizes) for sizes in ([1e6, 1e6], [5e4, 5e4], [8] * 1_000, "64")],
        (DQN, "double", "false"),
        (DQN, "activation", ["relu"]),
        (A2C, "lstm_size", 1e6),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_absurd_setting_is_refused_at_once(algorithm, name, value):
    with pytest.raises(ConfigError, match=name):
        small(algorithm, **{name: value} | ({"recurrent": True} if algorithm is A2C else {}))


def test_td_loss_refuses_shapes_that_would_broadcast():
    model = small(DQN, batch_size=4)
    batch = next(iter(model.dataset))
    assert model.td_loss(batch, torch.zeros(4), torch.zeros(4))["loss"] == 1
    for value, next_value in [((4, 1), (4,)), ((4,), (4, 1)), ((4, 1), (4, 1))]:
        with pytest.raises(ConfigError, match="squeeze"):
            model.td_loss(batch, torch.zeros(value), torch.zeros(next_value))


@pytest.mark.parametrize("precision", ["bf16-mixed", 64])
def test_the_trainers_precision_does_not_reach_an_environment(precision):
    dtypes = set()

    class InTorch(Constant):
        def reward(self, action):
            dtypes.add((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
            return np.float32(1)

    fit(small(DQN, InTorch, total_steps=20, eval_episodes=1), precision=precision)
    assert dtypes == {torch.float32}
