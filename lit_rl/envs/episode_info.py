"""What the `info` of an episode's last step adds to the metrics."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, is_dataclass
from decimal import Decimal
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from lit_rl.envs.hooks import SUMMARY
from lit_rl.envs.spaces.masks import MASK

CUT = "cut_by_evaluation"  # in the `info` of the step at which evaluation's limit ended an episode
ENDING = "episode_ending"  # the key of an `Ending` in the last `info` of a sub-environment
STATISTICS = "episode"  # where RecordEpisodeStatistics and Stable-Baselines3's Monitor put a return and a length
# How deep the search goes into nested dicts, and how many entries it reads of each one outside the summary.
DEPTH, WIDTH = 4, 200
_NOT_METRICS = (SUMMARY, MASK, CUT, "TimeLimit.truncated", "terminal_observation", "final_observation", "final_obs")
_SB3_NAMES = {"is_success": "success_rate"}

Score = tuple[float, int]  # a game's return and length


@dataclass(slots=True)
class Ending:
    """A last step's `info` in plain values. A vector environment would split a dict, but passes this on whole.

    Attributes:
        summary: The names and values in `episode_summary`.
        numbers: The other numbers.
        score: The return and length of the game so far, if the environment keeps them.
        cut: Whether evaluation's step limit ended the episode.
    """

    summary: list[tuple[str, float | str]]
    numbers: list[tuple[str, float]]
    score: Score | None
    cut: bool


NOTHING = Ending([], [], None, False)


def read_ending(info: Mapping[Any, Any], score: Score | None = None) -> Ending:
    summary = _entries(info.get(SUMMARY), "", DEPTH)
    numbers = [] if len(info) == (SUMMARY in info) else list(_numbers(info, "", DEPTH))
    return Ending(summary, numbers, score or _reported_score(info.get(STATISTICS)), CUT in info)


def endings(info: dict[str, Any], ended: np.ndarray) -> list[Ending]:
    """The `Ending` of each environment that has `ended`, from a vector environment's `info`."""
    final = info.get("final_info", {})
    if not isinstance(final, dict):  # one dict for each environment
        return [read_ending(final[env] or {}) for env in ended]
    if ENDING in final:
        return [ending or NOTHING for ending in final[ENDING][ended]]
    # The rest of `info` describes the new episodes. Gymnasium's vector wrappers put their statistics there too.
    outer = {key: info[key] for key in (SUMMARY, f"_{SUMMARY}", STATISTICS, f"_{STATISTICS}") if key in info}
    if not final and not outer:
        return [NOTHING] * len(ended)
    return [read_ending(row) for row in _unbatch(outer | final, ended, len(info["_final_obs"]), DEPTH + 1)]


def plain_summary(info: dict[str, Any], ended: np.ndarray) -> dict[str, list[float]] | None:
    """`episode_summary` as columns, if `info` has nothing else and every value is a finite float. Otherwise None.

    This is several times as fast as `endings`, which matters for a vector environment with short episodes.
    """
    final = info.get("final_info", {})
    if type(final) is not dict or final.keys() - {SUMMARY, f"_{SUMMARY}", MASK, f"_{MASK}"}:
        return None
    if type(summary := final.get(SUMMARY, {})) is not dict or SUMMARY in info or STATISTICS in info:
        return None
    if f"_{SUMMARY}" in final and not np.asarray(final[f"_{SUMMARY}"])[ended].all():
        return None
    columns = {}
    for name, column in summary.items():
        if type(name) is not str or type(column) is not np.ndarray or column.shape != (len(info["_final_obs"]),):
            return None
        values = column[ended].tolist()
        if column.dtype.kind == "f" and math.isfinite(sum(values)):
            columns[name] = values
        elif not (column.dtype.kind == "b" and name[:1] == "_" and name[1:] in summary and all(values)):
            return None
    return columns


def as_score(total: Any, length: Any) -> Score | None:
    total, length = _plain(total), _plain(length)
    return (total, int(length)) if type(total) is type(length) is float and length > 0 else None


def _reported_score(statistics: Any) -> Score | None:
    return as_score(statistics.get("r"), statistics.get("l")) if isinstance(statistics, dict) else None


def _plain(value: Any) -> Any:
    """Any kind of single number as a float, or as None if it is not finite. All else is left as it is."""
    if type(value) is not float:
        if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:  # an array or a tensor
            value = value.item()
        if not isinstance(value, int | float | Real | Decimal):
            return value
        try:
            value = float(value)
        except OverflowError:
            return None
    return value if math.isfinite(value) else None


def _entries(summary: Any, prefix: str, depth: int) -> list[tuple[str, float | str]]:
    if type(summary) is not dict:
        if is_dataclass(summary) and not isinstance(summary, type):
            summary = asdict(summary)
        elif hasattr(summary, "_asdict"):
            summary = summary._asdict()
        elif not isinstance(summary, Mapping):
            summary = {SUMMARY: summary}
    entries: list[tuple[str, float | str]] = []
    for key, value in summary.items():
        if type(value := _plain(value)) is float:
            entries.append((f"{prefix}{key}", value))
        elif depth and isinstance(value, Mapping):
            entries += _entries(value, f"{prefix}{key}/", depth - 1)
        elif value is not None:
            entries.append((f"{prefix}{key}", str(value)))
    return entries


def _numbers(info: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in islice(info.items(), WIDTH):
        if (name := str(key)) in _NOT_METRICS or name.startswith("_"):
            continue
        if type(value := _plain(value)) is float:
            yield prefix + _SB3_NAMES.get(name, name), value
        elif depth and isinstance(value, Mapping) and not _reported_score(value):
            yield from _numbers(value, f"{prefix}{name}/", depth - 1)


def _unbatch(info: dict[Any, Any], ended: np.ndarray, count: int, depth: int) -> list[dict[Any, Any]]:
    """A dict for each that has `ended`, of `count` environments. Gymnasium's `_name` marks those with a `name`."""
    rows: list[dict[Any, Any]] = [{} for _ in range(len(ended))]
    masks = {key: f"_{key}" for key in info if f"_{key}" in info and np.asarray(info[f"_{key}"]).dtype == bool}
    for key, column in info.items():
        if key == MASK or key in masks.values():
            continue
        if isinstance(column, dict):
            values = _unbatch(column, ended, count, depth - 1) if depth else [None] * len(rows)
        elif type(column) is np.ndarray and column.shape == (count,):
            values = column[ended].tolist()
        elif isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0:
            values = [column[env] if len(column) == count else None for env in ended.tolist()]
        else:
            values = [column] * len(rows)
        given = np.asarray(info[masks[key]])[ended].tolist() if key in masks else [True] * len(rows)
        for row, value, has in zip(rows, values, given, strict=True):
            if has:
                row[key] = value
    return rows
