"""Saving and ending a fit that a signal stops, or that fails."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rl.core.trainer import loop
from lit_rl.utils.errors import NotFiniteError, SaveError, log

if TYPE_CHECKING:
    from lit_rl.core.trainer.fit import FitCallback

# Ctrl-C, a request to end, a terminal that closes, and Ctrl-Break on Windows.
SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
# A scheduler's warnings and a limit on CPU time. They stop a run only if they would otherwise kill it.
WARNING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGUSR1", "SIGUSR2", "SIGXCPU")]
# How long an environment's step may go on after a signal, and then how long it has to give way to an exception.
GRACE_SECONDS = 8.0
FROZEN_SECONDS = 20.0  # how long compiled code may hold the GIL after a signal, before the process is killed


class Interrupts:
    """Delays a signal until the update or environment step under way is over, so that a consistent state is saved.

    It does not wait for an evaluation, or for an environment that hangs. Under ddp all ranks must save together, so
    they stop at their next `check`, and a failure saves nothing.

    Attributes:
        signal: The number of the signal that has come, or 0.
        overdue: Whether the grace period after it has passed.
    """

    def __init__(self, fit: FitCallback) -> None:
        self.fit, self.trainer, self.module, self.alone = fit, fit.trainer, fit.module, fit.module.peers.size == 1
        self.signal = signal.SIGTERM if self.trainer.received_sigterm else 0
        self.unsaved, self.overdue, self.closed = True, False, threading.Event()
        self._previous_handlers: dict[int, Any] = {}
        self._cleanup, self._saving = ExitStack(), threading.Lock()
        if self.alone:
            self.module.eval_envs.on_start = self.check
            self._cleanup.callback(setattr, self.module.eval_envs, "on_start", None)
        if threading.current_thread() is threading.main_thread():
            self._install_handlers()

    def check(self) -> None:
        """Save and stop if any rank has had a signal. Called between updates."""
        if number := max(self.module.peers.gather(self.signal)):
            self.signal = number
            self._save()
            self._stop()

    def close(self) -> None:
        self.closed.set()
        self._cleanup.close()

    def _install_handlers(self) -> None:
        stops = [each for each in SIGNALS if signal.getsignal(each) not in (signal.SIG_IGN, None)]  # as under nohup
        # Unlike `getsignal`, this sees the handlers of compiled code too, such as faulthandler's or a JVM's.
        stops += [each for each in WARNING_SIGNALS if not ctypes.pythonapi.PyOS_getsig(each)]
        self._previous_handlers = {number: signal.signal(number, self._on_signal) for number in stops}
        # Python runs no handler while compiled code hangs, but it does write the signal's number to this socket.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self._cleanup.enter_context(writer)
        self._wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        _LISTENING.append(self)
        self._cleanup.callback(self._restore_handlers)
        threading.Thread(target=self._watch, args=[reader, self._start_watchdog(reader)], daemon=True).start()

    def _start_watchdog(self, wakeup: socket.socket) -> Any:
        """Returns the pipe for its heartbeats, or None on Windows and in a frozen application, which get none."""
        if os.name != "posix" or getattr(sys, "frozen", False):
            return None
        fatal = [int(each) for each in self._previous_handlers if each != signal.SIGINT]
        arguments = [Path(__file__).with_name("gil_watchdog.py"), os.getpid(), FROZEN_SECONDS, *fatal]
        command = [sys.executable, "-S", "-P", *map(str, arguments)]
        environ = os.environ | {"PYTHONPATH": str(Path(psutil.__file__).parents[1])}
        streams: Any = {"stdin": subprocess.PIPE, "stdout": wakeup, "bufsize": 0}
        watchdog = subprocess.Popen(command, env=environ, start_new_session=True, **streams)
        self._cleanup.enter_context(watchdog)
        self._cleanup.callback(watchdog.kill)
        return watchdog.stdin

    def _restore_handlers(self) -> None:
        _LISTENING.remove(self)
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._on_signal:  # Lightning may have put back an earlier one.
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: Any) -> None:
        second_ctrl_c = self.signal == number == signal.SIGINT and not self.overdue
        self.signal = number
        if not self.overdue and number != signal.SIGINT:  # As Lightning's handler does, call the user's earlier one.
            self.trainer._signal_connector.received_sigterm |= self.alone
            if callable(handler := self.trainer._signal_connector._original_handlers.get(number)):
                handler(number, frame)
        if second_ctrl_c:
            raise KeyboardInterrupt
        need_not_wait = self.module.eval_envs.playing or (self.overdue and self.fit.between_updates)
        if self.alone and self.unsaved and need_not_wait:
            self._stop()

    def _stop(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.trainer._signal_connector.received_sigterm = True
        raise SIGTERMException(128 + self.signal)

    def on_failure(self, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Lightning's own exception would exit with 0.
            exception.code = 128 + (self.signal or signal.SIGTERM)
        # A second Ctrl-C may have landed in the middle of an update.
        consistent = not isinstance(exception, KeyboardInterrupt) or self.fit.between_updates
        try:
            if self.alone and consistent and not isinstance(exception, SaveError):
                self._save()
        except NotFiniteError:
            pass
        except SaveError as error:  # Raising it would keep the other callbacks from tidying up.
            log.error("Error: %s", error)
        self.unsaved = False

    def _save(self) -> None:
        unsaved, self.unsaved = self.unsaved, False
        if unsaved and self.module.env_steps:
            with self._saving:
                loop.save_interrupted(self.trainer)

    def _watch(self, wakeup: socket.socket, heartbeats: Any) -> None:
        """In a thread, make sure that a signal ends the fit, whatever the environments do."""
        with wakeup:
            # The number of a stop signal stays in the socket, for the watchdog to see.
            while (pending := wakeup.recv(1, socket.MSG_PEEK)) and not self._is_stop(number := pending[0]):
                wakeup.recv(1)
            while pending and not self.closed.wait(GRACE_SECONDS):
                with suppress(AttributeError, OSError, ValueError):  # There is no watchdog, or it has just ended.
                    heartbeats.write(b".")
                stuck = self.fit.between_updates if self.alone else self.module.dataset.waiting
                if self._saving.locked() or not stuck:
                    continue
                if self.overdue and number != signal.SIGINT:  # Ctrl-C must not end a notebook's kernel.
                    threading.Thread(target=self._end_process, args=[128 + number]).start()
                else:
                    self.overdue = True
                    _interrupt_main_thread(number)

    def _is_stop(self, number: int) -> bool:
        taken_over = number in WARNING_SIGNALS and signal.getsignal(number) != self._on_signal  # since the fit began
        return number in self._previous_handlers and not taken_over

    def _end_process(self, exit_code: int) -> None:
        log.error("The run does not respond, so its process is ended.")
        try:
            if self.alone:
                self._save()
        finally:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            os._exit(exit_code)


def _interrupt_main_thread(number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # which also wakes it from a system call
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


_LISTENING: list[Interrupts] = []


def _reset_after_fork() -> None:
    """A child, such as a simulator that an environment starts, must not inherit the fit's signal handlers."""
    for parent in _LISTENING:
        signal.set_wakeup_fd(-1)
        for number in parent._previous_handlers:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _LISTENING.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
