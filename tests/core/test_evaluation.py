"""Evaluation is Lightning's validation loop, and may use other data than training does."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from helpers import FAMILIES, Rows, fit, lit_rl, metrics, quiet_trainer, saved, small, summary, weights
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from probes import Constant, Target, actions_of

from lit_rl import DDPG, DQN, Policy, evaluate
from lit_rl.callbacks import RunCheckpoints
from lit_rl.core.trainer.progress import EnvStepProgressBar
from lit_rl.utils.errors import ConfigError

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}


class Pays(Constant):
    """Pays `pay` at each of its `length` steps."""

    def __init__(self, action_space=None, pay=1.0, length=2):
        super().__init__(action_space, length)
        self.pay = pay

    def reward(self, action):
        return self.pay


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def aims():
    """The return tells the action, and so tells apart any two sets of weights."""
    return Target(gym.spaces.Box(-1, 1, (1,)), [0.5])


def scripted(*scores):
    """A callback under which the evaluations give these returns."""
    return LambdaCallback(
        on_validation_start=lambda trainer, model: model.eval_envs.set_attr("pay", scores[trainer.current_epoch] / 2)
    )


def quick(algorithm=DQN, env=Pays, **settings):
    return small(algorithm, env, **{"total_steps": 60, "eval_interval": 20, "eval_episodes": 1} | settings)


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_training_validation_and_testing_each_have_their_data(algorithm):
    logger, own = Rows(), {"eval_env_kwargs": {"pay": 2}, "test_env_kwargs": {"pay": 3}, "test_episodes": 2}
    model = quick(algorithm, lambda **kwargs: Pays(actions_of(algorithm), **kwargs), env_kwargs={"length": 4}, **own)
    trainer = fit(model, logger=logger).trainer
    assert (set(logger.column("episode/return")), logger.column("eval/return")) == ({4}, [8, 8, 8])
    assert trainer.validate(model, verbose=False)[0]["eval/return"] == 8
    assert trainer.test(model, verbose=False) == [{"test/return": 12, "test/length": 4, "test/return_std": 0}]
    assert logger.rows[-1]["test/return"] == 12
    assert logger.rows[-1]["env_steps"] == 60


@pytest.mark.parametrize(
    ("settings", "training", "evaluation", "test"),
    [
        ({"eval_env_kwargs": {"pay": 5}}, 2, 10, 10),
        ({"test_env_kwargs": {"pay": 5}}, 2, 2, 10),
        ({"eval_env_kwargs": {"pay": 5}, "test_env_kwargs": {"length": 3}}, 2, 10, 3),
        ({"eval_env": Constant, "env_kwargs": {"length": 3}, "eval_wrappers": [Doubled]}, 3, 6, 6),
        ({"wrappers": [Doubled], "eval_wrappers": []}, 4, 2, 2),
        ({"wrappers": [Doubled], "eval_env_kwargs": {"pay": 5}, "subprocesses": True}, 4, 20, 20),
    ],
)
def test_which_environment_each_stage_gets(settings, training, evaluation, test):
    model = fit(quick(test_episodes=1, **settings))
    assert (model.reporter.latest["episode/return"], model.reporter.latest["eval/return"]) == (training, evaluation)
    assert model.trainer.test(model, verbose=False)[0]["test/return"] == test


def test_an_evaluation_environment_that_does_not_fit_is_refused_before_training():
    model = quick(eval_env="CartPole-v1")
    with pytest.raises(ConfigError, match="evaluation environment does not fit"):
        fit(model)
    assert model.env_steps == 0


def test_validate_and_test_load_a_checkpoint_and_repeat_its_score():
    model = fit(quick(DDPG, aims))
    score, fresh, logger = model.reporter.latest["eval/return"], quick(DDPG, aims, test_episodes=1), Rows()
    assert quiet_trainer().validate(fresh, verbose=False)[0]["eval/return"] != score
    model.trainer.save_checkpoint("weights.ckpt", weights_only=True)
    for path in (saved(model), "weights.ckpt"):
        assert quiet_trainer().validate(fresh, ckpt_path=path, verbose=False)[0]["eval/return"] == score
        assert quiet_trainer(logger=logger).test(fresh, ckpt_path=path, verbose=False)[0]["test/return"] == score
    assert logger.column("env_steps") == [60, 60]


def test_validation_repeats_its_episodes_and_testing_plays_others():
    model = fit(quick(env="CartPole-v1", eval_episodes=3, test_episodes=3))
    starts = []

    def first_observation(obs, memory, greedy=model.greedy):
        starts[-1] = starts[-1] or obs[0].tolist()
        return greedy(obs, memory)

    model.greedy = first_observation
    for stage in (model.trainer.validate, model.trainer.validate, model.trainer.test):
        starts.append(None)
        stage(model, verbose=False)
    assert starts[0] == starts[1] != starts[2]


def test_validating_between_two_fits_changes_nothing():
    def trained(between):
        L.seed_everything(0, verbose=False)
        model = fit(quick(env="CartPole-v1", normalize_observations=True, test_episodes=2), max_epochs=1)
        for stage in between:
            getattr(quiet_trainer(), stage)(model, verbose=False)
        return fit(model).state_dict()

    torch.testing.assert_close(trained(["validate", "test"]), trained([]), rtol=0, atol=0)


def test_callbacks_act_on_the_evaluation_that_just_ran():
    seen, best = [], ModelCheckpoint("saved", "{epoch}", monitor="eval/return", mode="max")
    watch = LambdaCallback(on_validation_end=lambda trainer, _: seen.append(trainer.callback_metrics["eval/return"]))
    callbacks = [scripted(1, 5, 3, 2, 9), watch, best, EarlyStopping("eval/return", mode="max", patience=2)]
    model = fit(quick(total_steps=100), callbacks=callbacks, enable_checkpointing=True)
    assert (seen, model.env_steps, Path(best.best_model_path).stem) == ([1, 5, 3, 2], 80, "epoch=1")


def test_a_callback_can_stop_a_fit_from_on_validation_end():
    stop = LambdaCallback(on_validation_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    assert fit(quick(), callbacks=[stop]).env_steps == 20


@pytest.mark.parametrize(("option", "evaluated"), [({"check_val_every_n_epoch": 2}, 2), ({"limit_val_batches": 0}, 0)])
def test_the_trainer_can_skip_evaluations(option, evaluated):
    fit(quick(), logger=(logger := Rows()), **option)
    assert len(logger.column("eval/return")) == evaluated


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_averaged_weights_are_both_scored_and_saved(weights_only):
    best = ModelCheckpoint("saved", monitor="eval/return", mode="max", save_weights_only=weights_only)
    plain = fit(quick(DDPG, aims, learning_rate=0.01), logger=(logger := Rows()))
    L.seed_everything(0, verbose=False)
    model = quick(DDPG, aims, learning_rate=0.01)
    fit(model, callbacks=[EMAWeightAveraging(decay=0.9), best], enable_checkpointing=True)
    assert best.best_model_score not in logger.column("eval/return")
    assert model.reporter.losses == plain.reporter.losses  # Training itself went on from the unaveraged weights.
    again = quiet_trainer().validate(quick(DDPG, aims), ckpt_path=best.best_model_path, verbose=False)
    assert again[0]["eval/return"] == best.best_model_score


@pytest.mark.parametrize("baseline_first", [False, True])
def test_a_stock_trainer_keeps_the_best_policy_and_the_last(baseline_first, capsys):
    trainer = L.Trainer(callbacks=[scripted(1, 5, 3)], **QUIET)
    if baseline_first:
        trainer.validate(quick(), verbose=False)
    trainer.fit(model := quick(test_episodes=1))
    kept = trainer.checkpoint_callback
    assert [torch.load(path)["lit_rl"]["env_steps"] for path in (kept.best_model_path, kept.last_model_path)] == [
        40,
        60,
    ]
    assert (kept.best_model_score, len(list(Path("checkpoints").iterdir()))) == (5, 2)
    said = capsys.readouterr().err
    assert "Best evaluation: 5, at 40 steps. Last: 3." in said
    assert f"Checkpoint: checkpoints/{Path(kept.best_model_path).name}" in said
    trainer.test(ckpt_path="best", verbose=False)
    torch.testing.assert_close(model.state_dict(), weights(kept.best_model_path))


@pytest.mark.parametrize("same_trainer", [False, True])
def test_a_stock_trainer_keeps_the_best_over_a_resume_unless_it_is_beaten(same_trainer):
    def spoil(trainer, model):
        model.actor.output.bias.data.fill_(-9)

    (trainer := L.Trainer(**QUIET)).fit(model := quick(DDPG, aims))
    best, last = trainer.checkpoint_callback.best_model_path, trainer.checkpoint_callback.last_model_path
    if same_trainer:
        model.total_steps = 80
        spoil(trainer, model)
        trainer.should_stop = False
        trainer.fit(model)
    else:
        trainer = L.Trainer(callbacks=[LambdaCallback(on_train_start=spoil)], **QUIET)
        trainer.fit(model := quick(DDPG, aims, total_steps=80), ckpt_path=last)
    assert (model.env_steps, trainer.checkpoint_callback.best_model_path) == (80, best)
    assert trainer.checkpoint_callback.best_model_score > model.reporter.latest["eval/return"]


def test_a_stock_trainers_bar_counts_environment_steps(capsys):
    (trainer := L.Trainer(accelerator="cpu", logger=False)).fit(quick(num_envs=2))
    assert isinstance(trainer.progress_bar_callback, EnvStepProgressBar)
    assert "60.0/60.0" in capsys.readouterr().err


def test_a_run_ends_with_its_scores_and_a_command_that_works(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    options = "--model DQN --model.env CartPole-v1 --model.total_steps 100 --model.compile false --run_dir run"
    assert lit_rl("train", *options.split(), "--model.eval_episodes", 1) == 0
    scores = [float(row["eval/return"]) for row in metrics("run") if row["eval/return"]]
    assert (summary("run")["best_eval_return"], summary("run")["last_eval_return"]) == (max(scores), scores[-1])
    command = capsys.readouterr().err.rpartition("To evaluate it: lit-rl ")[2].split()
    assert lit_rl(*command, "--episodes", 2, "--json") == 0
    assert np.isfinite(json.loads(capsys.readouterr().out)["return_mean"])


def test_a_models_own_checkpoint_callback_replaces_the_default_and_the_message_says_so(capsys):
    class Mine(DQN):
        def configure_callbacks(self):
            return ModelCheckpoint()

    (trainer := L.Trainer(**QUIET)).fit(quick(Mine))
    assert [type(each) for each in trainer.checkpoint_callbacks] == [ModelCheckpoint]
    assert "ckpt (the latest saved)" in capsys.readouterr().err


def test_init_from_applies_before_any_fit():
    path = saved(model := fit(quick(DDPG, aims)))
    new, score = partial(quick, DDPG, aims, init_from=path, test_episodes=1), model.reporter.latest["eval/return"]
    assert (
        quiet_trainer().test(new(), verbose=False)[0]["test/return"] == evaluate(new(), aims, 1)["return_mean"] == score
    )
    assert torch.equal(new()([[0.0]]), model([[0.0]]))


def test_a_run_folder_resumes_exactly_under_weight_averaging():
    def run(folder, ckpt_path=None, **limit):
        L.seed_everything(0, verbose=False)
        callbacks = [EMAWeightAveraging(decay=0.9), RunCheckpoints(folder)]
        return fit(quick(DDPG, aims), ckpt_path, callbacks=callbacks, enable_checkpointing=True, **limit).state_dict()

    run("broken", max_epochs=2)
    torch.testing.assert_close(run("broken", "broken/checkpoints/last.ckpt"), run("whole"), rtol=0, atol=0)


def test_the_best_checkpoint_takes_the_test_settings_of_a_resume():
    def run(shift, ckpt_path=None, **settings):
        callbacks = [
            RunCheckpoints("run"),
            LambdaCallback(on_train_start=lambda _, m: m.actor.output.bias.data.add_(shift)),
        ]
        fit(quick(DDPG, aims, **settings), ckpt_path, callbacks=callbacks, enable_checkpointing=True)

    run(0)
    run(-9, "run/checkpoints/last.ckpt", total_steps=80, test_episodes=7)
    best = torch.load("run/checkpoints/best.ckpt")
    assert (best["lit_rl"]["env_steps"] <= 60, best["hyper_parameters"]["test_episodes"]) == (True, 7)


def test_validating_a_checkpoint_keeps_the_attributes_that_were_set_and_hooks_can_read_them():
    path, seen = saved(fit(quick(), callbacks=[scripted(1, 5, 3)])), []
    look = LambdaCallback(on_validation_start=lambda _, model: seen.extend(model.eval_envs.get_attr("pay")))
    assert quiet_trainer(callbacks=[look]).validate(quick(), ckpt_path=path, verbose=False)[0]["eval/return"] == 3
    assert seen == [1.5]


def test_evaluate_resets_a_policy_inside_a_function():
    policy = Policy(quick(env="CartPole-v1", frame_stack=4))
    resets, reset = [], policy.reset
    policy.reset = lambda: resets.append(reset())
    for function in (partial(policy, deterministic=True), lambda obs: policy(obs)):
        evaluate(function, "CartPole-v1", episodes=3)
    assert len(resets) == 6


def test_evaluate_gives_the_mask_only_to_a_function_that_asks():
    masked = type("Masked", (Constant,), {"legal": [0, 1]})
    for function in (lambda obs, **_: 1, lambda obs, *, action_mask: int(action_mask.argmax())):
        assert evaluate(function, masked, episodes=1)["return_mean"] == 1
