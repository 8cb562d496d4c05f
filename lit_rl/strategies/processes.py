"""Worker processes: starting them, their messages, and making sure that none outlives the run or dies unnoticed."""

import select
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rl.envs.vector.watchdog import watch
from lit_rl.utils.errors import LitRLError, WorkerError, log

GRACE_SECONDS = 2.0  # for worker 0 to notice a failure before it is interrupted, and for others to stop before a kill
POLL_SECONDS = 0.05
START_SECONDS = 600.0  # how much longer than worker 0 another may take to get ready
STALL_SECONDS = 20.0  # At the end of a run, workers that have finished no batch for this long count as hung.


class Worker:
    """A worker's own end of the group: a table of integers in shared memory, and a pipe to worker 0.

    Attributes:
        counters: An integer for each worker, for the module's use. A worker writes only its own, so no lock is needed.
        on_message: `poll` calls it with each message that has been sent to this worker.
    """

    def __init__(self, rank: int, table: torch.Tensor, connection: Any = None) -> None:
        self.rank, self._table, self._connection = rank, table, connection
        self.counters, self._heartbeats, self._stop_flags = table.numpy()
        self.on_message: Callable[[Any], None] | None = None
        self._last_heartbeat, self._longest_pause = time.monotonic(), 0.0

    def heartbeat(self) -> None:
        """Show that this worker does not hang."""
        self._heartbeats[self.rank] += 1
        before, self._last_heartbeat = self._last_heartbeat, time.monotonic()
        self._longest_pause = max(self._longest_pause, self._last_heartbeat - before)

    def stop_all(self) -> None:
        self._stop_flags[:] = 1

    @property
    def must_stop(self) -> bool:
        return bool(self._stop_flags[self.rank])

    def broadcast[T](self, make: Callable[[], T]) -> T:
        """Every worker calls this, and gets the result of `make` in worker 0. Tensors in it are shared."""
        self._connection.send(("ready", None))
        return self._connection.recv()

    def send(self, message: Any) -> None:
        self._connection.send(("message", message))

    def poll(self) -> None:
        while self.on_message is not None and self._connection.poll():
            self.on_message(self._connection.recv())

    def wait_for_others(self) -> None:
        """Only worker 0 waits."""


class MainWorker(Worker):
    """Worker 0, which runs in the calling process, and starts and watches the others.

    Args:
        count: How many workers there are, this one included.
        signalled: Whether a signal is ending the run. It may have reached the others too, so their end is no failure.
    """

    def __init__(self, count: int, signalled: Callable[[], bool]) -> None:
        super().__init__(0, torch.zeros(3, count, dtype=torch.int64).share_memory_())
        self.signalled = signalled
        self.failure: str | None = None
        self._inbox: deque[Any] = deque()
        self._ready: set[int] = set()
        self._done: set[int] = set()
        self._processes: dict[int, Any] = {}
        self._connections: dict[int, Connection] = {}
        self._closing, self._cleanup = threading.Event(), ExitStack()

    def start(self, start_method: str, work: Callable[[Worker], None]) -> None:
        context: Any = torch.multiprocessing.get_context(start_method)
        forks = start_method == "fork"
        for rank in range(1, len(self.counters)):
            self._connections[rank], theirs = context.Pipe()
            process = context.Process(target=_run, args=(work if forks else None, rank, self._table, theirs))
            process.start()
            self._processes[rank] = process
            theirs.close()
        if not self._processes:
            return
        watchdog = self._cleanup.enter_context(watch([process.pid for process in self._processes.values()]))
        self._cleanup.callback(watchdog.kill)
        if not forks:
            # Our own pipes break if a worker dies as it starts, whereas `Process.start` would hang.
            # Unlike pickle, cloudpickle takes lambdas, and classes from a notebook.
            self._send_to_all(cloudpickle.dumps(work))
        if threading.current_thread() is threading.main_thread():  # No scheduler sends SIGURG, and it kills nothing.
            before = signal.signal(signal.SIGURG, lambda *_: self.check())
            self._cleanup.callback(signal.signal, signal.SIGURG, before or signal.SIG_DFL)
        (listener := threading.Thread(target=self._listen, daemon=True)).start()
        self._cleanup.callback(listener.join, GRACE_SECONDS)

    def close(self, grace: bool) -> None:
        """Kill the other workers. With `grace`, they first get some time to stop by themselves."""
        self.stop_all()
        self._closing.set()
        deadline = time.monotonic() + (GRACE_SECONDS if grace else 0)
        self._cleanup.close()
        for rank, process in self._processes.items():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()  # A time limit would leave a zombie on a busy machine.
            self._connections[rank].close()

    def check(self) -> None:
        if self.failure is not None and not self.signalled():
            raise WorkerError(self.failure) from None

    def broadcast[T](self, make: Callable[[], T]) -> T:
        value = make()
        if late := self._wait_for(self._ready, START_SECONDS):
            if self.signalled():
                raise SIGTERMException
            raise WorkerError(f"Worker {late[0]} had not started after {START_SECONDS:.0f} seconds.")
        self._ready.clear()
        self._send_to_all(value)
        return value

    def send(self, message: Any) -> None:
        """Send a short message to the other workers, except any that hangs and has let its pipe fill up."""
        for connection in self._connections.values():
            (pipe := select.poll()).register(connection, select.POLLOUT)
            if pipe.poll(0):
                with suppress(ConnectionError):
                    connection.send(message)

    def poll(self) -> None:
        while self._inbox and self.on_message is not None:
            self.on_message(self._inbox.popleft())
        self.check()

    def wait_for_others(self) -> None:
        """Wait until they end, or kill them once none has finished a batch for a while."""
        # Workers that go on to their own limits may pause for as long as this one did.
        patience = STALL_SECONDS + (0 if self.must_stop else 2 * self._longest_pause)
        for rank in self._wait_for(self._done, patience):
            if not self.signalled():
                log.warning("Worker %d has hung for %.0f seconds, so the run ends without it.", rank, patience)
            self._done.add(rank)
            self._processes[rank].kill()
        self.poll()

    def _send_to_all(self, value: Any) -> None:
        for connection in self._connections.values():
            with suppress(ConnectionError):  # The listener reports what became of that worker.
                connection.send(value)

    def _wait_for(self, ranks: set[int], patience: float) -> list[int]:
        """Wait until all workers are in `ranks`, a signal comes, or heartbeats stop. Returns those still missing."""
        since, seen = time.monotonic(), self._heartbeats.sum()
        while late := [rank for rank in self._processes if rank not in ranks]:
            self.check()
            if (now := self._heartbeats.sum()) != seen:
                since, seen = time.monotonic(), now
            if self.signalled() or time.monotonic() > since + patience:
                break
            time.sleep(POLL_SECONDS / 10)
        return late

    def _listen(self) -> None:
        """In a thread, keep the pipes empty, so that no worker waits for worker 0, and look out for failures."""
        while not self._closing.is_set() and len(self._done) < len(self._processes):
            running = {rank: connection for rank, connection in self._connections.items() if rank not in self._done}
            wait(list(running.values()), POLL_SECONDS)
            for rank in running:
                if failure := self._read(rank):
                    self.failure = f"Worker {rank} {failure}"
                    if not self._closing.wait(GRACE_SECONDS):  # Worker 0 may be in an evaluation or a slow environment.
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                    return

    def _read(self, rank: int) -> str | None:
        """Read all that a worker has sent. Returns how it failed, if it did."""
        code = self._processes[rank].exitcode  # This comes first, so that no message from before its end is missed.
        with suppress(EOFError, OSError):
            while rank not in self._done and self._connections[rank].poll():
                kind, content = self._connections[rank].recv()
                if kind == "error":
                    return f"failed: {content}"
                if kind == "message":
                    self._inbox.append(content)
                else:
                    (self._ready if kind == "ready" else self._done).add(rank)
        if code is None or rank in self._done:
            return None
        return f"was killed by {signal.Signals(-code).name}." if code < 0 else f"exited with code {code}."


def _run(work: Any, rank: int, table: torch.Tensor, connection: Connection) -> None:
    """The main function of each worker but worker 0."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # They are for worker 0, which saves and then stops the others.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        (work or cloudpickle.loads(connection.recv()))(Worker(rank, table, connection))
    except BaseException as error:
        details = "" if isinstance(error, LitRLError | SystemExit) else f"\n\n{traceback.format_exc()}"
        outcome = "error", traceback.format_exception_only(error)[-1].strip() + details
    else:
        outcome = "done", ""
    with suppress(OSError):
        connection.send(outcome)
