"""A program that kills its parent, and the parent's children, if a stop signal finds it stuck while holding the GIL.

No Python thread can run then. But Python's C handler still writes each signal's number to the wakeup socket, which is
this program's standard output. Once the parent has noticed a signal, it writes heartbeats to the standard input.
The arguments are the parent's id, the seconds to wait for a heartbeat, and the signals.
"""

import select
import sys

TICKS = 20  # Time is counted in ticks, so that a job that was suspended does not seem to hang.


def main(parent: int, seconds: float, signals: set[int]) -> None:
    select.select([0], [], [], seconds / TICKS)  # A short fit is over by now, and need not pay for these imports.
    import contextlib
    import os
    import signal
    import socket

    import psutil

    for number in signals:  # A scheduler may signal every process of a job.
        signal.signal(number, signal.SIG_IGN)
    wakeup, silent_ticks = socket.socket(fileno=1), 0
    while silent_ticks < TICKS:
        if select.select([0], [], [], seconds / TICKS)[0]:
            if not os.read(0, 64):
                return
            silent_ticks = 0
        with contextlib.suppress(BlockingIOError):
            silent_ticks += not signals.isdisjoint(wakeup.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    if os.getppid() == parent:
        with contextlib.suppress(OSError):  # The terminal may have closed.
            print("Error: The run does not respond, so it is killed. Its last checkpoint is intact.", file=sys.stderr)
        for process in [*psutil.Process(parent).children(recursive=True), psutil.Process(parent)]:
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), set(map(int, sys.argv[3:])))
