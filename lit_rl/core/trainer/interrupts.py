"""Saving and ending a fit that a signal stops, or that fails."""

import logging
import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import psutil
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rl.core.trainer import loop
from lit_rl.utils.errors import NotFiniteError, SaveError

if TYPE_CHECKING:
    from lit_rl.core.trainer.fit import FitCallback

log = logging.getLogger("lit_rl")

# Ctrl-C, a scheduler, a terminal that closes, a limit on CPU time, and Ctrl-Break on Windows.
SIGNALS = [getattr(signal, name) for name in "SIGINT SIGTERM SIGHUP SIGXCPU SIGBREAK".split() if hasattr(signal, name)]
# How long an environment's step may go on after a signal, and then how long it has to give way to an exception.
GRACE_SECONDS = 8.0


class Interrupts:
    """A signal waits for the update and the environment step under way, so that what is saved is whole.

    It does not wait for an evaluation, or for an environment that hangs. Under ddp all ranks must save together, so
    they stop when they next meet, and a failure saves nothing.
    """

    def __init__(self, fit: "FitCallback") -> None:
        self.fit, self.trainer, self.module, self.alone = fit, fit.trainer, fit.module, fit.module.peers.size == 1
        self.signal = signal.SIGTERM if self.trainer.received_sigterm else 0
        self.unsaved, self.overdue, self.closed = True, False, threading.Event()
        self._before: dict[int, Any] = {}
        self._held, self._saving = ExitStack(), threading.Lock()
        if self.alone:
            self.module.eval_envs.on_start = self.check
            self._held.callback(setattr, self.module.eval_envs, "on_start", None)
        if threading.current_thread() is threading.main_thread():
            self._listen()

    def check(self) -> None:
        """Called between updates."""
        if number := max(self.module.peers.gather(self.signal)):
            self.signal = number
            self._save()
            self._stop()

    def close(self) -> None:
        self.closed.set()
        self._held.close()

    def _listen(self) -> None:
        for number in SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                self._before[number] = signal.signal(number, self._note)
        # Python runs no handler while compiled code hangs, but it does write the signal's number to this socket.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self._held.enter_context(writer)
        self._wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        _LISTENING.append(self)
        self._held.callback(self._restore_handlers)
        threading.Thread(target=self._watch, args=[reader], daemon=True).start()

    def _restore_handlers(self) -> None:
        _LISTENING.remove(self)
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._note:  # Lightning may have put back an earlier one.
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        again, self.signal = self.signal == number == signal.SIGINT and not self.overdue, number
        if not self.overdue and number != signal.SIGINT:
            loop.note_termination(self.trainer, self.alone, number, frame)
        if again:
            raise KeyboardInterrupt
        if (
            self.alone
            and self.unsaved
            and (self.module.eval_envs.playing or (self.overdue and self.fit.between_updates))
        ):
            self._stop()

    def _stop(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        loop.stop_as_on_sigterm(self.trainer, 128 + self.signal)

    def on_failure(self, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Lightning's own would exit with 0.
            exception.code = 128 + (self.signal or signal.SIGTERM)
        # A second Ctrl-C may have landed in the middle of an update.
        whole = not isinstance(exception, KeyboardInterrupt) or self.fit.between_updates
        try:
            if self.alone and whole and not isinstance(exception, SaveError):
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

    def _watch(self, reader: socket.socket) -> None:
        """In a thread: see to it that a signal ends the fit, whatever the environments do."""
        with reader:
            while (heard := reader.recv(1)) and heard[0] not in self._before:
                pass
            while heard and not self.closed.wait(GRACE_SECONDS):
                stuck = self.fit.between_updates if self.alone else self.module.envs.waiting
                if self._saving.locked() or not stuck:
                    continue
                if self.overdue and heard[0] != signal.SIGINT:  # Ctrl-C must not end a notebook's kernel.
                    self._end_process(128 + heard[0])
                self.overdue = True
                _interrupt_main_thread(heard[0])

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
    """A child, such as a simulator that an environment starts, must end on a signal as any process does."""
    for parent in _LISTENING:
        signal.set_wakeup_fd(-1)
        for number in parent._before:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _LISTENING.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
