"""Wordle's feedback, and what a player learns from it. Words are arrays of letters from 0 to 25, [..., L]."""

from collections.abc import Sequence

import numpy as np

GREY, YELLOW, GREEN = 0, 1, 2
MARKS = "-YG"
TURNS = 6
_LETTERS = np.arange(26, dtype=np.uint8)
_COUNTS = np.array([1, 2])[:, None]  # Networks are told whether a letter comes at least once, and at least twice.


def encode(words: Sequence[str]) -> np.ndarray:
    return np.frombuffer("".join(words).encode("ascii"), np.uint8).reshape(len(words), -1) - ord("a")


def feedback(guess: np.ndarray, answer: np.ndarray) -> np.ndarray:
    """The colour of each letter. Greens claim their letters first, and then yellows do, from left to right."""
    guess, answer = np.moveaxis(guess, -1, 0), np.moveaxis(answer, -1, 0)
    misses = [g != a for g, a in zip(guess, answer, strict=True)]
    colours = []
    for i, letter in enumerate(guess):
        unclaimed = np.zeros(misses[0].shape, np.int8)
        for j, miss in enumerate(misses):
            unclaimed += miss & (answer[j] == letter)
            if j < i:
                unclaimed -= miss & (guess[j] == letter)
        colours.append(np.where(misses[i], (unclaimed > 0).astype(np.int8), np.int8(GREEN)))
    return np.stack(colours, axis=-1)


def pattern(colours: np.ndarray) -> np.ndarray:
    """Each row of colours as one number."""
    dtype = np.min_scalar_type(3 ** colours.shape[-1])
    return colours.astype(dtype) @ (3 ** np.arange(colours.shape[-1])).astype(dtype)


def letter_features(words: np.ndarray) -> np.ndarray:
    """[W, F]: which letter is at each place, and which letters come at least once and twice."""
    placed = words[..., None] == _LETTERS
    return np.concatenate([placed, placed.sum(1, keepdims=True) >= _COUNTS], axis=1).reshape(len(words), -1)


class Knowledge:
    """What the feedback so far has shown in each of N games. It never sees an answer."""

    def __init__(self, games: int, length: int) -> None:
        self.green = np.zeros((games, length, 26), bool)
        self.ruled_out = np.zeros((games, length, 26), bool)
        self.at_least = np.zeros((games, 26), np.int8)  # a lower bound on each letter's count
        self.exact = np.zeros((games, 26), bool)  # whether that bound is the exact count
        self.turn = np.zeros(games, np.int64)

    def forget(self, games: np.ndarray | slice) -> None:
        for array in (self.green, self.ruled_out, self.at_least, self.exact, self.turn):
            array[games] = 0

    def learn(self, guess: np.ndarray, colours: np.ndarray, accepted: np.ndarray | bool = True) -> None:
        """A guess that was not accepted uses up the turn and shows nothing."""
        placed = (guess[..., None] == _LETTERS) & np.reshape(accepted, (-1, 1, 1))
        colours = colours[..., None]
        self.green |= placed & (colours == GREEN)
        self.at_least = np.maximum(self.at_least, (placed & (colours != GREY)).sum(1, dtype=np.int8))
        self.exact |= (placed & (colours == GREY)).any(1)
        absent = self.exact & (self.at_least == 0)
        self.ruled_out |= (placed & (colours != GREEN)) | absent[:, None]
        self.turn += 1

    def allows_in_hard_mode(self, guess: np.ndarray) -> np.ndarray:
        """Greens must stay in their places, and every letter that has been found must be used."""
        placed = guess[..., None] == _LETTERS
        return ~(self.green & ~placed).any((1, 2)) & (placed.sum(1) >= self.at_least).all(1)

    def observation(self) -> np.ndarray:
        """[N, F] bits: greens, letters ruled out at each place, lower and upper bounds on counts, and the turn."""
        reached = self.at_least[:, None] >= _COUNTS
        letters = np.concatenate([self.green, self.ruled_out, reached, self.exact[:, None] & ~reached], axis=1)
        turn = self.turn[:, None] == np.arange(TURNS + 1)
        return np.concatenate([letters.reshape(len(turn), -1), turn], axis=1).view(np.int8)
