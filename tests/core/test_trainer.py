"""The Trainer's options and Lightning's callbacks do what Lightning says."""

import itertools
import warnings
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from helpers import ALGORITHMS, FAMILIES, Rows, fit, quiet_trainer, saved, small
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from probes import Constant, actions_of

from lit_rl import DDPG, DQN, REINFORCE, TD3, load_policy
from lit_rl.utils.errors import ConfigError, NotFiniteError

each_family = pytest.mark.parametrize("algorithm", FAMILIES)
each_mode = pytest.mark.parametrize("compile", ["auto", False])


def constant(algorithm, length=2, delay=0.0, **settings):
    return small(algorithm, lambda: Constant(actions_of(algorithm), length, delay=delay), **settings)


@each_family
@pytest.mark.skipif(torch.accelerator.device_count() > 1, reason="a stock Trainer would use every device")
def test_a_stock_trainer_needs_no_arguments_and_gives_no_warnings(algorithm):
    model, trainer = small(algorithm, eval_episodes=1), L.Trainer()
    with warnings.catch_warnings(record=True, action="default") as caught:
        trainer.fit(model)
    assert [str(warning.message) for warning in caught] == []
    assert (model.env_steps, trainer.current_epoch) == (400, 10)
    restored = algorithm.load_from_checkpoint(trainer.checkpoint_callback.last_model_path)
    torch.testing.assert_close(dict(restored.named_parameters()), dict(model.named_parameters()))


@each_family
@each_mode
def test_max_steps_counts_optimizer_steps(algorithm, compile):
    model = fit(constant(algorithm, compile=compile), max_steps=34)
    assert model.trainer.global_step == 34 == model.updates * len(model.trainer.optimizers)


@each_family
def test_fast_dev_run_makes_one_update(algorithm):
    assert fit(constant(algorithm, total_steps=10**6, eval_episodes=5), fast_dev_run=True).updates == 1


def test_epoch_limits():
    assert fit(constant(DQN), max_epochs=3).env_steps == 120
    assert fit(constant(DQN, learning_starts=5), max_epochs=2, limit_train_batches=7).updates == 14
    assert fit(constant(DQN), min_epochs=50, min_steps=10**6).env_steps == 400


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(DQN, {"learning_starts": 10}), (DQN, {}), (REINFORCE, {"length": 10**4})]
)
def test_max_time_stops_even_in_a_warm_up_or_a_long_episode(algorithm, settings):
    model = fit(constant(algorithm, delay=0.01, total_steps=10**6, **settings), max_time=timedelta(seconds=0.5))
    assert 0 < model.env_steps < 100


@pytest.mark.parametrize(
    ("algorithm", "precision"), [*itertools.product(ALGORITHMS, ["bf16-mixed", 64]), (DQN, "16-mixed")]
)
@pytest.mark.filterwarnings("ignore:You passed `Trainer")
def test_precision(algorithm, precision):
    normalized = {"normalize_observations": True, "normalize_rewards": True}
    model, dtypes = small(algorithm, total_steps=100, eval_episodes=1, eval_interval=100, **normalized), set()
    layer = next(part for part in model.modules() if isinstance(part, torch.nn.Linear))
    layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype) if output.requires_grad else None)
    policy = load_policy(saved(fit(model, precision=precision)))
    assert dtypes == {torch.float64 if precision == 64 else torch.bfloat16}
    assert policy.action_space.contains(policy(policy.observation_space.sample()))
    torch.testing.assert_close(policy.module.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_gradients_are_unscaled_before_they_are_clipped():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    model = small(DQN, optimizer=torch.optim.SGD, learning_rate=1.0, max_grad_norm=1e-2)
    before = torch.nn.utils.parameters_to_vector(model.q.parameters())
    after = torch.nn.utils.parameters_to_vector(fit(model, plugins=[plugin], max_steps=1).q.parameters())
    assert (after - before).norm().item() == pytest.approx(1e-2, rel=0.01)


@each_family
@each_mode
def test_model_checkpoint_every_n_train_steps(algorithm, compile):
    checkpoints = ModelCheckpoint("saved", "{step}", every_n_train_steps=26, save_top_k=-1)
    fit(constant(algorithm, compile=compile), max_steps=110, callbacks=[checkpoints], enable_checkpointing=True)
    assert {path.stem for path in Path("saved").iterdir()} == {f"step={step}" for step in (26, 52, 78, 104)}


def test_model_checkpoint_saves_where_an_update_passes_over_its_step():
    checkpoints = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1)
    fit(constant(TD3, compile=False), max_steps=21, callbacks=[checkpoints], enable_checkpointing=True)
    # The updates end at the steps 1, 3, 4, 6, 7, 9, 10, 12, 13, 15, 16, 18, 19 and 21.
    assert {path.stem for path in Path("saved").iterdir()} == {f"step={step}" for step in (6, 10, 15, 21)}


def test_model_checkpoint_by_time():
    checkpoints = ModelCheckpoint("saved", train_time_interval=timedelta(seconds=0.1), save_top_k=-1)
    fit(constant(DQN, delay=0.002), callbacks=[checkpoints], enable_checkpointing=True)
    assert len(list(Path("saved").iterdir())) >= 3


def test_model_checkpoint_monitors_the_evaluation():
    logger, checkpoints = Rows(), ModelCheckpoint("saved", monitor="eval/return", mode="max", save_weights_only=True)
    fit(small(DDPG, eval_episodes=1), logger=logger, callbacks=[checkpoints], enable_checkpointing=True)
    assert checkpoints.best_model_score == max(logger.column("eval/return"))
    assert "training" not in torch.load(checkpoints.best_model_path, weights_only=True)["lit_rl"]


@each_family
@pytest.mark.parametrize("monitor", ["eval/return", "episode/return"])
def test_early_stopping(algorithm, monitor):
    model = fit(constant(algorithm, eval_episodes=1), callbacks=[EarlyStopping(monitor, mode="max", patience=2)])
    assert model.env_steps == 3 * 40  # the return never rises


@each_mode
def test_learning_rate_monitor_sees_the_schedule(compile):
    logger = Rows()
    model = constant(
        DQN, lr_schedule="linear", learning_rate=0.4, learning_starts=0, eval_interval=400, compile=compile
    )
    fit(model, logger=logger, callbacks=[LearningRateMonitor("step")], log_every_n_steps=100)
    assert logger.column("lr-Adam") == pytest.approx([0.3, 0.2, 0.1, 0.0], abs=0.01)


@each_mode
def test_a_users_callback_sees_every_update(compile):
    seen = set()
    watch = LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.add(trainer.global_step))
    assert seen == set(range(fit(constant(DQN, compile=compile), callbacks=[watch]).updates + 1))


@each_family
def test_stopping_at_a_goal_waits_for_a_hundred_episodes(algorithm):
    model = fit(constant(algorithm, length=3, total_steps=10_000, stop_at_return=3, eval_episodes=1))
    assert (model.env_steps, model.reporter.latest["eval/return"]) == (300, 3)
    assert fit(constant(algorithm, length=3, stop_at_return=3.01)).env_steps == 400


def test_evaluation_ends_where_episodes_do_not(caplog):
    model = fit(constant(DQN, length=10**9, eval_episodes=1, eval_interval=400))
    assert model.reporter.latest["eval/length"] == 10_000
    assert "eval_max_steps" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_a_fit_closes_its_environments_and_gives_threads_back(fails):
    still_open = set()

    class Tracked(Constant):
        def __init__(self):
            super().__init__()
            still_open.add(self)

        def close(self):
            still_open.discard(self)

    def check(trainer, model):
        assert (len(still_open), torch.get_num_threads()) == (4, 1)
        if fails:
            raise KeyError

    torch.set_num_threads(2)
    try:
        fit(small(DQN, Tracked, num_envs=2, eval_episodes=2), callbacks=[LambdaCallback(on_train_end=check)])
    except KeyError:
        assert fails
    assert (still_open, torch.get_num_threads()) == (set(), 2)
    torch.set_num_threads(1)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_policy_that_is_not_finite_sends_no_action(env):
    model = small(REINFORCE, env)
    model.net.policy.output.bias.data.fill_(torch.nan)
    with pytest.raises(NotFiniteError, match="policy's output"):
        fit(model)


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(NotFiniteError, match=r"train/\w+ is (nan|inf)"):
        fit(small(DQN, optimizer=torch.optim.SGD, learning_rate=1e30, max_grad_norm=None))


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"callbacks": [EarlyStopping("eval/retrun")]}, "Did you mean eval/return?"),
        ({"gradient_clip_val": 1.0}, "max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "larger batch"),
        ({"callbacks": [EarlyStopping("eval/return")]}, "mode to max"),
        ({"limit_train_batches": 0}, "nothing would be learned"),
        ({"val_check_interval": 100}, "eval_interval"),
        ({"precision": "bf16-true"}, "bf16-mixed"),
    ],
)
def test_trainer_options_that_do_not_apply_are_refused(option, advice):
    with pytest.raises(ConfigError, match=advice):
        quiet_trainer(**option).fit(small(DQN))


def test_early_stopping_waits_for_the_first_episode():
    assert (
        fit(constant(DQN, length=100), callbacks=[EarlyStopping("episode/return", mode="max", patience=2)]).env_steps
        == 200
    )


def test_detect_anomaly():
    assert fit(constant(DQN, total_steps=20), detect_anomaly=True).updates == 18


def test_a_callback_can_log_means_over_an_epoch():
    callback = LambdaCallback(on_train_batch_end=lambda _, model, *__: model.log("mine", 2.0, on_epoch=True))
    assert fit(constant(DQN), callbacks=[callback]).trainer.callback_metrics["mine_epoch"] == 2


def test_a_run_that_never_learned_says_so(caplog):
    fit(constant(REINFORCE, length=1_000))
    assert "Nothing was learned" in caplog.text
