"""What hogwild's workers share besides optimized weights, where they run, and how they end."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit, quiet_trainer, small
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lit_rl import A3C, DQN, REINFORCE, SAC, HogwildStrategy
from lit_rl.callbacks import RunCheckpoints
from lit_rl.nn.normalizers import ObservationNormalizer
from lit_rl.strategies.processes import MainWorker
from lit_rl.strategies.shared_buffers import SharedBuffers, SharedStatistics, make_table, share_buffers
from lit_rl.utils.errors import ConfigError, WorkerError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

TWO = {"strategy": "hogwild", "devices": 2}


def wait_for(path):
    deadline = time.monotonic() + 60
    while not Path(path).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def in_worker(rank, action):
    return lambda trainer, module, *_: trainer.global_rank == rank and action(module)


@pytest.mark.parametrize(("algorithm", "compile"), [(SAC, "auto"), (DQN, False), (REINFORCE, False)])
def test_the_caller_gets_all_that_another_worker_learned(algorithm, compile):
    def sit_out(module):
        wait_for("saved")
        module.clock.env_steps = 80  # or it would take one step before it saw that the run is over

    def save(module):
        torch.save(module.state_dict(), "1.pt")
        Path("saved").touch()

    settings = {"baseline": "mean"} if algorithm is REINFORCE else {}
    settings |= {"normalize_observations": True, "normalize_rewards": True, "total_steps": 80, "compile": compile}
    model = small(algorithm, **settings)
    idle = LambdaCallback(on_train_start=in_worker(0, sit_out), on_train_end=in_worker(1, save))
    torch.testing.assert_close(fit(model, **TWO, callbacks=[idle]).state_dict(), torch.load("1.pt"))
    assert model.reward_normalizer.count == 80
    assert not any(tensor.is_shared() for tensor in model.state_dict().values())


def test_a_lagged_policy_holds_still_for_evaluation():
    model = small(REINFORCE, lagged_policy=True, total_steps=60)
    before = nn.utils.parameters_to_vector(model.lagged_policy.parameters())
    idle = LambdaCallback(
        on_train_start=in_worker(0, lambda _: wait_for("done")), on_train_end=lambda *_: Path("done").touch()
    )
    assert fit(model, **TWO, callbacks=[idle]).updates > 0
    assert torch.equal(nn.utils.parameters_to_vector(model.lagged_policy.parameters()), before)


def test_dqn_moves_its_target_once_in_each_interval_of_all_steps(monkeypatch):
    moves = torch.zeros(2).share_memory_()
    model = small(DQN, total_steps=400, target_update_interval=10, learning_starts=399, compile=False)
    model.explore = lambda *args: time.sleep(5e-4) or DQN.explore(model, *args)  # so that the workers take turns
    monkeypatch.setattr("lit_rl.core.trainer.fit.follow", lambda *_: moves[model.global_rank].add_(1))
    fit(model, **TWO)
    assert 40 <= moves.sum() <= 42  # Two workers may count a step at the same instant.


def test_normalizers_count_the_steps_of_all_workers():
    model = small(A3C, normalize_observations=True, total_steps=300, n_steps=20, compile=False)
    fit(model, strategy="hogwild", devices=3)
    assert model.preprocess.converters[0].normalizer.count == model.env_steps


def test_statistics_merge_exactly_and_skip_a_row_that_is_half_written():
    values = np.random.default_rng(0).normal(1e4, [1, 50], (60, 2))
    first, second = ObservationNormalizer((2,)), ObservationNormalizer((2,))
    first.update(values[:10])
    table = make_table(first, 2)
    ours, theirs = (SharedStatistics(each, rank, table, first.moments) for rank, each in enumerate([first, second]))
    for index, batch in enumerate(np.split(values[10:], 10)):
        (second if index % 2 else first).update(batch)
        (theirs if index % 2 else ours).exchange()
    whole = table.clone()
    table[1, -1] += 1
    ours.exchange()
    assert first.count == 55
    table.copy_(whole)
    ours.exchange()
    for each in (first, second):
        assert each.count == 60
        np.testing.assert_allclose([each.mean, each.var], [values.mean(0), values.var(0)])
        np.testing.assert_allclose(each.scale, 1 / values.std(0), rtol=1e-6)


def test_batch_norm_statistics_change_only_at_an_exchange():
    models = [nn.Sequential(nn.BatchNorm1d(1, momentum=0.5)) for _ in range(2)]
    shared = share_buffers(models[0], set(models[0].parameters()), 2)
    first, second = (SharedBuffers(each, set(each.parameters()), rank, *shared) for rank, each in enumerate(models))
    models[0](torch.full((2, 1), 8.0))
    first.exchange_copies()
    assert [model[0].running_mean.item() for model in models] == [4, 0]
    models[1](torch.full((2, 1), 4.0))
    second.exchange_copies()
    first.exchange_copies()
    assert [model[0].running_mean.item() for model in models] == [3, 3]  # half-way between 4 and 2


def test_a_checkpoint_holds_nothing_that_workers_write_to_as_it_is_saved():
    def check(trainer, module, checkpoint):
        moments = [value for state in checkpoint["optimizer_states"][0]["state"].values() for value in state.values()]
        shared.extend(tensor.is_shared() for tensor in (*moments, *checkpoint["state_dict"].values()))

    shared, callbacks = [], [RunCheckpoints("run"), LambdaCallback(on_save_checkpoint=check)]
    fit(small(DQN, total_steps=20), strategy="hogwild", devices=1, callbacks=callbacks, enable_checkpointing=True)
    assert set(shared) == {False}


def test_local_copies_may_be_on_another_kind_of_device():
    def look(trainer, module):
        found.extend([next(module.parameters()).device.type, trainer.precision_plugin.device])
        module.to_empty(device="cpu")
        raise InterruptedError  # since the meta device cannot compute

    found, options = [], {"strategy": HogwildStrategy(local_device="meta"), "precision": "bf16-mixed"}
    with suppress(InterruptedError):
        fit(small(A3C), devices=1, callbacks=[LambdaCallback(on_fit_start=look)], **options)
    assert found == ["meta", "meta"]
    quiet_trainer(strategy=HogwildStrategy(local_device="cuda:0"), devices=2).strategy.setup_environment()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_device": "cuda:99"}, "must be a device of this machine"),
        ({"local_device": "gpu"}, "must be a device of this machine"),
        ({"local_device": "meta", "start_method": "fork"}, "Set start_method to spawn"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        fit(small(A3C), strategy=HogwildStrategy(**settings), devices=2)


def test_too_many_workers_are_refused_at_once():
    with pytest.raises(ConfigError, match="devices is 100,000, but hogwild runs at most 256"):
        quiet_trainer(strategy="hogwild", devices=10**5)


def test_worker_zero_does_not_wait_to_tell_a_worker_that_hangs():
    main = MainWorker(2, signalled=bool)
    main.start("fork", lambda worker: threading.Event().wait())
    for _ in range(2_000):  # more than its pipe holds
        main.send(bytes(500))
    main.close(grace=False)
    assert not torch.multiprocessing.active_children()


def test_windows_is_refused_at_once(monkeypatch):
    monkeypatch.delattr(signal, "SIGURG")
    with pytest.raises(ConfigError, match="Windows"):
        quiet_trainer(**TWO)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_workers_leave_signals_from_a_terminal_or_a_scheduler_to_the_caller(number):
    callback = LambdaCallback(
        on_train_start=in_worker(0, lambda _: wait_for("done")),
        on_train_batch_start=in_worker(1, lambda _: os.kill(os.getpid(), number)),
        on_train_end=lambda *_: Path("done").touch(),
    )
    assert fit(small(A3C, total_steps=20), **TWO, callbacks=[callback]).env_steps >= 20


def test_workers_that_sigterm_also_reached_do_not_interrupt_a_slow_save(monkeypatch):
    def terminate_all(module):
        (worker,) = torch.multiprocessing.active_children()
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(worker.pid, signal.SIGTERM)
        while module.trainer.strategy.worker.failure is None:
            time.sleep(0.01)
        time.sleep(0.2)

    monkeypatch.setattr("lit_rl.strategies.processes.GRACE_SECONDS", 0.05)
    callbacks = [RunCheckpoints("run"), LambdaCallback(on_train_batch_end=in_worker(0, terminate_all))]
    with pytest.raises(SystemExit):
        fit(small(A3C, total_steps=10**9, compile=False), **TWO, callbacks=callbacks, enable_checkpointing=True)
    assert Path("run/checkpoints/last.ckpt").exists()


def test_a_run_ends_without_a_worker_that_hangs(monkeypatch, caplog):
    monkeypatch.setattr("lit_rl.strategies.processes.STALL_SECONDS", 0.1)
    hang = LambdaCallback(on_train_start=in_worker(1, lambda _: threading.Event().wait()))
    assert fit(small(A3C, total_steps=20), **TWO, callbacks=[hang]).env_steps == 20
    assert "Worker 1 has hung" in caplog.text
    assert not torch.multiprocessing.active_children()


def test_a_worker_that_hangs_as_it_starts_is_an_error(monkeypatch):
    monkeypatch.setattr("lit_rl.strategies.processes.START_SECONDS", 0.5)
    hang = LambdaCallback(on_fit_start=in_worker(1, lambda _: threading.Event().wait()))
    with pytest.raises(WorkerError, match="Worker 1 had not started"):
        fit(small(A3C, total_steps=20), **TWO, callbacks=[hang])
    assert not torch.multiprocessing.active_children()
