"""A person plays a game for two against a trained policy, in the terminal."""

from typing import Any

import numpy as np

from lit_rl.deploy.playback import Playback
from lit_rl.envs.multi_agent.two_players import TwoPlayerGame

MARKS = "XO"  # of the first and the second of the game's agents


class _Quit(Exception):
    pass


def play_against(playback: Playback, seed: int, games: int) -> None:
    """The person is the game's opponent. The sides alternate, unless the environment fixes them."""
    game = playback.env.unwrapped
    assert isinstance(game, TwoPlayerGame)
    game.opponent = lambda obs, mask: _ask(game, obs, mask)
    try:
        for number in range(1, games + 1):
            print(f"Game {number} of {games}. Type q to stop.")
            list(playback.play(seed if number == 1 else None))
            print(_picture(game, game.game.observe(game.game.possible_agents[1 - game.side])))
            outcome = "You lose." if playback.total > 0 else "You win." if playback.total < 0 else "A draw."
            print("The game was cut short." if playback.cut else outcome, end="\n\n")
    except _Quit, EOFError:
        print()


def _ask(game: TwoPlayerGame, obs: Any, mask: Any) -> int:
    space: Any = game.action_space
    legal = [str(space.start + index) for index in (range(space.n) if mask is None else np.flatnonzero(mask))]
    print(_picture(game, obs))
    while (typed := input(f"You are {_name(game, obs)}. Your move ({' '.join(legal)}): ").strip()) not in legal:
        if typed.lower() in ("q", "quit"):
            raise _Quit
        print(f"{typed!r} is not one of those moves.")
    return int(typed)


def _name(game: TwoPlayerGame, obs: Any) -> str:
    drawn = game.render_mode != "ansi" and _board(obs) is not None
    return MARKS[1 - game.side] if drawn else game.game.possible_agents[1 - game.side]


def _board(obs: Any) -> np.ndarray | None:
    """PettingZoo's simple board games have a plane for the observer's pieces, and one for the other player's."""
    planes = np.asarray(obs.get("observation") if isinstance(obs, dict) else obs)
    return planes if planes.ndim == 3 and planes.shape[2] == 2 else None


def _picture(game: TwoPlayerGame, obs: Any) -> str:
    """The game's own text, or else the board, or else the person's observation as it is."""
    if game.render_mode == "ansi":
        return str(game.render())
    if (planes := _board(obs)) is None:
        return str(obs)
    (rows, columns, _), moves = planes.shape, getattr(game.action_space, "n", 0)
    empty = np.arange(moves).reshape(rows, columns).astype(str) if moves == rows * columns else "."
    cells = np.where(planes[..., 0], MARKS[1 - game.side], np.where(planes[..., 1], MARKS[game.side], empty)).tolist()
    lines = [*cells, list(map(str, range(columns)))] if moves == columns else cells
    return "\n" + "\n".join(" ".join(cell.rjust(len(str(moves))) for cell in line) for line in lines)
