"""Any ordinary way of stopping saves the run and ends it."""

import ctypes
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import fit, quiet_trainer, small
from probes import Breaks, Constant

from lit_rl import DQN
from lit_rl.callbacks import RunCheckpoints
from lit_rl.core.trainer import interrupts


class Signals(Constant):
    """Sends this process a signal at its 7th step, and then does `afterwards`."""

    def __init__(self, number, afterwards=lambda: None):
        super().__init__(length=100)
        self.number, self.afterwards = number, afterwards

    def reward(self, action):
        if self.t == 6:
            os.kill(os.getpid(), self.number)
            self.afterwards()
        return 1.0


def saved_steps():
    (path,) = Path().rglob("last.ckpt")
    return torch.load(path)["lit_rl"]["env_steps"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, 1)])
@pytest.mark.parametrize("callbacks", [list, lambda: [RunCheckpoints("run")]], ids=["stock", "run folder"])
def test_a_signal_saves_the_run_and_ends_it_with_an_error(number, code, callbacks):
    before = [signal.getsignal(each) for each in interrupts.SIGNALS]
    model = small(DQN, lambda: Signals(number), total_steps=10**6, compile=False)
    with pytest.raises(SystemExit) as stop:
        fit(model, enable_checkpointing=True, callbacks=callbacks())
    assert (stop.value.code, saved_steps()) == (code, model.env_steps)
    assert 7 <= model.env_steps < 10**5
    assert [signal.getsignal(each) for each in interrupts.SIGNALS] == before


def test_under_nohup_a_closed_terminal_stops_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(small(DQN, lambda: Signals(signal.SIGHUP), total_steps=20)).env_steps == 20
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_failing_environment_saves_the_run_under_a_stock_trainer():
    trainer = quiet_trainer(enable_checkpointing=True)
    with pytest.raises(RuntimeError, match="crashed"):
        trainer.fit(small(DQN, lambda: Breaks("raise"), total_steps=1_000, compile=False))
    assert saved_steps() == 49
    assert fit(small(DQN, Constant, total_steps=60), trainer.checkpoint_callback.last_model_path).env_steps == 60


def deadlock():
    """In compiled code, which no signal interrupts."""
    mutex = ctypes.create_string_buffer(256)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def retry_for_ever():
    while True:
        try:  # noqa: SIM105
            time.sleep(60)
        except BaseException:
            pass


@pytest.mark.parametrize("hang", [lambda: time.sleep(60), deadlock, retry_for_ever], ids=["sleep", "C", "retries"])
def test_a_signal_does_not_wait_for_an_environment_that_hangs(hang, monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.2)
    model = small(DQN, lambda: Signals(signal.SIGTERM, hang), compile=False)
    process = multiprocessing.get_context("fork").Process(
        target=fit, args=[model], kwargs={"enable_checkpointing": True}
    )
    process.start()
    process.join(30)
    process.kill()
    assert (process.exitcode, saved_steps()) == (143, 6)


def test_a_process_that_an_environment_forks_can_be_terminated_without_stopping_the_run():
    class Forks(Constant):
        def reward(self, action):
            if model.env_steps == 5:
                context = multiprocessing.get_context("fork")
                started = context.Event()
                (child := context.Process(target=lambda: started.set() or time.sleep(60))).start()
                started.wait()
                child.terminate()
                child.join(30)
                assert child.exitcode == -signal.SIGTERM
            return 1.0

    model = small(DQN, Forks, total_steps=20)
    assert fit(model).env_steps == 20
