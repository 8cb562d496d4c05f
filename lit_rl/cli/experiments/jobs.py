"""Runs jobs side by side, under one progress bar.

Each job has a process of its own, so that none can disturb another. On Linux that process is a fork, which does not
import the libraries again.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from traceback import format_exc
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lit_rl.core.trainer.reporting import format_return
from lit_rl.strategies.launcher import choose_start_method
from lit_rl.utils import checks
from lit_rl.utils.errors import LitRLError, WorkerError, log

MAX_WORKERS = 1_024
FORMAT = "{desc} {percentage:3.0f}%|{bar:8}| [{elapsed}<{remaining}]{postfix}"
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
_pipe: Any = None  # In a job's process, this leads to the process that started it.


def raise_errors(result: Any) -> None:
    if isinstance(result, Exception):
        raise result


@dataclass
class Job:
    """Only `work` runs in the job's process. Where that cannot be forked, `work` must be picklable.

    Attributes:
        on_end: Gets the result, or the error if the job failed. If it raises, all jobs stop.
        answer: Replies to the job's calls of `ask`.
    """

    name: str
    work: Callable[[], Any]
    on_end: Callable[[Any], None] = raise_errors
    answer: Callable[..., Any] | None = None


@dataclass
class _Running:
    job: Job
    index: int
    process: Any
    pipe: Any
    progress: float = 0.0
    status: str = ""


def worker_count(given: Any, cores_for_each: int = 1) -> int:
    """The value of `--workers`, which by default fills the cores."""
    if given is None:
        return max(1, (os.process_cpu_count() or 1) // cores_for_each)
    return checks.count("--workers", given, maximum=MAX_WORKERS)


def run_jobs(jobs: Iterable[Job], workers: int, title: str | None = None, total: int | None = None) -> list[Any]:
    """Run the jobs, and return their results in order. A job is taken from `jobs` only once a worker is free.

    Whatever ends this call stops the running jobs as SIGTERM does, and waits for them, so that runs are saved.

    Args:
        title: That of the progress bar. Without one there is no bar.
        total: How many jobs there are, if `jobs` is no list.
    """
    total = len(jobs) if isinstance(jobs, list) else total
    threads = max(1, torch.get_num_threads() // max(1, min(workers, total or workers)))
    waiting, results = enumerate(jobs), dict[int, Any]()
    running: list[_Running] = []
    with ExitStack() as held:
        bar = held.enter_context(_new_bar(title, total))
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                held.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        held.callback(_stop, running)
        while True:
            while len(running) < workers and (due := next(waiting, None)):
                running.append(_start(*due, threads))
            if not running:
                return [results[index] for index in sorted(results)]
            # A job's own children keep its pipe open, so its death may show only at the timeout.
            wait([each.pipe for each in running], timeout=1)
            for each in running.copy():
                if _receive(each, results):
                    each.process.join()
                    each.pipe.close()
                    running.remove(each)
                    each.job.on_end(results[each.index])
            states = [
                f"{len(results)}/{total}" if total else f"{len(results)} done",
                *(f"{each.job.name}{each.status}" for each in running),
            ]
            bar.set_postfix_str(", ".join(states), refresh=False)
            bar.update(len(results) + sum(each.progress for each in running) - bar.n)


def _new_bar(title: str | None, total: int | None) -> Any:
    """A log file gets no bar, since each line about a job would draw it again."""
    form, shown = FORMAT if total else "{desc} [{elapsed}]{postfix}", title is not None and sys.stderr.isatty()
    tqdm.monitor_interval = 0  # Its thread could hold a lock as a job is forked.
    return tqdm(
        desc=title, total=total, bar_format=form, dynamic_ncols=True, disable=not shown, miniters=0, smoothing=0
    )


def _start(index: int, job: Job, threads: int) -> _Running:
    context: Any = multiprocessing.get_context(choose_start_method(None, None))
    ours, theirs = context.Pipe()
    with theirs:
        process = context.Process(target=_work, args=(job.work, theirs, threads), name=job.name)
        process.start()
    return _Running(job, index, process, ours)


def _receive(running: _Running, results: dict[int, Any]) -> bool:
    """Act on a job's messages. Returns whether it has ended."""
    job, pipe, alive = running.job, running.pipe, running.process.is_alive()
    try:
        while pipe.poll():
            match pipe.recv():
                case "progress", running.progress, running.status:
                    pass
                case "log", level, text:
                    log.log(level, "%s: %s", job.name, text)
                case "ask", arguments if job.answer:
                    pipe.send(job.answer(*arguments))
                case "result", result:
                    results[running.index] = result
                    return True
    except EOFError, ConnectionError:
        alive = False
    if not alive:
        running.process.join()
        code = running.process.exitcode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        results[running.index] = WorkerError(f"The process of {job.name} {how}.")
    return not alive


def _stop(running: list[_Running]) -> None:
    """A second signal does not wait for the jobs to save."""
    try:
        for each in running:
            each.process.terminate()
        while any(each.process.is_alive() for each in running):
            for each in running:
                with suppress(EOFError, ConnectionError):
                    if each.pipe.poll() and each.pipe.recv()[0] == "ask":  # A full pipe would block the job.
                        each.pipe.send(None)
            time.sleep(0.01)
    finally:
        for each in running:
            each.process.kill()
            each.pipe.close()


# In a job's process


def _work(work: Callable[[], Any], pipe: Any, threads: int) -> None:
    global _pipe
    _pipe = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes, and the first passes it on once.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    threading.Thread(target=_stop_if_orphaned, daemon=True).start()
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    log.handlers, log.propagate = [_ToParent()], False
    for name in (log.name, "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        result = work()
    except LitRLError as error:
        result = error
    except Exception:
        result = WorkerError(format_exc().rstrip())
    _send("result", result)


def _stop_if_orphaned() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _send(*message: Any) -> None:
    with suppress(ConnectionError):  # An orphan still has to save its run.
        _pipe.send(message)


def ask(*arguments: Any) -> Any:
    """Call the job's `answer` in the process that started it."""
    _send("ask", arguments)
    return _pipe.recv()


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send("log", record.levelno, record.getMessage())


class JobProgress(ProgressBar):
    """Shows a fit as part of the jobs' bar."""

    _shown_at = 0.0

    def disable(self) -> None:
        """There is nothing to disable, since only a job's first process runs this."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if time.monotonic() > self._shown_at + 0.2:
            self._shown_at, score = time.monotonic(), module.reporter.latest.get("eval/return")
            status = f" {module.progress:.0%}" + ("" if score is None else f" eval {format_return(score)}")
            _send("progress", module.progress, status)
