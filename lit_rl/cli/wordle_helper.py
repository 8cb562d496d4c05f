"""Suggesting guesses for a live game of Wordle."""

import re

import numpy as np

from lit_rl.deploy.policy import Policy
from lit_rl.tasks.wordle.games import Games
from lit_rl.tasks.wordle.rules import GREEN, GREY, TURNS, YELLOW, Knowledge, encode, feedback

_COLOURS = dict.fromkeys("g2🟩", GREEN) | dict.fromkeys("y1🟨", YELLOW) | dict.fromkeys("-._bx0⬛⬜", GREY)

INTRO = """\
Type the colours that each guess gets: g for green, y for yellow and - for grey, as in -y--g.
If you played another word, type it first, as in crane -y--g. Ctrl-D quits."""


def suggest(policy: Policy, games: Games) -> None:
    print(INTRO)
    knowledge, possible = Knowledge(1, games.length), games.answer_letters
    for turn in range(1, TURNS + 1):
        suggestion = games.guesses[policy(knowledge.observation()[0])]
        try:
            guess, colours, possible = _ask(f"Guess {turn}: {suggestion.upper()}\ncolours> ", suggestion, possible)
        except EOFError:
            return print()
        if (colours == GREEN).all():
            return print(f"Solved in {turn}.")
        knowledge.learn(guess, colours)
    print("Out of guesses.")


def _ask(prompt: str, suggestion: str, possible: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The word played, its colours, and the answers that fit. The answers serve only to catch typos."""
    length = len(suggestion)
    form = re.compile(rf"(?:([a-z]{{{length}}})\s+)?((?:[{re.escape(''.join(_COLOURS))}]\s*){{{length}}})")
    doubted = None
    while True:
        if not (typed := form.fullmatch(input(prompt).strip().lower())):
            print(f"Give {length} colours out of g, y and -, after the word if it was not {suggestion.upper()}.")
            continue
        guess = encode([typed[1] or suggestion])
        colours = np.array([[_COLOURS[mark] for mark in typed[2] if not mark.isspace()]])
        fitting = possible[(feedback(guess, possible) == colours).all(1)]
        if len(fitting) or not len(possible) or (colours == GREEN).all() or typed[0] == doubted:
            return guess, colours, fitting
        doubted = typed[0]
        print("No answer in this run's word list fits the colours so far. Correct them, or repeat them to go on.")
