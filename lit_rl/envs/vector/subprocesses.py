"""Environments that each step in a process of their own."""

import multiprocessing
import pickle
import signal
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState

from lit_rl.envs.vector import watchdog
from lit_rl.envs.vector.worker import Job, TemplateEnv, serve
from lit_rl.utils.errors import WorkerError
from lit_rl.utils.seeds import env_seeds

T = TypeVar("T")

CLOSE_SECONDS = 5.0  # after which the subprocesses that have not closed are killed


class SubprocessEnvs(AsyncVectorEnv):
    """An AsyncVectorEnv that opens no copy in this process, names a subprocess that dies, and leaves none behind.

    Args:
        build: Makes the environment of an index, in its subprocess.
        template: Has the spaces of each environment.
        stream: A different number for each vector, so that their subprocesses' global generators differ.
    """

    def __init__(self, build: Callable[[int], gym.Env], count: int, template: TemplateEnv, stream: int = 0) -> None:
        self.parent_pipes: list[Any] = []
        self.processes: list[Any] = []
        self._watchdog: Any = None
        self._started: list[Any] = []  # the processes that the environments started as they opened
        entropy = int(torch.randint(2**62, (), generator=torch.default_generator.clone_state()))
        jobs = [Job(build, template, seed) for seed in env_seeds(np.random.SeedSequence([entropy, stream]), count)]
        try:
            super().__init__(jobs, copy=False, worker=serve, autoreset_mode=AutoresetMode.SAME_STEP)
        except BaseException:
            self.close()
            raise

    def _check_spaces(self) -> None:
        """The last step of Gymnasium's constructor. Here it waits for the environments, which check their own."""
        pids = [process.pid for process in self.processes]
        self._watchdog = watchdog.watch(pids)
        pairs = enumerate(zip(self.parent_pipes, self.processes, strict=True))
        self.parent_pipes = [_Connection(index, pipe, process) for index, (pipe, process) in pairs]
        for link in self.parent_pipes:
            self._raise_if_errors([link.recv()[1]])
        self._started = watchdog.descendants(watchdog.find(pids))

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        if not all(successes):
            self._state = AsyncState.DEFAULT
            raise pickle.loads(next(link.error for link in self.parent_pipes if link.error))

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        running = [process for process in self.processes if process.is_alive()]
        found = watchdog.find([process.pid for process in running])
        others = self._started + watchdog.descendants(found)
        for pipe in self.parent_pipes:
            with suppress(OSError, WorkerError):
                pipe.send(("close", None))
        watchdog.end(found, CLOSE_SECONDS, others)
        for process in running:
            process.join(1.0)
        for pipe in self.parent_pipes:
            pipe.close()
        if self._watchdog is not None:
            self._watchdog.kill()
            self._watchdog.wait()

    def __del__(self) -> None:
        """Do nothing, so that a fork's copy cannot close the subprocesses. Any left open end with the program."""


class _Connection:
    """The parent's end of a pipe, which knows the subprocess at the other end."""

    def __init__(self, index: int, pipe: Any, process: Any) -> None:
        self.index, self.pipe, self.process, self.close = index, pipe, process, pipe.close
        self.error: bytes | None = None  # the pickled error in the latest answer, if any

    def send(self, message: Any) -> None:
        try:
            self.pipe.send(message)
        except ConnectionError:
            raise self._died() from None

    def recv(self) -> tuple[Any, bool]:
        try:
            result, success = self.pipe.recv()
        except (EOFError, OSError):
            raise self._died() from None
        self.error = None if success else result
        return result, success

    def _died(self) -> WorkerError:
        self.process.join(1.0)
        code = self.process.exitcode
        how = "closed its pipe" if code is None else f"ended with exit code {code}"
        if code is not None and code < 0:
            name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
            how = f"was killed by {name}" + ", as happens when memory runs out" * (name == "SIGKILL")
        return WorkerError(f"The subprocess of environment {self.index} (pid {self.process.pid}) {how}.")


def forks() -> bool:
    """Whether subprocesses start as copies of this process. Asking leaves the start method free to be set."""
    return (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork"


def run_in_subprocess(function: Callable[[], T]) -> T:
    template: Any = TemplateEnv(gym.spaces.Discrete(1), gym.spaces.Discrete(1))
    template.run = lambda: cloudpickle.dumps(function())
    with closing(SubprocessEnvs(lambda index: template, 1, template)) as envs:
        return pickle.loads(envs.call("run")[0])
