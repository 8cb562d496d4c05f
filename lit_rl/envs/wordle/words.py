"""Reading word lists."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from lit_rl.errors import ConfigError

DEFAULT_LIST = Path(__file__).with_name("words.txt")
MAX_LENGTH = 20

# A file with one word on each line, a list of words, or `{"words": "..."}` with the words apart by spaces.
WordList = str | PathLike[str] | Sequence[str] | Mapping[str, str]


def read_words(name: str, source: WordList, length: int | None = None) -> list[str]:
    """The distinct words in their order, in lower case. All must have `length` letters, or as many as the first."""
    if isinstance(source, str | PathLike):
        try:
            entries, place = Path(source).expanduser().read_text("utf-8-sig").splitlines(), f"{source}, line"
        except OSError as error:
            raise ConfigError(f"Cannot read the {name} from {source}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise ConfigError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    else:
        entries, place = source["words"].split() if isinstance(source, Mapping) else list(source), f"{name}, word"

    words: dict[str, None] = {}
    for number, entry in enumerate(entries, 1):
        if not (word := str(entry).strip()):
            continue
        if not re.fullmatch(f"[A-Za-z]{{1,{MAX_LENGTH}}}", word):
            raise ConfigError(f"{place} {number}: {word!r} is not one word of up to {MAX_LENGTH} letters from a to z.")
        length = length or len(word)
        if len(word) != length:
            raise ConfigError(
                f"{place} {number}: {word!r} has {len(word)} letters, but the words before it have {length}."
            )
        words[word.lower()] = None
    if not words:
        raise ConfigError(f"There are no words in the {name}: {source}.")
    return list(words)
