"""Any ordinary way of stopping saves the run and ends it."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers import fit, quiet_trainer, small
from lightning.pytorch.callbacks import LambdaCallback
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


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, 1)]
    + [(number, 128 + number) for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)],
)
@pytest.mark.parametrize("callbacks", [list, lambda: [RunCheckpoints("run")]], ids=["stock", "run folder"])
def test_a_signal_saves_the_run_and_ends_it_with_an_error(number, code, callbacks):
    before, children = [signal.getsignal(each) for each in signal.Signals], psutil.Process().children()
    model = small(DQN, lambda: Signals(number), total_steps=10**6, compile=False)
    with pytest.raises(SystemExit) as stop:
        fit(model, enable_checkpointing=True, callbacks=callbacks())
    assert (stop.value.code, saved_steps()) == (code, model.env_steps)
    assert 7 <= model.env_steps < 10**5
    assert [signal.getsignal(each) for each in signal.Signals] == before
    assert set(psutil.Process().children()) <= set(children)


def test_under_nohup_a_closed_terminal_stops_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(small(DQN, lambda: Signals(signal.SIGHUP), total_steps=20)).env_steps == 20
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("install", [lambda number: signal.signal(number, lambda *_: None), faulthandler.register])
def test_a_warning_signal_that_has_a_handler_stops_nothing(install):
    install(signal.SIGUSR1)
    try:
        assert fit(small(DQN, lambda: Signals(signal.SIGUSR1), total_steps=20)).env_steps == 20
    finally:
        faulthandler.unregister(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def test_a_failing_environment_saves_the_run_under_a_stock_trainer():
    trainer = quiet_trainer(enable_checkpointing=True)
    with pytest.raises(RuntimeError, match="crashed"):
        trainer.fit(small(DQN, lambda: Breaks("raise"), total_steps=1_000, compile=False))
    assert saved_steps() == 49
    assert fit(small(DQN, Constant, total_steps=60), trainer.checkpoint_callback.last_model_path).env_steps == 60


def exit_code_of_fit(model, **trainer):
    """Of a child process, or None if that does not end."""
    fork = multiprocessing.get_context("fork")
    (process := fork.Process(target=fit, args=[model], kwargs={"enable_checkpointing": True} | trainer)).start()
    process.join(30)
    code = process.exitcode
    process.kill()
    return code


def deadlock(library=ctypes.CDLL):
    """In compiled code, which no signal interrupts. Calls through `PyDLL` also keep the GIL."""
    mutex = ctypes.create_string_buffer(256)
    for _ in range(2):
        library(None).pthread_mutex_lock(mutex)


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
    assert (exit_code_of_fit(model), saved_steps()) == (143, 6)


@pytest.mark.parametrize("hangs_first", [True, False])
def test_a_signal_ends_a_run_and_its_children_while_compiled_code_holds_the_gil(hangs_first, monkeypatch):
    class Freezes(Constant):
        def reward(self, action):
            if model.env_steps == 15:
                signal_later = f"sleep 0.2; kill {os.getpid()}; " * hangs_first
                Path("simulator").write_text(str(subprocess.Popen(["sh", "-c", f"{signal_later}exec sleep 60"]).pid))
                if not hangs_first:
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(0.05)
                deadlock(ctypes.PyDLL)
            return 1.0

    monkeypatch.setattr(interrupts, "FROZEN_SECONDS", 0.3)
    model = small(DQN, Freezes, total_steps=100, eval_interval=10)
    assert (exit_code_of_fit(model), saved_steps()) == (-signal.SIGKILL, 10)
    with suppress(psutil.NoSuchProcess):
        simulator = psutil.Process(int(Path("simulator").read_text()))
        while simulator.status() == psutil.STATUS_RUNNING:  # It may still be on its way out.
            time.sleep(0.01)
        assert simulator.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, psutil.STATUS_DISK_SLEEP)


def test_a_slow_save_after_a_signal_is_not_taken_for_a_hang(monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(interrupts, "FROZEN_SECONDS", 0.8)
    model = small(DQN, lambda: Signals(signal.SIGTERM), total_steps=10**6, compile=False)
    slow = LambdaCallback(on_save_checkpoint=lambda *_: time.sleep(1.2))
    assert exit_code_of_fit(model, callbacks=[slow]) == 143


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
