"""Checksums of observations and of `info`, by which a resume tells whether an environment repeats itself."""

import re
import zlib
from collections import deque
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any
from uuid import UUID

import numpy as np
import torch

from lit_rl.envs.spaces.observations import Arrays

KEPT_BYTES = 64  # An observation's leaf of up to this size is kept whole, which is quicker than a checksum.
DEPTH, WIDTH = 4, 200  # how deep a checksum goes into nested values, and how many items it reads of each
# A name with one of these words measures how long something took, which differs even where an episode repeats itself.
_TIMING_WORDS = set(
    "t dt time times timer timing timings runtime walltime wall clock elapsed took duration latency "
    "seconds secs sec millis ms us ns fps sps".split()
)


def digests(frames: Arrays) -> list[np.ndarray]:
    """For each leaf of a batch of observations, the leaf itself or a checksum of each row."""
    return [leaf if leaf.nbytes <= KEPT_BYTES * len(leaf) else _row_checksums(leaf) for leaf in frames]


def _row_checksums(rows: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(rows)])


def info_checksum(info: Mapping[Any, Any]) -> float:
    """A number from 0 to 1 that depends on everything in `info` but timings, and is the same in every process."""
    return _checksum(info, DEPTH) % 2**32 / 2**32


def _checksum(value: Any, depth: int) -> int:
    if isinstance(value, (float, int)):
        return hash(value) if value == value else 0  # The hash of a NaN is its address.
    if type(value) is dict or isinstance(value, Mapping):
        total = 0
        for key, part in islice(value.items(), WIDTH if depth else 0):
            if (name := _name_checksum(key)) is not None:
                total += hash((name, _checksum(part, depth - 1)))
        return total
    if isinstance(value, np.ndarray | np.generic):
        return _checksum(value.tolist(), depth) if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if isinstance(value, str | bytes | Decimal | UUID | date):
        return zlib.crc32(ascii(value).encode())
    if isinstance(value, list | tuple | deque):
        return hash((len(value), *[_checksum(part, depth - 1) for part in islice(reversed(value), depth and WIDTH)]))
    if isinstance(value, torch.Tensor):
        return _checksum(value.flatten()[-WIDTH:].tolist(), 1)
    return _checksum(getattr(value, "__dict__", 0), min(depth, 1))  # It may be a whole simulator, so go no deeper.


@lru_cache(maxsize=1_024)
def _name_checksum(key: Any) -> int | None:
    """None for a timing, and for the echo of the action, which some environments fill at random in a reset."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key) if isinstance(key, str) else []
    return None if key == "action" or _TIMING_WORDS.intersection(map(str.lower, words)) else _checksum(key, 1)
