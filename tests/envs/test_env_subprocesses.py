"""Environments in subprocesses: they open anywhere, their failures are named, and none outlives the trainer."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import psutil
import pytest
import torch
from helpers import fit, small
from lightning.pytorch.callbacks import LambdaCallback
from test_env_copies import Steps, tiny

from lit_rl import A2C
from lit_rl.envs.vector import workers
from lit_rl.utils.errors import ConfigError, WorkerError

SEED, ACTIONS = np.random.SeedSequence(0), np.zeros(2, np.int64)


class Does(Steps):
    """Calls a function at each step whose action is 1."""

    def step(self, action):
        if action == 1:
            self.given["function"]()
        return super().step(action)


def started(env, **env_kwargs):
    collector = tiny(env, env_kwargs=env_kwargs, subprocesses="each").new_collector(2)
    collector.reset(SEED)
    return closing(collector)


def gone(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(runs, processes))


def hang():
    """Without letting any other thread or signal handler of the process run."""
    Path("hanging").touch()
    while True:
        ctypes.PyDLL(None).sleep(600)


class StartsProcess(Does):
    def __init__(self, **given):
        super().__init__(**given)
        self.simulator = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        self.simulator.start()

    def close(self):
        self.simulator.kill()


@pytest.mark.parametrize(
    ("die", "how"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"), (lambda: os._exit(0), "exit code 0")],
)
def test_a_dead_subprocess_is_named_and_what_it_started_is_ended(die, how):
    before = psutil.Process().children(recursive=True)
    with started(StartsProcess, function=die) as collector:
        family = [process for process in psutil.Process().children(recursive=True) if process not in before]
        collector.step(ACTIONS)
        with pytest.raises(WorkerError, match=f"environment 1 .*{how}"):
            collector.step(np.array([0, 1]))
    assert len(family) >= 4
    assert gone(family)


class Awkward(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code} {text}")


@pytest.mark.parametrize(("error", "kind"), [(KeyError("no fuel"), KeyError), (Awkward(7, "no fuel"), WorkerError)])
def test_an_error_arrives_with_its_traceback_and_the_environments_can_be_reset(error, kind):
    def fail():
        raise error

    with started(Does, function=fail) as collector:
        with pytest.raises(kind, match=r"(?s)subprocess of environment 0.*in fail.*no fuel"):
            collector.step(np.array([1, 0]))
        collector.reset(SEED)
        assert collector.step(ACTIONS).reward.tolist() == [1, 1]


def test_subprocesses_leave_ctrl_c_and_a_closed_terminal_to_the_trainer():
    with started(Steps) as collector:
        for stop, process in zip((signal.SIGINT, signal.SIGHUP), collector.envs.workers.processes, strict=True):
            os.kill(process.pid, stop)
        assert collector.step(ACTIONS).reward.tolist() == [1, 1]


def test_closing_kills_a_hung_subprocess_and_closes_the_others(monkeypatch):
    class Notes(Does):
        def close(self):
            Path(f"closed{os.getpid()}").touch()

    with started(Notes, function=hang) as collector:
        monkeypatch.setattr(workers, "CLOSE_SECONDS", 1.0)
        collector.envs.workers.send("step", [([1],), ([0],)])
    hung, idle = collector.envs.workers.processes
    assert hung.exitcode == -signal.SIGKILL
    assert Path(f"closed{idle.pid}").exists()


def test_hung_subprocesses_and_theirs_end_with_a_killed_trainer():
    def train():
        with started(StartsProcess, function=hang) as collector:
            collector.step(np.array([1, 1]))

    (trainer := multiprocessing.get_context("fork").Process(target=train)).start()
    while not Path("hanging").exists() and trainer.is_alive():
        time.sleep(0.02)
    family = psutil.Process(trainer.pid).children(recursive=True)
    trainer.kill()
    assert len(family) >= 4
    assert gone(family)
    trainer.join()


def test_a_simulator_that_opens_once_in_a_process_trains_and_is_evaluated(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    opened = []

    def once():
        if opened:
            raise RuntimeError("already started")
        opened.append(True)
        return Steps()

    assert fit(tiny(once, subprocesses=True, num_envs=4, eval_episodes=2)).env_steps == 24
    with pytest.raises(ConfigError, match=r"already started.*set subprocesses to true"):
        fit(tiny(once))


@pytest.mark.parametrize(
    ("env", "subprocesses", "processes"), [("Taxi-v4", 2, 2), ("lit_rl/Moving-v0", True, 3), ("Blackjack-v1", 9, 5)]
)
def test_copies_are_shared_among_processes_and_give_the_same_run(env, subprocesses, processes, monkeypatch):
    def train(setting):
        L.seed_everything(0)
        settings = {"num_envs": 5, "total_steps": 100, "eval_episodes": 3, "env_kwargs": {"max_episode_steps": 7}}
        count = LambdaCallback(on_train_end=lambda _, model: pids.append(model.envs.get_attr("pid")))
        return fit(small(A2C, env, subprocesses=setting, **settings), callbacks=[count])

    pids = []
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    monkeypatch.setattr(gym.Env, "pid", property(lambda _: os.getpid()), raising=False)
    here, apart = train(False), train(subprocesses)
    torch.testing.assert_close(here.state_dict(), apart.state_dict(), rtol=0, atol=0)
    assert here.reporter.latest["eval/return"] == apart.reporter.latest["eval/return"]
    assert (len(pids[1]), len(set(pids[1]))) == (5, processes)


def test_an_evaluation_in_subprocesses_depends_only_on_its_seed():
    class Noisy(Steps):
        def step(self, action):
            return np.zeros(1, np.float32), np.random.rand(), True, False, {}

    with closing(tiny(Noisy, subprocesses=True, num_envs=2).eval_envs) as envs:
        first = envs.play(2, SEED).summary()
        assert first == envs.play(2, SEED).summary() != envs.play(2, np.random.SeedSequence(1)).summary()
    assert first["return_std"] > 0


@pytest.fixture
def _spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.usefixtures("_spawn")
def test_a_spawned_subprocess_gets_an_id_registered_at_run_time_and_a_queue(monkeypatch):
    def reporting(reports):
        reports.put(os.getpid())
        return gym.make("CartPole-v1").unwrapped

    monkeypatch.setitem(gym.registry, "Late-v0", gym.envs.registration.EnvSpec("Late-v0", reporting))
    reports = multiprocessing.SimpleQueue()
    assert fit(tiny("Late-v0", env_kwargs={"reports": reports}, subprocesses=True)).env_steps == 24
    assert reports.get() == os.getpid() != reports.get()


@pytest.mark.usefixtures("_spawn")
def test_what_cannot_be_sent_to_a_spawned_subprocess_is_refused():
    with pytest.raises(ConfigError, match=r"must be pickled.*subprocesses to false.*lock"):
        fit(tiny(Steps, env_kwargs={"lock": threading.Lock()}, subprocesses=True))
