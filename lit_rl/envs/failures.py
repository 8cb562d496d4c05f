"""Failures of an environment that would otherwise end a run without naming their cause."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rl.utils.errors import ConfigError, WorkerError, blamed_on_settings


class SharedEnvError(ConfigError):
    """Two copies of an environment would be one object."""


def exit_error(stop: SystemExit) -> BaseException:
    """What to raise for an exit inside an environment, which must not look like the end of a successful run."""
    if isinstance(stop, SIGTERMException):
        return stop
    place = traceback.extract_tb(stop.__traceback__)[-1]
    return WorkerError(
        f"The environment called sys.exit({stop.code!r}) in {place.name} ({place.filename}, line {place.lineno}). "
        "To end an episode, let step return terminated or truncated."
    )


@contextmanager
def exits_as_errors() -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        raise exit_error(stop) from None


def close(env: gym.Env | gym.vector.VectorEnv) -> None:
    """Some environments end their `close` with `sys.exit`, which must not end the run."""
    try:
        env.close()
    except SystemExit as stop:
        if isinstance(stop, SIGTERMException):
            raise


@contextmanager
def blamed_on_copies() -> Iterator[None]:
    """Explain a failure to open a further copy of an environment, when one copy is known to work."""
    try:
        with blamed_on_settings("A further copy of the environment could not be opened"), exits_as_errors():
            yield
    except SharedEnvError:
        raise
    except (ConfigError, WorkerError) as error:
        raise ConfigError(
            f"{str(error).rstrip('.')}. A model opens one copy to learn the spaces and closes it, and then training "
            "and evaluation open their own. If a process can open only one, set subprocesses to true. If only one can "
            "be open at a time, set num_envs to 1 and eval_episodes to 0, and let close release it."
        ) from error.__cause__
