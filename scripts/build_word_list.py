"""Build Wordle's default list from SCOWL, as Debian's wamerican installs it.

python scripts/build_word_list.py /usr/share/dict/american-english > lit_rl/tasks/wordle/words.txt
"""

import codecs
import hashlib
import re
import sys
from pathlib import Path

OFFENSIVE = codecs.decode(
    "ovzob ovgpu obare puvax qnexl qlxrf sntbg tvzcl tlcfl ubaxl uhffl "
    "ylapu avttn cbeab chffl cltzl fvffl fdhnj jryfu jrapu juber",
    "rot13",
)


def is_inflected(word: str, dictionary: set[str]) -> bool:
    """Plurals and past tenses, which Wordle does not use as answers."""
    stems = {"ies": word[:-3] + "y", "ied": word[:-3] + "y", "es": word[:-2], "ed": word[:-2]}
    if word.endswith(("s", "ed")) and not word.endswith("ss") and word[:-1] in dictionary:
        return True
    return any(word.endswith(ending) and stem in dictionary for ending, stem in stems.items())


def main(path: str) -> None:
    dictionary = set(Path(path).read_text("utf-8").split())
    words = [
        word
        for word in dictionary
        if re.fullmatch("[a-z]{5}", word)
        and not re.fullmatch("c*l?x*(ix|iv|v?i*)", word)  # Roman numerals
        and not is_inflected(word, dictionary)
        and word not in OFFENSIVE.split()
    ]
    # In no alphabetical order, so that the first N words are a fair sample.
    print("\n".join(sorted(words, key=lambda word: hashlib.sha256(word.encode()).digest())))


if __name__ == "__main__":
    main(sys.argv[1])
