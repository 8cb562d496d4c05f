"""Subprocesses that each hold one object, and run its methods when asked."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from types import SimpleNamespace
from typing import Any, Literal

import cloudpickle

from lit_rl.envs.vector import watchdog
from lit_rl.envs.vector.worker import Job, serve
from lit_rl.utils import checks
from lit_rl.utils.errors import WorkerError

Subprocesses = bool | int | Literal["each"]

CLOSE_SECONDS = 5.0  # after which the subprocesses that have not closed are killed


def check_subprocesses(value: Any) -> Subprocesses:
    if type(value) in (str, bool):
        return checks.one_of("subprocesses", value, (True, False, "each"))
    return checks.count("subprocesses", value, minimum=0)


def worker_count(subprocesses: Subprocesses, copies: int) -> int:
    if subprocesses == "each":
        return copies
    return min(copies, (os.cpu_count() or 1) if subprocesses is True else subprocesses)


class Workers:
    """Names a subprocess that dies, and leaves none behind."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.names, self.pipes, self.processes = [job.name for job in jobs], list[Any](), list[Any]()
        self._watchdog: Any = None
        self._started: list[Any] = []  # the processes that the objects started as they were built
        context = start_context()
        try:
            for job in jobs:
                own_end, other_end = context.Pipe()
                with other_end:
                    self.pipes.append(own_end)
                    process = context.Process(target=serve, args=(job, other_end, own_end), daemon=True)
                    process.start()
                    self.processes.append(process)
            self._watchdog = watchdog.watch(pids := [process.pid for process in self.processes])
            self.receive()
            self._started = watchdog.descendants(watchdog.find(pids))
        except BaseException:
            self.close()
            raise

    def ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of all the objects at once, each with its own arguments."""
        self.send(method, arguments)
        return self.receive()

    def send(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        for index, (pipe, own) in enumerate(zip(self.pipes, arguments, strict=True)):
            try:
                pipe.send((method, own))
            except ConnectionError:
                raise self._died(index) from None

    def receive(self) -> list[Any]:
        """An error is raised only once all have answered, so that they can be asked again."""
        answers = []
        for index, pipe in enumerate(self.pipes):
            try:
                answers.append(pipe.recv())
            except EOFError, OSError:
                raise self._died(index) from None
        for result, success in answers:
            if not success:
                raise pickle.loads(result)
        return [result for result, _ in answers]

    def close(self) -> None:
        running = [process for process in self.processes if process.is_alive()]
        found = watchdog.find([process.pid for process in running])
        others = self._started + watchdog.descendants(found)
        for pipe in self.pipes:
            with suppress(OSError):
                pipe.send(("close", ()))
        watchdog.end(found, CLOSE_SECONDS, others)
        for process in running:
            process.join(1.0)
        for pipe in self.pipes:
            pipe.close()
        if self._watchdog is not None:
            self._watchdog.kill()
            self._watchdog.wait()

    def _died(self, index: int) -> WorkerError:
        (process := self.processes[index]).join(1.0)
        code = process.exitcode
        how = "closed its pipe" if code is None else f"ended with exit code {code}"
        if code is not None and code < 0:
            name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
            how = f"was killed by {name}" + ", as happens when memory runs out" * (name == "SIGKILL")
        return WorkerError(f"The subprocess of {self.names[index]} (pid {process.pid}) {how}.")


def forks() -> bool:
    """Whether subprocesses start as copies of this process, which needs no pickling and imports nothing again."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


def start_context() -> Any:
    return multiprocessing.get_context("fork" if forks() else "spawn")


def run_in_subprocess[T](function: Callable[[], T]) -> T:
    holder = SimpleNamespace(run=lambda: cloudpickle.dumps(function()), close=lambda: None)
    with closing(Workers([Job("environment 0", lambda: holder)])) as workers:
        return pickle.loads(workers.ask("run", [()])[0])
