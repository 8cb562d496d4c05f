"""Fixed opponents for PettingZoo's board games. Among equally good moves, each picks one with `np.random`."""

from functools import cache
from typing import Any

import numpy as np

Cells = frozenset[int]


@cache
def _lines(rows: int, columns: int, length: int) -> list[Cells]:
    """Every straight line of `length` cells, which are numbered row by row."""
    lines = [
        [(row + step * down, column + step * right) for step in range(length)]
        for row, column in np.ndindex(rows, columns)
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    ]
    inside = (line for line in lines if all(0 <= row < rows and 0 <= column < columns for row, column in line))
    return [frozenset(row * columns + column for row, column in line) for line in inside]


def _pieces(observation: Any) -> tuple[Cells, Cells]:
    """The cells of the player who is to move, and those of the other."""
    own, other = (frozenset(np.flatnonzero(observation["observation"][..., side]).tolist()) for side in (0, 1))
    return own, other


@cache
def _tictactoe_value(own: Cells, other: Cells) -> int:
    """1, 0 or -1 for the player who has just moved, with perfect play from then on."""
    if any(line <= own for line in _lines(3, 3, 3)):
        return 1
    return -max((_tictactoe_value(other | {cell}, own) for cell in {*range(9)} - own - other), default=0)


def perfect_tictactoe(observation: Any, mask: np.ndarray) -> int:
    own, other = _pieces(observation)
    values = {cell: _tictactoe_value(own | {cell}, other) for cell in np.flatnonzero(mask).tolist()}
    return int(np.random.choice([cell for cell, value in values.items() if value == max(values.values())]))


def connect_four_lookahead(observation: Any, mask: np.ndarray) -> int:
    """Takes a win in one move, or else blocks one, or else plays at random."""
    own, other = _pieces(observation)
    legal, heights = np.flatnonzero(mask).tolist(), observation["observation"].sum((0, 2))
    for pieces in (own, other):
        grown = {column: pieces | {int(5 - heights[column]) * 7 + column} for column in legal}
        if urgent := [column for column in legal if any(line <= grown[column] for line in _lines(6, 7, 4))]:
            return int(np.random.choice(urgent))
    return int(np.random.choice(legal))
