"""Starting worker processes, hearing from them, and making sure that none outlives the run or dies unnoticed."""

import logging
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rl.utils.errors import LitRLError, WorkerError

log = logging.getLogger("lit_rl")

# How long the caller has to notice a failure by itself before it is interrupted, and workers to stop before a kill.
GRACE_SECONDS = 2.0
POLL_SECONDS = 0.05
START_SECONDS = 600.0  # that a worker may take longer than worker 0 to get ready


class Workers:
    """The other workers, as seen from worker 0.

    Args:
        stopping: Whether a signal is ending the run. It may have reached the workers too, so their end is no failure.
    """

    def __init__(self, stopping: Callable[[], bool]) -> None:
        self.stopping = stopping
        self.inbox: deque[Any] = deque()
        self.failure: str | None = None
        self._ready: set[int] = set()
        self._done: set[int] = set()
        self._closing = threading.Event()
        self._processes: dict[int, Any] = {}
        self._connections: dict[int, Connection] = {}
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._handler: Any = None

    def start(self, count: int, start_method: str, work: Callable[..., None], shared: torch.Tensor) -> None:
        """Each worker runs `work(rank, connection, shared)`, where `shared` is a tensor in shared memory."""
        context: Any = torch.multiprocessing.get_context(start_method)
        forks = start_method == "fork"
        for rank in range(1, count):
            self._connections[rank], theirs = context.Pipe()
            process = context.Process(target=_run, args=(work if forks else None, rank, theirs, shared, os.getpid()))
            process.start()
            self._processes[rank] = process
            theirs.close()
        if self._processes and not forks:
            # Through our own pipes, which break if a worker dies as it starts, where `Process.start` would hang.
            # Unlike pickle, cloudpickle takes lambdas, and classes from a notebook.
            self._send(cloudpickle.dumps(work))
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGUSR2, lambda *_: self.check())
        self._watcher.start()

    def close(self, grace: bool) -> None:
        """Kill the workers: with `grace`, only those that do not soon stop by themselves."""
        self._closing.set()
        deadline = time.monotonic() + (GRACE_SECONDS if grace else 0)
        if self._watcher.is_alive():
            self._watcher.join(GRACE_SECONDS)
        for rank, process in self._processes.items():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join(GRACE_SECONDS)
            self._connections[rank].close()
        if self._handler is not None:
            signal.signal(signal.SIGUSR2, self._handler)

    def check(self) -> None:
        if self.failure is not None and not self.stopping():
            raise WorkerError(self.failure) from None

    def broadcast(self, value: Any) -> None:
        """Wait until every worker has called `receive`, and send each the value. Tensors in it are shared."""
        if late := self._wait_for(self._ready, START_SECONDS, lambda: None):
            if self.stopping():
                raise SIGTERMException
            raise WorkerError(f"Worker {late[0]} had not started after {START_SECONDS:.0f} seconds.")
        self._ready.clear()
        self._send(value)

    def join(self, patience: float, progress: Callable[[], Any]) -> None:
        """Wait for the workers to end. Kill them once `progress` has not changed for `patience` seconds."""
        for rank in self._wait_for(self._done, patience, progress):
            if not self.stopping():
                log.warning("Worker %d has hung for %.0f seconds, so the run ends without it.", rank, patience)
            self._done.add(rank)
            self._processes[rank].kill()

    def _send(self, value: Any) -> None:
        for connection in self._connections.values():
            with suppress(BrokenPipeError, ConnectionResetError):  # The watcher says what became of that worker.
                connection.send(value)

    def _wait_for(self, ranks: set[int], patience: float, progress: Callable[[], Any]) -> list[int]:
        """Returns the workers that have not joined `ranks` in time, or before a signal."""
        since, seen = time.monotonic(), progress()
        while late := [rank for rank in self._processes if rank not in ranks]:
            self.check()
            if (now := progress()) != seen:
                since, seen = time.monotonic(), now
            if self.stopping() or time.monotonic() > since + patience:
                break
            time.sleep(POLL_SECONDS / 10)
        return late

    def _watch(self) -> None:
        """Keeps the pipes empty, so that no worker waits for worker 0, and looks out for failures."""
        while not self._closing.is_set() and len(self._done) < len(self._processes):
            running = {rank: connection for rank, connection in self._connections.items() if rank not in self._done}
            wait(list(running.values()), POLL_SECONDS)
            for rank in running:
                if failure := self._listen(rank):
                    self.failure = f"Worker {rank} {failure}"
                    # Worker 0 may be deep in an evaluation or in a slow environment.
                    if not self._closing.wait(GRACE_SECONDS) and self._handler is not None:
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                    return

    def _listen(self, rank: int) -> str | None:
        code = self._processes[rank].exitcode  # before reading, so that its last words are heard first
        with suppress(EOFError, OSError):
            while rank not in self._done and self._connections[rank].poll():
                kind, content = self._connections[rank].recv()
                if kind == "error":
                    return f"failed: {content}"
                if kind == "message":
                    self.inbox.append(content)
                else:
                    (self._ready if kind == "ready" else self._done).add(rank)
        if code is None or rank in self._done:
            return None
        return f"was killed by {signal.Signals(-code).name}." if code < 0 else f"exited with code {code}."


def receive(connection: Connection) -> Any:
    """In a worker, the value of `Workers.broadcast`."""
    connection.send(("ready", None))
    return connection.recv()


def send(connection: Connection, message: Any) -> None:
    """From a worker, into `Workers.inbox`."""
    connection.send(("message", message))


def _run(work: Any, rank: int, connection: Connection, shared: torch.Tensor, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):  # They are for worker 0, which saves and then stops the others.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    try:
        (work or cloudpickle.loads(connection.recv()))(rank, connection, shared)
    except BaseException as error:
        details = "" if isinstance(error, LitRLError | SystemExit) else f"\n\n{traceback.format_exc()}"
        with suppress(OSError):
            connection.send(("error", traceback.format_exception_only(error)[-1].strip() + details))
    else:
        with suppress(OSError):
            connection.send(("done", None))


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(4 * POLL_SECONDS)
    os._exit(1)
