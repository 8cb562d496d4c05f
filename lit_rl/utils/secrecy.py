"""Whether a setting is harmless, doubtful or surely a secret.

No list of secrets' names is ever whole, so text is harmless only if it has a plain form, such as that of a word or a
path. The names here can only make a setting less public than its form allows.
"""

import os
import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import takewhile
from pathlib import PurePath

from lit_rl.utils.errors import SECRET_NAME, scrub_secrets

REFERENCE = re.compile(r"\$\{(LIT_RL_\w+)(:json)?\}")
_ONLY_REFERENCES = re.compile(rf"(?:Bearer |Basic |Token )?(?:{REFERENCE.pattern}|\W)*", re.IGNORECASE)

_SECRET_NAME = re.compile(rf"{SECRET_NAME}$", re.IGNORECASE)
_ACCESS_TOKEN = re.compile(r"(api|access|auth|bearer|refresh|session|secret|hf)[_-]?token$", re.IGNORECASE)
# These two match names in snake case.
_SUSPECT_NAME = re.compile(
    r"(?<!mon)key(?!board|point|frame|word)|secret|(?<!com)pass(?!enger|ive|age|able)|pwd|token(?!i[sz]er)|cred|jwt"
    r"|auth(?!or(?!i[sz]))|cookie|session|header|hook|signature|licen[cs]e|login|bearer|private|phrase|mnemonic"
    r"|connection|access|account"
    r"|(?:^|_)(?:pw|psk|sk|pin|t?otp|sig|salt|sas|pat|sid|dsn|conn|cert|hmac|nonce|api|user|value)(?:_|$)"
)
_ORDINARY_NAME = re.compile(
    r"(?:filter|obs|observation|info|state|goal|reward|action|mask|image|pixels?|render|sort)_keys?"
    r"|(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|max|min|num|n)_(?:tokens?|keys|passes|values?)(?:_id)?"
)
_QUANTITY_NAME = re.compile(r"seed|max|min|limit|steps|size|reward|bonus|penalty|cost|balance|value|timeout|port")

# Letters as language has them, in one case or in CamelCase, or a short number. Random text seldom fits.
_LETTERS = r"(?!\w*[b-df-hj-np-tv-xz]{6})(?:[a-z]{1,14}|[A-Z]{1,8})?(?:[A-Z][a-z]{2,13}|No|My|To|Of|In|On|Up|By)*"
_WORD = re.compile(rf"{_LETTERS}(?:\d{{1,3}}[a-zA-Z]?)?|\d{{1,4}}(?:(?:x\d{{1,4}})*|min|ms)")
_FILE_WORD = re.compile(rf"{_WORD.pattern}|{_LETTERS}\d{{1,8}}")
_NUMBER = r"[-+]?\d{1,5}(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_NUMBERS = re.compile(rf"[\[(]?{_NUMBER}(?:[,:] ?{_NUMBER})*[\])]?|\d{{4}}-\d\d-\d\d[\d :T]{{0,9}}")
_CLASS = re.compile(r"([a-z_][a-z_\d.]*)[.:][A-Z][A-Za-z]{1,30}\d?[a-z]?")
_MAP_ROW = re.compile(r"[SFHG\W]+")  # FrozenLake's letters, or none
_ADDRESS = re.compile(r"(?:[a-z]+://)?([\w.-]+)(?::\d{1,5})?/?")
_PATH = re.compile(r"(?:[A-Za-z]:|~)?[\w. -]*(?:[/\\][\w. -]*)+|[\w.-]+\.[a-z][a-z\d]{0,6}")
_IMPORT_PATH = re.compile(r"[\w.:/<>-]+")
MAX_WORDS, MAX_LETTERS, MAX_DIGITS = 3, 24, 12  # More may be a passphrase or the number of a card.
MAX_PATH = 4_096


class Secrecy(Enum):
    HARMLESS = auto()
    DOUBTFUL = auto()
    SECRET = auto()


def judge_text(names: Sequence[str], text: str) -> Secrecy:
    """`names` are those of the setting and of the groups that hold it."""
    if _ONLY_REFERENCES.fullmatch(text) and (not text or "${LIT_RL_" in text):
        return Secrecy.HARMLESS
    masked = REFERENCE.sub("***", text)
    if scrub_secrets(masked) != masked or (masked == text and any(_names_a_secret(name, text) for name in names)):
        return Secrecy.SECRET
    if any(map(is_suspect, names)):
        harmless = len(text) <= 3
    elif names and names[-1] == "words":  # a word list, as Wordle saves it
        harmless = all(word.isalpha() and len(word) <= 20 for word in text.split())
    else:
        harmless = is_plain(REFERENCE.sub("x", text))
    return Secrecy.HARMLESS if harmless else Secrecy.DOUBTFUL


def judge_number(names: Sequence[str], number: int) -> Secrecy:
    name, digits = _snake_case(names[-1] if names else ""), str(abs(number))
    if "passw" in name and _SECRET_NAME.search(name):
        return Secrecy.SECRET
    if len(digits) < 4 or _QUANTITY_NAME.search(name):
        return Secrecy.HARMLESS
    doubtful = any(map(is_suspect, names)) or len(digits.rstrip("0")) >= 9
    return Secrecy.DOUBTFUL if doubtful else Secrecy.HARMLESS


def is_suspect(name: str) -> bool:
    """Whether a secret might go by this name. One letter, as in `-p`, says nothing of what follows it."""
    return bool(re.fullmatch(r"-[abd-zA-Z]", name) or _SUSPECT_NAME.search(_ORDINARY_NAME.sub("", _snake_case(name))))


def is_plain(text: str) -> bool:
    """Whether text is a few words, numbers, a host or a path."""
    if len(text) <= 4 or _MAP_ROW.fullmatch(text) or (len(text) <= 64 and _NUMBERS.fullmatch(text)):
        return True
    if is_path(text):
        return is_name(_beyond_the_disk(re.sub(r"^[A-Za-z]:", "", text)), _FILE_WORD)
    if named := _CLASS.fullmatch(text):
        return is_name(named[1]) and ("." in named[1] or not is_suspect(text))
    if address := _ADDRESS.fullmatch(text):
        text = address[1]
    text = text.strip("<>[]")
    words = re.findall(r"[^\W\d_]{2,}", text)
    few = len(words) <= MAX_WORDS and len(text) <= MAX_LETTERS and sum(map(str.isdigit, text)) <= MAX_DIGITS
    return few and is_name(text) and not (text not in words and is_suspect(text))  # such as sk-..., or my-api-key


def is_name(text: str, form: re.Pattern[str] = _WORD) -> bool:
    """Whether text is words and separators, as the name of an argument is."""
    return all(
        form.fullmatch(word) or (word.isalpha() and not word.isascii()) for word in re.split(r"[-_. /\\]+", text)
    )


def is_path(text: str) -> bool:
    return len(text) <= MAX_PATH and bool(_PATH.fullmatch(text))


def is_import_path(text: str) -> bool:
    return bool(_IMPORT_PATH.fullmatch(text)) and "://" not in text


def _names_a_secret(name: str, text: str) -> bool:
    """A token may also be a piece in a game, or a word of a vocabulary."""
    if not _SECRET_NAME.search(name):
        return False
    if not name.lower().endswith("token") or _ACCESS_TOKEN.search(name):
        return True
    return not (len(text) <= 4 or (text.strip("<>[]|/").isalpha() and len(text) <= 8))


def _beyond_the_disk(text: str) -> str:
    """The end of a path that does not exist. What does exist is no secret, however random its name."""
    path = PurePath(os.path.expanduser(text))
    missing = takewhile(lambda each: not os.path.exists(each), [path, *path.parents])
    return "/".join(each.name for each in missing)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d]+", "_", name).lower()
