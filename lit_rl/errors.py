"""Errors whose message is all that a user needs. The command line shows them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class LitRLError(Exception):
    """Base of lit_rl's own errors."""


class ConfigError(LitRLError, ValueError):
    """A setting, an environment or a file cannot be used as given."""


class NotFiniteError(LitRLError, FloatingPointError):
    """A NaN or an infinity turned up in training."""


class WorkerError(LitRLError, RuntimeError):
    """A worker process failed or was killed."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), n=1))
