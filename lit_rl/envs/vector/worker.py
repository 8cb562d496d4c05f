"""What runs in an environment's subprocess."""

import io
import multiprocessing
import os
import signal
import traceback
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import connection
from typing import Any

import cloudpickle
import torch

from lit_rl.utils.errors import LitRLError, WorkerError, blamed_on_settings, scrub


class _Pickler(cloudpickle.Pickler):
    """Also hands over the pipe inside a queue from `multiprocessing`, and not only the number of its descriptor."""

    dispatch_table = ChainMap(  # noqa: RUF012
        {connection.Connection: connection.reduce_connection},  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )


@dataclass
class Job:
    """What one subprocess is to do.

    Attributes:
        name: What messages call it.
        build: Takes `shared`, and makes the object whose methods are run. It is pickled if the subprocess is no fork.
        shared: Objects that only `multiprocessing` can hand over, such as shared memory.
    """

    name: str
    build: Callable[..., Any] | bytes
    shared: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        with blamed_on_settings(
            "Subprocesses are not forks here, so the environment and its arguments must be pickled. Create live "
            "objects inside the environment, or set subprocesses to false"
        ):
            _Pickler(stream := io.BytesIO()).dump(self.build)
        return vars(replace(self, build=stream.getvalue()))


def serve(job: Job, pipe: Any, parent_pipe: Any) -> None:
    """Report when the object is built, and then answer each call with its result or its error."""
    parent_pipe.close()
    _set_up_process(pipe)
    with suppress(EOFError, OSError):  # The parent is gone.
        try:
            held = (cloudpickle.loads(job.build) if isinstance(job.build, bytes) else job.build)(*job.shared)
        except Exception as error:
            return pipe.send((_pickle_error(error, job.name), False))
        try:
            pipe.send((None, True))
            while (message := pipe.recv())[0] != "close":
                try:
                    pipe.send((getattr(held, message[0])(*message[1]), True))
                except Exception as error:
                    pipe.send((_pickle_error(error, job.name), False))
        finally:
            held.close()


def _set_up_process(pipe: Any) -> None:
    # The trainer handles these, and then closes this process.
    for name in {"SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"} & vars(signal).keys():
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fork inherits the trainer's handler, which does not exit.
    torch.set_num_threads(1)  # A forked process hangs in torch's thread pool.
    multiprocessing.current_process().daemon = False  # A daemon may start no process. The parent still sees one.
    if os.name == "posix":  # The parent learns of a death when the pipe closes, so no other process may hold it.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)


def _pickle_error(error: Exception, name: str) -> bytes:
    """The error, pickled with its traceback as a note. One that does not survive pickling becomes a `WorkerError`."""
    trace = scrub(f"In the subprocess of {name}:\n{''.join(traceback.format_exception(error))}")
    with suppress(Exception):
        if not isinstance(error, LitRLError) or error.__cause__:
            error.add_note(trace)
        if str(cloudpickle.loads(pickled := cloudpickle.dumps(error))) == str(error):
            return pickled
    return cloudpickle.dumps(WorkerError(trace))
