"""Errors whose message is all that a user needs. The command line shows them without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class LitRLError(Exception):
    """Base of lit_rl's own errors."""


class ConfigError(LitRLError, ValueError):
    """A setting, an environment or a file cannot be used as given."""


class NotFiniteError(LitRLError, FloatingPointError):
    """A NaN or an infinity turned up in training."""


class WorkerError(LitRLError, RuntimeError):
    """A worker process failed or was killed."""


@contextmanager
def blamed_on_settings(what_failed: str) -> Iterator[None]:
    """Around building something from the user's settings, where any error most likely means that one is wrong."""
    try:
        yield
    except LitRLError:
        raise
    except Exception as error:
        raise ConfigError(f"{what_failed}: {type(error).__name__}: {error}") from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), n=1))
