"""Killing subprocesses reliably. Run as a program, it kills the given processes once their parent is gone.

A thread in each of them would not do, since compiled code that hangs may never let it run. This file imports nothing
of lit_rl, so that it starts at once.
"""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from os import getpid

import psutil

ORPHAN_SECONDS = 2.0  # how long orphaned processes get to close by themselves


def watch(pids: Sequence[int]) -> subprocess.Popen[bytes]:
    """Start a watchdog that kills `pids` once this process is gone. It has its own session, so signals miss it."""
    command = [sys.executable, "-P", __file__, *map(str, [getpid(), *pids])]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def find(pids: Sequence[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def descendants(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


def end(processes: Sequence[psutil.Process], seconds: float, others: Sequence[psutil.Process]) -> None:
    """Wait up to `seconds` for `processes` to exit. Then kill them and `others`."""
    deadline = time.monotonic() + seconds
    try:
        while any(map(_runs, processes)) and time.monotonic() < deadline:
            time.sleep(0.005)
    finally:
        for process in (*processes, *others):
            with suppress(psutil.Error):
                process.kill()


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    owner, watched = find([int(sys.argv[1])]), find([int(pid) for pid in sys.argv[2:]])
    while any(map(_runs, owner)) and any(map(_runs, watched)):
        time.sleep(0.25)
    end(watched, ORPHAN_SECONDS, descendants(watched))
