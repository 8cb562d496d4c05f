"""Reads the files that users name. Writes files so that no crash, full disk or second process damages the old ones."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_rl.utils.errors import ConfigError, SaveError

PIECE_BYTES = 2**24
LOCK = ".lock"
LOCK_SECONDS = 2  # The workers of a run that has just been killed take a moment to exit.


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError(f"Cannot write {path}: {error.strerror or error}. What it held before is kept.") from error


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to. It is then flushed to disk and atomically renamed to `path`.

    Only its owner can read a `private` file.
    """
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if private:
                partial.unlink(missing_ok=True)
                partial.touch(0o600)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


class UncachedFile(io.BufferedWriter):
    """Flushes large writes in pieces and drops them from the page cache, which can be ten times faster."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), PIECE_BYTES):
            if super().write(view[start : start + PIECE_BYTES]) == PIECE_BYTES and hasattr(os, "posix_fadvise"):
                os.fdatasync(self.fileno())
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return len(view)


@contextmanager
def owning(folder: Path, name: Path | None = None) -> Iterator[None]:
    """Create a run folder and lock it against other processes. The lock is released even if this process dies.

    `name` is how messages show the folder.
    """
    name = name or folder
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = lock.acquire(LOCK_SECONDS)
    except Timeout:
        raise ConfigError(f"Another process is writing to {name}. Let it end, or use another folder.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write to the run folder {name}: {error.strerror}. Use another.") from error
    with held:
        yield


def read_text(path: Path, what: str, megabytes: int) -> str:
    """The text of a file or a pipe. It reads no further than the limit, so an endless one is refused too."""
    try:
        with path.open("rb") as file:
            data = file.read(megabytes * 2**20 + 1)
        if len(data) > megabytes * 2**20:
            raise ConfigError(f"{path} is too large for {what}: the limit is {megabytes} MB.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {what} from {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def spreadsheet_text(text: str) -> str:
    """Text for a CSV file, marked if a spreadsheet would take it for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
