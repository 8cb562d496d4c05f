"""Wordle's rules and rewards, vectorised over games, and its environments, which take the arguments of `Games`."""

from collections import deque
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from lit_rl.tasks.batched import Task, TaskEnv, TaskVectorEnv
from lit_rl.tasks.wordle.rules import GREEN, MARKS, TURNS, Knowledge, encode, feedback, letter_features, pattern
from lit_rl.tasks.wordle.words import DEFAULT_LIST, MAX_WORDS, WordList, read_words
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError

LOSSES_KEPT = 2_000


class Games(Task):
    """The state and the rewards of `count` games. An action is an index into `guesses`.

    Args:
        answers: The words that can be the answer. A bundled list of common words by default.
        guesses: The words that can be played. The answers are added to them.
        vocabulary_size: Keep only this many answers, from the start of their list.
        hard_mode: A guess must use what has been found. One that does not is refused, which uses up the turn.
        loss_penalty: Each guess costs 1, and a lost game this much more.
        shaping: In training, a guess also earns this much times the log of the factor by which it cuts the possible
            answers.
        retry_lost: In training, this share of games takes its answer from recent lost games.
    """

    run_state = ("_lost",)
    episode_state = (
        *("answer", "played", "accepted", "won", "_possible", "_log_possible"),
        *(f"knowledge.{name}" for name in ("green", "ruled_out", "at_least", "exact", "turn")),
    )

    def __init__(
        self,
        count: int,
        answers: WordList | None = None,
        guesses: WordList | None = None,
        vocabulary_size: int | None = None,
        hard_mode: bool = False,
        loss_penalty: float = 1.0,
        shaping: float = 0.3,
        retry_lost: float = 0.0,
    ) -> None:
        every_answer = read_words("answers", DEFAULT_LIST if answers is None else answers)
        size = checks.optional(checks.count, "vocabulary_size", vocabulary_size) or len(every_answer)
        if size > len(every_answer):
            raise ConfigError(f"vocabulary_size is {size:,}, but there are only {len(every_answer):,} answers.")
        self.answers, self.length = every_answer[:size], len(every_answer[0])
        extra = [] if guesses is None else read_words("guesses", guesses, self.length)
        self.guesses = list(dict.fromkeys([*extra, *self.answers]))
        if len(self.guesses) > MAX_WORDS:
            raise ConfigError(
                f"The answers and guesses are {len(self.guesses):,} words, but the limit is {MAX_WORDS:,}. "
                "Shorten the lists, or keep only the first answers with vocabulary_size."
            )
        self.hard_mode = checks.one_of("hard_mode", hard_mode, (True, False))
        self.loss_penalty = checks.non_negative("loss_penalty", loss_penalty)
        self.shaping = checks.non_negative("shaping", shaping)
        self.retry_lost = checks.fraction("retry_lost", retry_lost)
        self.saved_lists = {"answers": {"words": " ".join(every_answer)}}
        self.saved_lists |= {"guesses": {"words": " ".join(extra)}} if extra else {}

        self.count, self.knowledge = count, Knowledge(count, self.length)
        self.guess_letters, self.answer_letters = encode(self.guesses), encode(self.answers)
        self.observation_space = spaces.MultiBinary(self.knowledge.observation().shape[1])
        self.action_space: spaces.Discrete = spaces.Discrete(len(self.guesses))
        self.answer = np.zeros(count, np.int64)
        self.played = np.zeros((count, TURNS), np.int64)
        self.accepted = np.zeros((count, TURNS), bool)
        self.won = np.zeros(count, bool)
        self._possible = np.ones((count, size), bool)
        self._log_possible = np.zeros(count)
        self._lost: deque[int] = deque(maxlen=LOSSES_KEPT)
        self._order: tuple[int, int] | None = None  # in evaluation, the first game's answer and the stride
        self._games_started = np.zeros(count, np.int64)
        self._patterns: np.ndarray | None = None

    def set_evaluation(self, copy: int, copies: int) -> None:
        """Turn shaping off, and go through the answers in order, split among all games of all the copies."""
        self.shaping, self._order = 0.0, (copy * self.count, copies * self.count)

    def on_seeded_reset(self) -> None:
        self._games_started[:] = 0
        self._lost.clear()

    def start(self, games: np.ndarray, rng: np.random.Generator) -> None:
        if self._order is None:
            self.answer[games] = rng.integers(len(self.answers), size=len(games))
            if self._lost:
                retried = games[rng.random(len(games)) < self.retry_lost]
                self.answer[retried] = [self._lost[index] for index in rng.integers(len(self._lost), size=len(retried))]
        else:
            first, stride = self._order
            self.answer[games] = (first + games + stride * self._games_started[games]) % len(self.answers)
        self._games_started[games] += 1
        self.knowledge.forget(games)
        self._possible[games], self._log_possible[games] = True, np.log(len(self.answers))

    def play(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        action = np.asarray(action)
        if action.min() < 0 or action.max() >= len(self.guesses):
            raise ValueError(f"An action must be the index of one of the {len(self.guesses)} guesses, not {action}.")
        guess, knowledge, games = self.guess_letters[action], self.knowledge, np.arange(self.count)
        accepted = knowledge.allows_in_hard_mode(guess) if self.hard_mode else np.ones(self.count, bool)
        self.played[games, knowledge.turn], self.accepted[games, knowledge.turn] = action, accepted
        colours = feedback(guess, self.answer_letters[self.answer])
        knowledge.learn(guess, colours, accepted)
        self.won = (colours == GREEN).all(1)
        lost = ~self.won & (knowledge.turn == TURNS)
        self._lost.extend(self.answer[lost].tolist())
        reward = -1.0 - self.loss_penalty * lost
        if self.shaping:
            reward += self.shaping * self._narrow(action, colours, accepted)
        return reward, self.won | lost

    def observe(self) -> np.ndarray:
        return self.knowledge.observation()

    def _narrow(self, action: np.ndarray, colours: np.ndarray, accepted: np.ndarray) -> np.ndarray:
        """The log of the factor by which each guess cuts the answers that are still possible."""
        if self._patterns is None:
            self._patterns = _all_patterns(tuple(self.guesses), tuple(self.answers))
        fits = self._patterns[action] == pattern(colours)[:, None]
        fits[~accepted] = True
        self._possible &= fits
        before = self._log_possible
        self._log_possible = np.log(np.bitwise_count(np.packbits(self._possible, axis=1)).sum(1))
        return before - self._log_possible

    def summaries(self, over: np.ndarray) -> dict[str, np.ndarray]:
        """The win rate and the number of guesses. In evaluation, also the answer and the guesses as text."""
        turns = self.knowledge.turn
        summary = {"win_rate": self.won.astype(float), "mean_guesses": np.where(self.won, turns, TURNS + 1.0)}
        if self._order is not None:
            texts: Any = np.full((3, self.count), "", object)
            for game in over.nonzero()[0]:
                played = " ".join(self.guesses[action] for action in self.played[game, : turns[game]])
                texts[:, game] = self.answers[self.answer[game]], played, "won" if self.won[game] else "lost"
            summary |= dict(zip(("goal", "guesses", "result"), texts, strict=True))
        return summary

    def render(self, game: int) -> str:
        """A line for each guess, with G for green, Y for yellow and - for grey."""
        turns, answer, lines = self.knowledge.turn[game], self.answer[game], []
        for action, accepted in zip(self.played[game, :turns], self.accepted[game], strict=False):
            marks = "".join(MARKS[c] for c in feedback(self.guess_letters[action], self.answer_letters[answer]))
            lines.append(f"{self.guesses[action].upper()}  {marks if accepted else 'refused in hard mode'}")
        if turns == TURNS and not self.won[game]:
            lines.append(f"The word was {self.answers[answer].upper()}.")
        return "\n".join(lines)


@lru_cache(maxsize=1)
def _all_patterns(guesses: tuple[str, ...], answers: tuple[str, ...]) -> np.ndarray:
    """The feedback pattern of each guess for each answer, [guesses, answers], computed in blocks that fit the cache."""
    answer_letters = np.asfortranarray(encode(answers))
    blocks = np.array_split(encode(guesses), len(guesses) // 64 + 1)
    return np.concatenate([pattern(feedback(block[:, None], answer_letters[None])) for block in blocks])


class WordleEnv(TaskEnv):
    """One game. `reset(options={"answer": word})` sets the answer."""

    make_task = Games
    task: Games

    @property
    def saved_kwargs(self) -> dict[str, Any]:
        return self.task.saved_lists

    @property
    def action_features(self) -> np.ndarray:
        """Each word's letters, and whether it can be the answer."""
        games = self.task
        return np.column_stack([letter_features(games.guess_letters), np.isin(games.guesses, games.answers)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed=seed)
        if options and "answer" in options:
            self.task.answer[0] = self.task.answers.index(options["answer"].lower())
        return result


class WordleVectorEnv(TaskVectorEnv):
    make_task = Games
