import os
import shlex
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from callback_checks import CHECKS
from gymnasium import spaces
from helpers import FAMILIES, Rows, fit, metrics, quiet_trainer, saved, script, small, summary
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from probes import Constant, Counter, Target
from torch.utils.data import DataLoader, TensorDataset
from wandb_record import OfflineRun

from lit_rl import A2C, A3C, DDPG, DQN, REINFORCE, load_policy
from lit_rl.strategies.shared_model import share_optimizers
from lit_rl.utils.errors import ConfigError, WorkerError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc, and forks")

TWO = {"strategy": "hogwild", "devices": 2}
COMMAND = "--model A3C --model.env CartPole-v1 --trainer.strategy hogwild --trainer.devices 2 --run_dir run"


class Regression(L.LightningModule):
    def __init__(self, optimizer=torch.optim.Adam, **settings):
        super().__init__()
        self.layer, self.optimizer, self.settings = torch.nn.Linear(2, 1), optimizer, {"lr": 0.05} | settings

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("examples", float(len(batch[0])), reduce_fx="sum")

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), **self.settings)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def examples():
    inputs = torch.randn(256, 2, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-3.0]])), batch_size=4)


def report(what):
    """A callback with which each worker leaves `what(module)` in a file at its end."""
    return LambdaCallback(on_train_end=lambda trainer, module: torch.save(what(module), f"{trainer.global_rank}.pt"))


def reports():
    return [torch.load(path) for path in sorted(Path().glob("*.pt"))]


def optimizer_steps(model):
    return next(iter(model.trainer.optimizers[0].state.values()))["step"].item()


def processes_in(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, its_session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        found += [int(path.parent.name)] * (int(its_session) == session and state != "Z")
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.filterwarnings("ignore:The '.*_dataloader' does not have many workers")
class TestSupervised:
    @pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
    def test_workers_split_the_data_and_train_one_model(self, optimizer):
        model = Regression(optimizer, lr=0.1)
        callbacks = [report(lambda module: module.trainer.global_step)]
        trainer = quiet_trainer(**TWO, max_epochs=12, callbacks=callbacks)
        trainer.fit(model, examples(), examples())
        assert model.layer.weight.tolist() == [pytest.approx([2, -3], abs=0.05)]
        assert reports() == [12 * 32] * 2
        assert optimizer_steps(model) == pytest.approx(2 * 12 * 32, rel=0.02)  # Without locks, a count can be lost.
        assert trainer.callback_metrics["examples"] == 256
        assert not torch.multiprocessing.active_children()

    @pytest.mark.parametrize("settings", [{}, {"optimizer": torch.optim.SGD, "momentum": 0.5}, {"amsgrad": True}])
    def test_one_worker_is_ordinary_training(self, settings):
        states = []
        for strategy in ("auto", "hogwild"):
            L.seed_everything(0)
            model, loader = Regression(**settings), examples()
            options = {"max_epochs": 2, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "limit_val_batches": 0}
            quiet_trainer(strategy=strategy, devices=1, use_distributed_sampler=False, **options).fit(model, loader)
            states.append(model.state_dict())
        torch.testing.assert_close(*states)

    @pytest.mark.parametrize("strategy", ["hogwild", "hogwild_spawn"])
    def test_data_is_prepared_first_and_split_alike_and_any_worker_may_use_metrics_and_loggers(self, strategy):
        class Data(L.LightningDataModule):
            def prepare_data(self):
                time.sleep(0.2)
                torch.save(examples().dataset.tensors, "downloaded")

            def setup(self, stage):
                self.parts = torch.utils.data.random_split(TensorDataset(*torch.load("downloaded")), [200, 56])

            def train_dataloader(self):
                return DataLoader(self.parts[0], batch_size=20)

            def val_dataloader(self):
                return DataLoader(self.parts[1], batch_size=56)

        class Demanding(Regression):
            def on_train_epoch_start(self):
                self.logger.log_metrics({"epoch": self.current_epoch})

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters())
                plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "examples"}
                return {"optimizer": optimizer, "lr_scheduler": plateau}

        seen = report(lambda module: (list(module.trainer.datamodule.parts[1].indices), torch.rand(()).item()))
        options = {"max_epochs": 2, "callbacks": [seen], "logger": DummyLogger(), "log_every_n_steps": 1}
        quiet_trainer(strategy=strategy, devices=2, **options).fit(model := Demanding(), Data())
        assert optimizer_steps(model) == pytest.approx(2 * 2 * 5, abs=2)  # so spawned workers share it too
        (split, draw), (other_split, other_draw) = reports()
        assert split == other_split
        assert draw != other_draw

    def test_a_parameter_in_two_optimizers_is_shared_once(self):
        parameter = torch.nn.Parameter(torch.zeros(2))
        first, second = share_optimizers([torch.optim.Adam([parameter]), torch.optim.SGD([parameter])])
        assert first[0][0] is second[0][0]

    def test_an_optimizer_that_cannot_be_shared_is_refused(self):
        with pytest.raises(ConfigError, match="NAdam cannot be shared"):
            quiet_trainer(**TWO, max_epochs=1, limit_val_batches=0).fit(Regression(torch.optim.NAdam), examples())
        assert not torch.multiprocessing.active_children()


@pytest.mark.parametrize(
    ("algorithm", "compile"), [*((each, False) for each in FAMILIES), (DDPG, "auto"), (A2C, "auto")]
)
def test_one_worker_learns_as_without_the_strategy(algorithm, compile, monkeypatch):
    for module in ("peers.single", "module"):
        monkeypatch.setattr(f"lit_rl.core.{module}.seed_for", lambda *_: np.random.SeedSequence(0))
    states = []
    for strategy in ("auto", "hogwild"):
        L.seed_everything(0)
        model = small(algorithm, compile=compile, total_steps=100, normalize_observations=True)
        states.append(fit(model, strategy=strategy, devices=1).state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize(("algorithm", "compile"), [(A3C, "auto"), (DQN, "auto"), (REINFORCE, False)])
def test_algorithms_learn_and_their_counters_are_global(algorithm, compile):
    class Slowed(Target):  # so that both workers get their turn on a busy machine
        def reward(self, action):
            time.sleep(2e-4)
            return super().reward(action)

    model = small(algorithm, lambda: Slowed(spaces.Discrete(3), 2), total_steps=1_000, compile=compile, eval_episodes=1)
    logger, own = Rows(), report(lambda module: module.clock.own_steps)
    fit(model, **TWO, logger=logger, callbacks=[own])
    assert load_policy(saved(model))([0.0]) == 2
    assert sum(reports()) == model.env_steps == model.reporter.episodes.count == pytest.approx(1_000, abs=1)
    assert min(reports()) > 0
    assert optimizer_steps(model) == pytest.approx(model.updates, rel=0.02)
    assert logger.column("env_steps") == sorted(logger.column("env_steps"))
    assert logger.rows[-1]["eval/return"] == 0


@pytest.mark.parametrize("check", CHECKS)
def test_callbacks_and_the_other_stages(check):
    check(**TWO)


def test_the_caller_gets_what_the_other_workers_learned():
    idle = LambdaCallback(on_train_start=lambda trainer, _: trainer.is_global_zero and wait_until(Path("1.pt").exists))
    model = small(A3C, lambda: Target(spaces.Discrete(3), 2), total_steps=100)
    fit(model, **TWO, callbacks=[idle, report(lambda module: module.state_dict())])
    torch.testing.assert_close(model.state_dict(), reports()[1], rtol=0, atol=0)
    assert model.updates == 50


def test_workers_have_random_streams_of_their_own_also_after_a_resume():
    def draws(module):
        episode = module.envs.running.obs[0][0, 0].item() if module.envs.running else None
        return [episode, module.rng.random(), torch.rand(()).item()]

    callback = LambdaCallback(
        on_train_batch_end=lambda trainer, module, *_: torch.save(draws(module), f"{trainer.global_rank}.pt")
    )
    path = saved(fit(small(A3C, Counter, total_steps=40)))
    fit(
        small(A3C, Counter, total_steps=10**6, compile=False),
        ckpt_path=path,
        strategy="hogwild",
        devices=3,
        callbacks=[callback],
        max_steps=21,
    )
    assert all(len(set(column)) == 3 for column in zip(*reports(), strict=True))


@pytest.mark.parametrize("workers", [1, 3])
def test_a_resume_shares_the_optimizer_again_with_any_number_of_workers(workers):
    first = fit(small(A3C, total_steps=100), **TWO)
    steps_before, path = optimizer_steps(first), saved(first)
    shared = report(
        lambda module: [v.is_shared() for s in module.trainer.optimizers[0].state.values() for v in s.values()]
    )
    second = small(A3C, total_steps=600, compile=False)
    fit(second, ckpt_path=path, strategy="hogwild", devices=workers, callbacks=[shared])
    assert [all(flags) for flags in reports()] == [True] * workers
    assert second.env_steps == pytest.approx(600, abs=workers)
    assert optimizer_steps(second) - steps_before == pytest.approx(second.updates - first.updates, rel=0.02)
    assert second.updates == pytest.approx(300, abs=5)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"stop_at_return": 1}, {}),
        ({}, {"max_time": timedelta(seconds=0.2)}),
        ({}, {"max_steps": 50}),
        ({"eval_interval": 100}, {"max_epochs": 2}),
        ({"eval_interval": 100, "eval_episodes": 1}, {"callbacks": [EarlyStopping("eval/return", mode="max")]}),
    ],
)
def test_any_stop_stops_everyone(settings, options):
    assert (
        0 < fit(small(A3C, Constant, total_steps=10**9, compile=False, **settings), **TWO, **options).env_steps < 10**6
    )
    assert not torch.multiprocessing.active_children()


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: 1 / 0, r"Worker 2 failed: ZeroDivisionError(.|\n)*test_hogwild.py"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Worker 2 was killed by SIGKILL"),
        (lambda: os._exit(0), "Worker 2 exited with code 0"),
    ],
)
@pytest.mark.parametrize("delay", [0, 600])  # Worker 0 may be stuck in its environment.
def test_a_failing_worker_ends_the_run(fail, message, delay, monkeypatch):
    monkeypatch.setattr("lit_rl.strategies.processes.GRACE_SECONDS", 0.2)
    callback = LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_rank == 2 and fail())
    model = small(A3C, lambda: Constant(delay=delay), total_steps=10**9, compile=False)
    with pytest.raises(WorkerError, match=message):
        fit(model, strategy="hogwild", devices=3, callbacks=[callback])
    assert not torch.multiprocessing.active_children()


def test_every_worker_resumes_from_the_checkpoint_called_last():
    def run(total_steps, ckpt_path):
        callbacks = [ModelCheckpoint("saved", save_last=True), report(lambda module: module.clock.own_steps)]
        fit(small(A3C, total_steps=total_steps), ckpt_path, **TWO, callbacks=callbacks, enable_checkpointing=True)

    run(80, None)
    run(100, "last")
    assert min(reports()) >= 80


def test_the_final_weights_are_saved_even_if_worker_0_has_not_stepped_since_its_last_save():
    def leave_the_rest_to_worker_1(trainer, module):
        if trainer.global_rank == 1:
            while not Path("saved/last.ckpt").exists():
                time.sleep(0.01)
        elif trainer.current_epoch == 1:
            trainer.strategy.worker.wait_for_others()

    idle = LambdaCallback(on_train_epoch_start=leave_the_rest_to_worker_1)
    model = small(A3C, total_steps=200, eval_interval=50)
    fit(model, **TWO, callbacks=[idle, ModelCheckpoint("saved", save_last=True)], enable_checkpointing=True)
    last = A3C.load_from_checkpoint("saved/last.ckpt")
    torch.testing.assert_close(dict(last.named_parameters()), dict(model.named_parameters()))


def test_the_last_evaluation_is_of_the_final_weights_even_if_the_run_ends_during_another():
    class Slow(Target):
        def set_evaluation(self, copy, copies):
            self.delay = 0.4

    logger, evaluated = Rows(), []

    class Watched(A3C):
        def on_validation_start(self):
            evaluated.append(torch.nn.utils.parameters_to_vector(self.parameters()))

    model = fit(
        small(Watched, lambda: Slow(spaces.Discrete(3), 2), total_steps=100, eval_episodes=1), **TWO, logger=logger
    )
    assert torch.equal(evaluated[-1], torch.nn.utils.parameters_to_vector(model.parameters()))
    assert logger.rows[-1]["env_steps"] == model.env_steps


def test_a_spawned_worker_that_dies_as_it_starts_ends_the_run():
    Path("unguarded.py").write_text(
        "import lightning as L, lit_rl\n"
        "model = lit_rl.A3C('CartPole-v1', hidden_sizes=[256, 256])\n"
        "L.Trainer(accelerator='cpu', strategy='hogwild_spawn', devices=2).fit(model)\n"
    )
    process = script(Path("unguarded.py").absolute())
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "Worker 1 exited with code 1" in errors


def test_it_works_as_in_a_notebook_and_after_threaded_maths():
    code = """
import torch, lightning as L, lit_rl
from unittest.mock import patch
patch("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True).start()
torch.set_num_threads(2)
torch.randn(1500, 1500) @ torch.randn(1500, 1500)
model = lit_rl.A3C("CartPole-v1", total_steps=200, compile=False)
L.Trainer(accelerator="cpu", strategy="hogwild", devices=4).fit(model)
assert model.env_steps >= 200 and torch.get_num_threads() == 2
"""
    Path("cell.py").write_text(code)
    process = script(Path("cell.py").absolute())
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors


@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd then needs its threads")
def test_workers_can_be_forked_after_a_traced_fit():
    Path("twice.py").write_text(
        "import lightning as L\nfrom lit_rl import A2C, HogwildStrategy\n"
        "for options in {}, {'strategy': HogwildStrategy('fork'), 'devices': 2}:\n"
        "    L.Trainer(accelerator='cpu', barebones=True, **options).fit(A2C('CartPole-v1', total_steps=2_000))\n"
    )
    process = script(Path("twice.py").absolute())  # Only a process's first backward pass decides it.
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors


def test_the_command_makes_one_run_and_resumes_it_under_spawn():
    for options in (
        f"{COMMAND} --model.total_steps 4e2 --model.compile false --model.normalize_observations true",
        "--resume run --model.total_steps 8e2 --trainer.strategy hogwild_spawn",
    ):
        process = script("train.py", *shlex.split(options))
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        assert [
            line
            for line in errors.splitlines()
            if line and not line.startswith(("A3C ", "Run folder", "W&B", "Trained for", "Checkpoint:", "To evaluate"))
        ] == []
    first, second = (OfflineRun(folder) for folder in sorted(Path("run/wandb").glob("offline-run-*")))
    assert first.id == second.id
    steps = [int(row["env_steps"]) for row in metrics("run")]
    assert steps == sorted(set(steps)) == [row["env_steps"] for row in first.history + second.history]
    assert summary("run")["env_steps"] == pytest.approx(800, abs=1)


@pytest.mark.parametrize(
    ("stop", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, 1)]
)
def test_nothing_is_left_behind_when_the_parent_is_stopped(stop, code):
    options = f"{COMMAND} --model.total_steps 1e9 --model.log_interval 100 --model.compile false --trainer.logger false"
    process = script("train.py", *shlex.split(options), "--model.subprocesses", "true", start_new_session=True)
    wait_until(Path("run/metrics.csv").exists)
    assert len(processes_in(process.pid)) >= 4
    shared = [line for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if "/dev/shm/torch" in line]
    assert shared
    assert all(line.endswith("(deleted)") for line in shared)  # so the kernel frees it with its last user
    (os.kill if stop == signal.SIGKILL else os.killpg)(process.pid, stop)
    assert process.wait(60) == code
    wait_until(lambda: not processes_in(process.pid))
    assert Path("run/checkpoints/last.ckpt").exists() == (stop != signal.SIGKILL)
    process.communicate()


def test_a_callback_that_clears_the_optimizers_state_clears_the_shared_one():
    def clear(trainer, model):
        trainer.optimizers[0].state.clear()

    model = small(DQN, total_steps=40, eval_interval=10, learning_starts=0, compile=False)
    fit(model, strategy="hogwild", devices=1, callbacks=[LambdaCallback(on_train_epoch_start=clear)])
    assert {state["step"].item() for state in model.trainer.optimizers[0].state.values()} == {10}
