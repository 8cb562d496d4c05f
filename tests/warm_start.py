"""Running a script in a fork of an interpreter that has imported the libraries, which saves seconds each time.

Run as a file, this is that interpreter. It never imports lit_rl, so each script does that for itself.
"""

import atexit
import gc
import importlib
import inspect
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing.connection import Connection

LIBRARIES = ["gymnasium", "lightning.pytorch.cli", "torch._dynamo", "wandb"]
POPEN_OPTIONS = {"stdin", "stdout", "stderr", "start_new_session"}
READ_AT_START = ("PYTHON", "LANG", "LC_", "OMP_", "MKL_", "OPENBLAS_", "TQDM_", "TORCH")


def can_fork(changed_variables, popen_options):
    """Whether a fork can be given all that a new interpreter would be."""
    too_late = any(name.startswith(READ_AT_START) and name != "PYTHONPATH" for name in changed_variables)
    return sys.platform == "linux" and set(popen_options) <= POPEN_OPTIONS and not too_late


class WarmProcess(subprocess.Popen):
    """`Popen([python, path, *args], env=...)`, with its own pid, pipes, signals, exit handlers and exit code."""

    def _execute_child(self, *args):
        given = inspect.signature(super()._execute_child).bind(*args).arguments
        pipes = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [number if pipe == -1 else pipe for number, pipe in enumerate([pipes[0], pipes[3], pipes[5]])]
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_server(), [b"."], [theirs.fileno(), *streams])
        self._close_pipe_fds(*pipes)
        self._reports = Connection(ours.detach())
        self._reports.send((given["args"][1:], given["env"], os.getcwd(), given["start_new_session"]))
        self.pid = self._reports.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._reports.poll(timeout):
            self.returncode = self._reports.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


@cache
def _server():
    ours, theirs = socket.socketpair()
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with theirs:
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=environ)
    atexit.register(lambda: (server.kill(), server.wait()))
    return ours


def _serve():
    """Returns only in the process of a script, with that script's request."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _supervise(Connection(descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _supervise(reports, streams):
    """Only a parent can learn an exit code, so each script has one that passes it on."""
    *request, new_session = reports.recv()
    if pid := os.fork():
        try:
            for stream in streams:
                os.close(stream)
            reports.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    if new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with reports:
        reports.send(os.getpid())
    return request


def _run(argv, environ, folder):
    import numpy as np
    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only
    from wandb.sdk.data_types._private import MEDIA_TMP

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv, sys.orig_argv = argv, [sys.executable, *argv]
    sys.path[:0] = [os.path.dirname(os.path.abspath(argv[0])), *environ["PYTHONPATH"].split(os.pathsep)]
    # These are set as their libraries are imported.
    rank_zero_only.rank = _get_rank() or 0
    np.random.seed()
    MEDIA_TMP.name = tempfile.mkdtemp("wandb-media")  # Each script removes its own as it exits.
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests run as a background job
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    _run(*_serve())
