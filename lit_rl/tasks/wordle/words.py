"""Reading word lists."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from lit_rl.utils.errors import ConfigError
from lit_rl.utils.files import read_text

DEFAULT_LIST = Path(__file__).with_name("words.txt")
MAX_LENGTH = 20
MAX_WORDS = 20_000  # Shaping keeps a table of every guess against every answer.
_HEADERS = "word words answer answers guess guesses solution solutions vocab vocabulary wordle wordlist".split()

# A file with one word on each line, a list of words, or `{"words": "..."}` with spaces between the words.
WordList = str | PathLike[str] | Sequence[str] | Mapping[str, str]


def read_words(name: str, source: WordList, length: int | None = None) -> list[str]:
    """The distinct words in their order, in lower case. All must have `length` letters, or as many as the first."""
    if isinstance(source, str | PathLike):
        text = read_text(Path(source).expanduser(), f"the {name}", megabytes=1)
        entries, place = text.splitlines(), f"{source}, line"
        if (first := next(filter(None, map(str.strip, entries)), "")).lower() in _HEADERS:
            raise ConfigError(f"{source} starts with a header, {first!r}. Delete it, or to play it, move it down.")
    else:
        entries, place = source["words"].split() if isinstance(source, Mapping) else list(source), f"{name}, word"

    words: dict[str, None] = {}
    for number, entry in enumerate(entries, 1):
        if not (word := str(entry).strip()):
            continue
        if not re.fullmatch(f"[A-Za-z]{{1,{MAX_LENGTH}}}", word):
            raise ConfigError(
                f"{place} {number}: {word[:40]!r} is not one word of up to {MAX_LENGTH} letters from a to z."
            )
        length = length or len(word)
        if len(word) != length:
            raise ConfigError(
                f"{place} {number}: {word!r} has {len(word)} letters, but the words before it have {length}."
            )
        words[word.lower()] = None
    if not words:
        raise ConfigError(f"There are no words in the {name}: {source}.")
    return list(words)
