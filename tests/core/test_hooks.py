"""The module's hooks belong to the user, and callbacks reach episodes and environments."""

import logging
import os
import signal
import warnings

import gymnasium as gym
import lightning as L
import pytest
import torch
from helpers import FAMILIES, Rows, fit, quiet_trainer, saved, small
from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.core.hooks import CheckpointHooks, ModelHooks
from probes import UNIT, Constant, Counter
from torch.utils.data import DataLoader

from lit_rl import DDPG, DQN, PPO
from lit_rl.callbacks import MetricsFile
from lit_rl.callbacks.metrics_file import read_metrics
from lit_rl.utils.errors import ConfigError

# The others have work of their own in Lightning, such as switching the module to evaluation mode.
HOOKS = [name for hooks in (ModelHooks, CheckpointHooks) for name in vars(hooks) if name.startswith("on_")]
HOOKS = [name for name in HOOKS if "_model_" not in name] + ["setup", "teardown", "configure_callbacks"]


def trained(algorithm, like=None, fit_with=lambda model: {}, ckpt_path=None, **trainer_kwargs):
    L.seed_everything(0, verbose=False)
    settings = small(like or algorithm, total_steps=60, eval_interval=20, eval_episodes=1).hparams
    model = algorithm(**settings)
    quiet_trainer(**trainer_kwargs).fit(model, ckpt_path=ckpt_path, **fit_with(model))
    return model


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_every_hook_can_be_overridden_without_super(algorithm):
    called = set()
    hooks = {name: lambda self, *args, name=name, **kwargs: called.add(name) for name in HOOKS}
    mine = type(algorithm.__name__, (algorithm,), hooks | {"validation_step": lambda self, *args: None})
    path = saved(trained(mine, algorithm, max_epochs=1))
    model, plain = trained(mine, algorithm, ckpt_path=path), trained(algorithm)
    assert_same_weights(model, plain)
    assert model.reporter.latest["eval/return"] == plain.reporter.latest["eval/return"]
    assert {"on_train_epoch_end", "on_validation_end", "on_load_checkpoint", "on_before_optimizer_step"} <= called


def test_a_subclass_keeps_its_own_state_in_checkpoints():
    class Mine(DQN):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = 7

        def on_load_checkpoint(self, checkpoint):
            super().on_load_checkpoint(checkpoint)
            self.note = checkpoint["note"]

    assert Mine.load_from_checkpoint(saved(trained(Mine, DQN))).note == 7


def test_what_users_log_lands_on_the_env_steps_axis():
    class Mine(DQN):
        def on_train_batch_end(self, *_):
            self.log("batch", float(self.env_steps))

        def on_train_epoch_end(self):
            self.log("epoch", float(self.env_steps))

        def on_validation_epoch_end(self):
            self.log("validation", float(self.env_steps))

    trained(Mine, DQN, logger=(file := MetricsFile(".")), log_every_n_steps=7)
    rows = read_metrics(file.path)
    assert len({row["env_steps"] for row in rows}) == len(rows)
    for name, count in {"batch": 54 // 7 + 1, "epoch": 3, "validation": 3}.items():
        assert [float(row[name]) - float(row["env_steps"]) for row in rows if row[name]] == [0] * count
    assert all(row["eval/return"] for row in rows if row["epoch"])


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_the_dataset_works_inside_a_dataloader(algorithm):
    wrapped = trained(algorithm, fit_with=lambda model: {"train_dataloaders": DataLoader(model.dataset, None)})
    assert_same_weights(wrapped, trained(algorithm))


@pytest.mark.parametrize(
    ("loader", "advice"),
    [
        (lambda model: DataLoader(model.dataset), "batch_size=None"),
        (lambda model: DataLoader(model.dataset, None, num_workers=1), "num_workers=0"),
        (lambda model: small(DQN).dataset, "another model"),
    ],
)
def test_a_dataloader_that_cannot_work_is_refused(loader, advice):
    with pytest.raises(ConfigError, match=advice):
        trained(DQN, fit_with=lambda model: {"train_dataloaders": loader(model)})


def test_a_model_changes_no_global_state():
    def state():
        loggers = [logging.getLogger(name) for name in ("", "lightning", "lightning.pytorch", "lit_rl")]
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        levels = [(each.level, list(each.filters), list(each.handlers)) for each in loggers]
        return list(warnings.filters), levels, handlers, torch.get_num_threads(), dict(os.environ)

    trained(DQN)  # Libraries add warning filters as they are first imported.
    before, model, trainer = state(), small(DQN, total_steps=20, eval_episodes=1), quiet_trainer()
    callbacks = list(trainer.callbacks)
    model.trainer = trainer
    assert state() == before
    trainer.fit(model)
    trainer.validate(model, verbose=False)
    assert (state(), trainer.callbacks) == (before, callbacks)


class Episodes(Callback):
    def __init__(self):
        self.seen = []

    def on_episode_end(self, trainer, module, episode):
        self.seen.append(episode)
        module.log("twice", 2 * episode["return"])


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_callback_gets_each_training_episode_once(algorithm):
    model = small(algorithm, Counter, num_envs=3, total_steps=96, eval_episodes=1)
    fit(model, callbacks=[callback := Episodes()], logger=(logger := Rows()))
    assert [each["return"] for each in callback.seen] == list(model.reporter.episodes.recent_returns)
    assert all(each["return"] == each["length"] * (each["length"] + 1) / 2 for each in callback.seen)
    assert {each["env_index"] for each in callback.seen} == {0, 1, 2}
    assert logger.column("twice") == pytest.approx([2 * value for value in logger.column("episode/return")])


class Curriculum(Callback):
    """Makes an environment's episodes one step longer each time that it ends one."""

    def on_episode_end(self, trainer, module, episode):
        module.envs.set_attr("length", int(episode["length"]) + 1, indices=[episode["env_index"]])


def behind_a_wrapper():
    return gym.wrappers.TimeLimit(Constant(), 100)


@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_curriculum_reaches_the_environments_and_outlasts_a_resume(subprocesses):
    def run(ckpt_path=None, **trainer_kwargs):
        L.seed_everything(0, verbose=False)
        model = small(DQN, behind_a_wrapper, num_envs=2, total_steps=42, eval_interval=16, subprocesses=subprocesses)
        return fit(model, ckpt_path, callbacks=[Curriculum()], **trainer_kwargs)

    whole, resumed = run(), run(saved(run(max_epochs=1)))
    for model in (whole, resumed):
        assert list(model.reporter.episodes.recent_returns) == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6]
    assert_same_weights(whole, resumed)


@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_callback_reads_attributes_and_calls_methods(subprocesses):
    def look(trainer, model):
        assert model.envs.get_attr("length") == [1, 1]
        assert model.envs.call("reward", 0, indices=[1]) == [1.0]
        assert model.eval_envs.get_attr("length") == [1]
        with pytest.raises(ConfigError, match="lenght"):
            model.envs.set_attr("lenght", 2)

    model = small(DQN, behind_a_wrapper, num_envs=2, total_steps=10, eval_episodes=1, subprocesses=subprocesses)
    fit(model, callbacks=[LambdaCallback(on_train_start=look)])
    with pytest.raises(ConfigError, match="open only while"):
        model.envs.get_attr("length")


def test_a_module_can_print_beside_the_progress_bar(capsys):
    trained(type("Mine", (DQN,), {"on_train_end": lambda self: self.print("hello")}), DQN, enable_progress_bar=True)
    assert "hello" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "override", "advice"),
    [
        ("training_step", lambda self, batch, batch_idx: None, "dataloader_iter"),
        ("configure_optimizers", lambda self: torch.optim.Adam(self.parameters()), "critic, actor"),
        ("configure_optimizers", lambda self: DDPG.configure_optimizers(self)[::-1], "critic, actor"),
        ("on_episode_end", lambda self, _: self.log("count", 1.0, reduce_fx="sum"), "only a name and a value"),
    ],
)
def test_an_override_that_cannot_work_is_refused(method, override, advice):
    with pytest.raises(ConfigError, match=advice):
        fit(small(type("Mine", (DDPG,), {method: override}), lambda: Constant(UNIT), total_steps=10))


def test_an_overridden_training_step_logs_at_every_update():
    class Mine(DQN):
        def training_step(self, dataloader_iter):
            super().training_step(dataloader_iter)
            self.log("updates", float(self.updates))

    trained(Mine, DQN, logger=(logger := Rows()), log_every_n_steps=1)
    assert set(logger.column("updates")) >= set(range(1, 55))
