"""Score the last checkpoints of runs of the configs ppo/tictactoe and ppo/connect_four."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from pettingzoo.classic.tictactoe.tictactoe import raw_env

from lit_rl import Policy, evaluate, load_policy
from lit_rl.core.saving.checkpoint import LAST

CONNECT_FOUR, GAMES = "pettingzoo:classic/connect_four-v3", 500


def outcomes(policy: Policy, side: int, moves: tuple[int, ...] = ()) -> Iterator[int]:
    """The policy's reward in each game of tic-tac-toe that any opponent can play against it."""
    game = raw_env()
    game.reset()
    for move in moves:
        game.step(move)
    obs, _, over, *_ = game.last()
    if over:
        yield game.rewards[game.possible_agents[side]]
    else:
        for move in [policy(obs)] if len(moves) % 2 == side else obs["action_mask"].nonzero()[0].tolist():
            yield from outcomes(policy, side, (*moves, move))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    for run in parser.parse_args().runs:
        policy = load_policy(run / LAST)
        if policy.action_space.n == 9:
            for side in (0, 1):
                rewards = list(outcomes(policy, side))
                print(f"{run}, side {side}: loses {rewards.count(-1)} of the {len(rewards)} possible games")
        else:
            for opponent in ("random", "lit_rl.tasks.opponents:connect_four_lookahead"):
                wins = evaluate(policy, CONNECT_FOUR, GAMES, env_kwargs={"opponent": opponent})["win"]
                print(f"{run}: wins {wins:.1%} of {GAMES} games against {opponent}")


if __name__ == "__main__":
    main()
