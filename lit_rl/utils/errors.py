"""Errors whose message is all that a user needs. The command line shows them without a traceback."""

import importlib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import ModuleType

log = logging.getLogger("lit_rl")  # for all of the package's warnings and notices

# The endings of secrets' names. A tokenizer's special tokens, such as `pad_token`, are not secrets.
_VOCABULARY = "".join(f"(?<!{name}_)" for name in "pad eos bos unk sep cls mask start end stop".split())
_SECRETS = (
    "(?:api|access|secret|private)[_-]?keys?|secrets?|passw(?:or)?d|passphrase|pwd|credentials?|auth(?:orization)?"
)
SECRET_NAME = f"(?:{_SECRETS}|{_VOCABULARY}token)"
_NAMED_SECRET = re.compile(
    rf"""({SECRET_NAME}(?:['"]?=|['"]?: |['"]:))('[^']*'|"[^"]*"|(?:Bearer |Basic )?[^\s,&}}]+)""", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:|https?://)[^\s/]+(?=@)")
# The values that have been withheld in this process, which messages must not quote.
SECRETS_SEEN: set[str] = set()
DOUBTS_SEEN: set[str] = set()


def scrub(text: str) -> str:
    """Mask secret and doubtful values in a message, since W&B can record what a program prints."""
    for value in sorted(SECRETS_SEEN | DOUBTS_SEEN, key=len, reverse=True):
        if len(value) >= 8:
            text = text.replace(value, "***")
        elif len(value) >= 4:  # A short value is masked only where it is a whole word.
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", "***", text)
    return scrub_secrets(text)


def scrub_secrets(text: str) -> str:
    """Mask only what is surely a secret. A short known secret is left, because it may also be an ordinary word."""
    for secret in SECRETS_SEEN:
        text = text.replace(secret, "***") if len(secret) >= 8 else text
    return _URL_PASSWORD.sub(r"\1***", _NAMED_SECRET.sub(r"\1***", text))


class LitRLError(Exception):
    """Base of lit_rl's own errors. Their messages often quote settings, and so are scrubbed."""

    def __init__(self, message: str) -> None:
        super().__init__(scrub(message))


class ConfigError(LitRLError, ValueError):
    """A setting, an environment or a file cannot be used as given."""


class NotFiniteError(LitRLError, FloatingPointError):
    """A NaN or an infinity turned up in training."""


class SaveError(LitRLError, RuntimeError):
    """A file of the run could not be written."""


class WorkerError(LitRLError, RuntimeError):
    """A worker process failed or was killed."""


@contextmanager
def blamed_on_settings(what_failed: str) -> Iterator[None]:
    """Turn any error into a ConfigError, for code that builds something from the user's settings."""
    try:
        yield
    except LitRLError:
        raise
    except Exception as error:
        cause = error if scrub(str(error)) == str(error) else None  # A traceback would show its secret.
        raise ConfigError(f"{what_failed}: {type(error).__name__}: {error}") from cause


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = f'pip install "lit-rl[{extra}]"'
        raise ConfigError(f"This needs {module}. Install the extra that has it: {command}") from error


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), n=1, cutoff=cutoff))
