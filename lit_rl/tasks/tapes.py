"""The algorithmic tasks of OpenAI Gym 0.18: read a tape of symbols, and write a target that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from lit_rl.tasks.batched import Task, TaskEnv, TaskVectorEnv
from lit_rl.utils import checks

LAST_LEVEL = 30
LONGEST = LAST_LEVEL + 2


@dataclass(frozen=True)
class Rules:
    """One task. `source(position, length)` is the cell of the tape that holds the target's symbol at `position`."""

    base: int  # how many symbols there are
    first_level: int
    window: int  # how many episodes in a row must be good enough for a promotion
    tolerance: float  # how far their returns may fall short of the target's length
    reward_threshold: float
    source: Callable[[np.ndarray, np.ndarray], np.ndarray]
    passes: int = 1  # how many times the target runs over the tape
    repeats: int = 1  # how many times in a row each symbol is on the tape


def _forward_back_forward(position: np.ndarray, length: np.ndarray) -> np.ndarray:
    return np.minimum(position % (2 * length), 2 * length - 1 - position % (2 * length))


RULES = {
    "Copy": Rules(5, 2, 10, 1.0, 25, lambda position, length: position),
    "RepeatCopy": Rules(5, 2, 50, 0.1, 75, _forward_back_forward, passes=3),
    "DuplicatedInput": Rules(5, 2, 10, 1.0, 9, lambda position, length: 2 * position, repeats=2),
    "Reverse": Rules(2, 1, 50, 0.1, 25, lambda position, length: length - 1 - position),
}


class Tapes(Task):
    """Episodes of one task. They share a curriculum, whose level is kept even by a reset with a seed.

    Args:
        task: A name in `RULES`.
        level: The shortest tape at the start. The task's own first level by default.
    """

    run_state = ("level", "streak", "dealt_at", "earned", "target_length")
    episode_state = ("tape", "length", "head", "written", "clock")

    def __init__(self, count: int, task: str, level: int | None = None) -> None:
        self.count, self.task = count, checks.one_of("task", task, RULES)
        base = self.rules.base
        self.observation_space = spaces.Discrete(base + 1)
        self.action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2), spaces.Discrete(base)])
        self.level = self.rules.first_level if level is None else checks.count("level", level, maximum=LAST_LEVEL)
        self.streak = 0  # good episodes in a row at this level
        self.dealt_at = np.zeros(count, np.int64)  # the level of each episode, or 0 before the first
        self.tape = np.full((count, LONGEST + 1), base)  # The last cell is always blank.
        self.length, self.target_length, self.head, self.written, self.clock = np.zeros((5, count), np.int64)
        self.earned = np.zeros(count)
        self._rows = np.arange(count)

    @property
    def rules(self) -> Rules:
        return RULES[self.task]

    def set_evaluation(self, copy: int, copies: int) -> None:
        self.level = LAST_LEVEL

    def start(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        rules = self.rules
        self._promote(rows)
        symbols = np.maximum((self.level + rng.integers(3, size=len(rows))) // rules.repeats, 1)
        drawn = rng.integers(rules.base, size=(len(rows), LONGEST // rules.repeats)).repeat(rules.repeats, axis=1)
        self.length[rows], self.target_length[rows] = symbols * rules.repeats, symbols * rules.passes
        self.tape[rows, :LONGEST] = np.where(np.arange(LONGEST) < self.length[rows, None], drawn, rules.base)
        self.head[rows] = self.written[rows] = self.clock[rows] = self.earned[rows] = 0
        self.dealt_at[rows] = self.level

    def _promote(self, rows: np.ndarray) -> None:
        rules = self.rules
        passed = self.target_length[rows] - self.earned[rows] <= rules.tolerance
        for level, good in zip(self.dealt_at[rows].tolist(), passed.tolist(), strict=True):
            if level == self.level:  # Episodes that began at an easier level prove nothing about this one.
                self.streak = self.streak + 1 if good else 0
            if self.streak >= rules.window and self.level < LAST_LEVEL:
                self.level, self.streak = self.level + 1, 0

    def play(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        move, write, symbol = map(np.asarray, action)
        self.clock += 1
        wanted = self._cell(self.rules.source(self.written, self.length))
        right, wrong = (write == 1) & (symbol == wanted), (write == 1) & (symbol != wanted)
        self.written += right
        self.head += 2 * move - 1
        late = self.clock > self.length + self.target_length + 4
        reward = np.where(late, -1.0, right - 0.5 * wrong)
        self.earned += reward
        return reward, late | wrong | (self.written == self.target_length)

    def observe(self) -> np.ndarray:
        return self._cell(self.head)

    def _cell(self, position: np.ndarray) -> np.ndarray:
        return self.tape[self._rows, np.minimum(np.maximum(position, -1), LONGEST)]

    def summaries(self, over: np.ndarray) -> dict[str, np.ndarray]:
        solved = self.earned == self.target_length
        return {"level": self.dealt_at.astype(float), "success_rate": solved.astype(float)}

    def render(self, row: int) -> str:
        def spell(symbols: np.ndarray) -> str:
            return "".join(chr(ord("A") + symbol) for symbol in symbols)

        length, head = int(self.length[row]), int(self.head[row])
        target = spell(self.tape[row, self.rules.source(np.arange(self.target_length[row]), np.asarray(length))])
        margin = max(-head, 1)
        return (
            f"tape    {' ' * margin}{spell(self.tape[row, :length])}\n"
            f"head    {' ' * (margin + head)}^\n"
            f"target  {' ' * margin}{target}\n"
            f"written {' ' * margin}{target[: self.written[row]]}\n"
        )


class TapeEnv(TaskEnv):
    make_task = Tapes


class TapeVectorEnv(TaskVectorEnv):
    make_task = Tapes
