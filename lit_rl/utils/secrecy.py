"""Classifies a setting as harmless, doubtful or secret.

No list of secrets' names is complete, so text is harmless only if it has a plain form, such as a word or a path. A
setting's name can only make it less public than its form allows.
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
    r"(?<![a-z])(?:(?:filter|obs|observation|info|state|goal|reward|action|mask|image|pixels?|render|sort)_keys?"
    r"|(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|max|min|num|n)_(?:tokens?|keys|passes|values?)(?:_id)?)"
)
_QUANTITY_NAME = re.compile(r"(^|_)(limit|step|size|reward|bonus|penalty|cost|balance|timeout|port)s?$")
_LONG_NUMBER_NAME = re.compile(r"(^|_)(seeds?|steps|size|interval|starts)(_|$)")

# Pronounceable letters, in one case or in CamelCase, or a short number. Random text seldom matches.
_LETTERS = r"(?!\w*[b-df-hj-np-tv-xz]{6})(?:[a-z]{1,14}|[A-Z]{1,8})?(?:[A-Z][a-z]{2,13}|No|My|To|Of|In|On|Up|By)*"
_DATE = r"(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?[0-3]\d"
_WORD = re.compile(rf"{_LETTERS}(?:\d{{1,3}}[a-zA-Z]?)?|\d{{1,4}}(?:(?:x\d{{1,4}})*|min|ms)|(?:\d\d?[a-z]){{2}}")
_TIMESTAMP = re.compile(
    rf"(?<!\d){_DATE}(?:[T _-]\d\d(?:[:-]?\d\d){{1,2}}(?:\.\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d)?)?(?!\d)"
)
_FORMAT_FIELD = re.compile(r"%[-+0]?\d?(?:\.\d)?[a-zA-Z]:?|\{[a-z_]{0,14}(?::[\d.,<>+]{0,5}[a-z%]?)?\}")
_FILE_WORD = re.compile(rf"{_WORD.pattern}|{_LETTERS}\d{{1,8}}")
_NUMBER = r"[-+]?\d{1,5}(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_NUMBERS = re.compile(rf"[\[(]?{_NUMBER}(?:[,:] ?{_NUMBER})*[\])]?")
_CLASS = re.compile(r"([a-z_][a-z_\d.]*)[.:][A-Z][A-Za-z]{1,30}\d?[a-z]?")
_MAP_ROW = re.compile(r"[SFHG\W]+")  # FrozenLake's tiles, or only punctuation
_ADDRESS = re.compile(r"(?:[a-z]+://)?([\w.-]+)(?::\d{1,5})?/?")
_PATH = re.compile(r"(?:[A-Za-z]:|~)?[\w. -]*(?:[/\\][\w. -]*)+|[\w.-]+\.[a-z][a-z\d]{0,6}")
_IMPORT_PATH = re.compile(r"[\w.:/<>-]+")
MAX_WORDS, MAX_LETTERS, MAX_DIGITS = 3, 24, 12  # Anything longer may be a passphrase or a card number.
MAX_PATH = 4_096


class Secrecy(Enum):
    HARMLESS = auto()
    DOUBTFUL = auto()
    SECRET = auto()


def judge_text(names: Sequence[str], text: str) -> Secrecy:
    """`names` are the keys that lead to the text, outermost first."""
    if _ONLY_REFERENCES.fullmatch(text) and (not text or "${LIT_RL_" in text):
        return Secrecy.HARMLESS
    masked = REFERENCE.sub("***", text)
    if scrub_secrets(masked) != masked or (masked == text and any(_names_a_secret(name, text) for name in names)):
        return Secrecy.SECRET
    if any(map(is_suspect, names)):
        harmless = len(text) <= 3
    elif names and names[-1] == "words" and is_word_list(text.split()):  # as Wordle saves it
        harmless = True
    else:
        harmless = is_plain(REFERENCE.sub("x", text))
    return Secrecy.HARMLESS if harmless else Secrecy.DOUBTFUL


def judge_number(names: Sequence[str], number: int) -> Secrecy:
    *groups, name = [_snake_case(each).removesuffix("_value") for each in names] or [""]
    if "passw" in name and _SECRET_NAME.search(name):
        return Secrecy.SECRET
    digits, suspect = str(abs(number)), any(map(is_suspect, [*groups, name]))
    may_be_a_pin = len(digits) >= 4 and suspect and not _QUANTITY_NAME.search(name)
    may_be_a_card = len(digits.rstrip("0")) >= 9 and (suspect or not _LONG_NUMBER_NAME.search(name))
    return Secrecy.DOUBTFUL if may_be_a_pin or may_be_a_card else Secrecy.HARMLESS


def is_word_list(words: Sequence[object]) -> bool:
    """Whether these are words of one length, as in a word game."""
    return all(isinstance(word, str) and word.isalpha() and len(word) == len(str(words[0])) <= 20 for word in words)


def may_be_recovery_phrase(words: Sequence[object]) -> bool:
    """A wallet's recovery phrase has 12 to 25 short lower-case words."""
    short = (isinstance(word, str) and re.fullmatch("[a-z]{3,8}", word) for word in words)
    return 12 <= len(words) <= 25 and all(short) and not is_word_list(words)


def is_suspect(name: str) -> bool:
    """Whether a secret might have this name. A one-letter option such as `-p` counts, since it could mean anything."""
    return bool(re.fullmatch(r"-[abd-zA-Z]", name) or _SUSPECT_NAME.search(_ORDINARY_NAME.sub("", _snake_case(name))))


def is_plain(text: str) -> bool:
    """Whether text is a few words, numbers, a host or a path. Dates and format fields may be part of it."""
    if len(text) <= 4 or _MAP_ROW.fullmatch(text) or (len(text) <= 64 and _NUMBERS.fullmatch(text)):
        return True
    if is_path(text):
        return is_name(_missing_part(re.sub(r"^[A-Za-z]:", "", text)), _FILE_WORD)
    if (rest := _FORMAT_FIELD.sub("_", _TIMESTAMP.sub("_", text))) != text:
        return is_plain(rest)
    if named := _CLASS.fullmatch(text):
        return is_name(named[1]) and ("." in named[1] or not is_suspect(text))
    if address := _ADDRESS.fullmatch(text):
        text = address[1]
    text = text.strip("<>[]")
    words = re.findall(r"[^\W\d_]{2,}", text)
    few = len(words) <= MAX_WORDS and len(text) <= MAX_LETTERS and sum(map(str.isdigit, text)) <= MAX_DIGITS
    return few and is_name(text) and not (text not in words and is_suspect(text))  # such as sk-..., or my-api-key


def is_name(text: str, form: re.Pattern[str] = _WORD) -> bool:
    """Whether text has only words and separators, like an argument's name."""
    words = re.split(r"[-_. /\\]+", text)
    return all(form.fullmatch(word) or (word.isalpha() and not word.isascii()) for word in words)


def is_path(text: str) -> bool:
    return len(text) <= MAX_PATH and bool(_PATH.fullmatch(text))


def is_import_path(text: str) -> bool:
    return bool(_IMPORT_PATH.fullmatch(text)) and "://" not in text


def _names_a_secret(name: str, text: str) -> bool:
    """Whether the name marks the text as a secret. A short `token` may be a game piece or a vocabulary entry."""
    if not _SECRET_NAME.search(name):
        return False
    if not name.lower().endswith("token") or _ACCESS_TOKEN.search(name):
        return True
    return not (len(text) <= 4 or (text.strip("<>[]|/").isalpha() and len(text) <= 8))


def _missing_part(text: str) -> str:
    """The part of a path that does not exist on disk. An existing file's name is no secret, however random it is."""
    path = PurePath(os.path.expanduser(text))
    missing = takewhile(lambda each: not os.path.exists(each), [path, *path.parents])
    return "/".join(each.name for each in missing)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d]+", "_", name).lower()
