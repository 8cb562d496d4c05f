"""A program that kills its parent, and all that it started, if a stop signal finds it stuck while holding the GIL.

No Python thread can run then. But Python's C handler still writes each signal's number to the wakeup socket, which is
this program's standard output. Once the parent has noticed a signal, it writes heartbeats to the standard input.
The arguments are the parent's id, the seconds to wait for a heartbeat, and the signals. One is started for each fit, so
it imports as little and as late as it can.
"""

import os
import select
import signal
import sys
from contextlib import suppress

TICKS = 20  # Time is counted in ticks, so that a job that was suspended does not seem to hang.


def main(parent: int, seconds: float, signals: set[int]) -> None:
    for number in signals:  # A scheduler may signal every process of a job.
        signal.signal(number, signal.SIG_IGN)
    silent_ticks = 0
    while silent_ticks < TICKS:
        if select.select([0], [], [], seconds / TICKS)[0]:
            if not os.read(0, 64):
                return
            silent_ticks = 0
        elif not signals.isdisjoint(_pending_signals()):
            silent_ticks += 1
    if os.getppid() == parent:
        import psutil

        print("Error: The run does not respond, so it is killed. Its last checkpoint is intact.", file=sys.stderr)
        for process in [*psutil.Process(parent).children(recursive=True), psutil.Process(parent)]:
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()


def _pending_signals() -> bytes:
    import socket

    with suppress(BlockingIOError), socket.socket(fileno=os.dup(1)) as wakeup:
        return wakeup.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return b""


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), set(map(int, sys.argv[3:])))
