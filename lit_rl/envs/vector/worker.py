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
import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import write_to_shared_memory

from lit_rl.envs import failures
from lit_rl.utils.errors import LitRLError, WorkerError, blamed_on_settings, scrub
from lit_rl.utils.seeds import env_seeds, seed_globals


class TemplateEnv(gym.Env):
    """An environment that has only spaces."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class _Pickler(cloudpickle.Pickler):
    """Also hands over the pipe inside a queue from `multiprocessing`, and not only the number of its descriptor."""

    dispatch_table = ChainMap(  # noqa: RUF012
        {connection.Connection: connection.reduce_connection},  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )


@dataclass
class Job:
    """What one subprocess is to do. `AsyncVectorEnv` calls it in the parent to learn the spaces from `template`."""

    build: Callable[[int], gym.Env] | bytes  # pickled, if the subprocess is not a fork
    template: TemplateEnv
    seed: int  # of the process's global generators, which would be the same in all forks

    def __call__(self) -> gym.Env:
        return self.template

    def __getstate__(self) -> dict[str, Any]:
        with blamed_on_settings(
            "Subprocesses are not forks here, so the environment and its arguments must be pickled. Create live "
            "objects inside the environment, or set subprocesses to false"
        ):
            _Pickler(stream := io.BytesIO()).dump(self.build)
        return vars(replace(self, build=stream.getvalue()))


def serve(index: int, wrapped_job: Any, pipe: Any, parent_pipe: Any, shared_memory: Any, *unused: Any) -> None:
    """A `worker` for `AsyncVectorEnv`. It reports when its environment is open, and sends errors to the parent."""
    job: Job = wrapped_job.fn
    parent_pipe.close()
    _set_up_process(pipe)
    seed_globals(job.seed)

    def answer(command: str, data: Any) -> Any:
        if command == "_call":
            name, args, kwargs = data
            found = env.get_wrapper_attr(name)
            return found(*args, **kwargs) if callable(found) else found
        if command == "_setattr":
            return env.set_wrapper_attr(*data)
        obs, *rest = _step(env, data) if command == "step" else _reset(env, **data)
        write_to_shared_memory(job.template.observation_space, index, obs, shared_memory)
        return None, *rest

    with suppress(EOFError, OSError):  # The parent is gone.
        try:
            env = (cloudpickle.loads(job.build) if isinstance(job.build, bytes) else job.build)(index)
        except Exception as error:
            return pipe.send((_pickle_error(error, index), False))
        try:
            pipe.send((None, True))
            while (message := pipe.recv())[0] != "close":
                try:
                    pipe.send((answer(*message), True))
                except Exception as error:
                    pipe.send((_pickle_error(error, index), False))
        finally:
            failures.close(env)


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


def _reset(env: gym.Env, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, ...]:
    if seed is not None:  # so that an evaluation depends on its seed alone, as it does in the trainer's process
        seed_globals(env_seeds(np.random.SeedSequence(seed, spawn_key=(0,)), 1)[0])
    return env.reset(seed=seed, options=options)


def _step(env: gym.Env, action: Any) -> tuple[Any, ...]:
    obs, reward, terminated, truncated, info = env.step(action)
    if terminated or truncated:
        final = {"final_obs": obs, "final_info": info}
        obs, info = env.reset()
        info = final | info
    return obs, reward, terminated, truncated, info


def _pickle_error(error: Exception, index: int) -> bytes:
    """The error, pickled with its traceback as a note. One that does not survive pickling becomes a `WorkerError`."""
    trace = scrub(f"In the subprocess of environment {index}:\n{''.join(traceback.format_exception(error))}")
    with suppress(Exception):
        if not isinstance(error, LitRLError) or error.__cause__:
            error.add_note(trace)
        if str(cloudpickle.loads(pickled := cloudpickle.dumps(error))) == str(error):
            return pickled
    return cloudpickle.dumps(WorkerError(trace))
