"""Games for two: the sides, the pool of opponents, the fixed opponents, and a person in the terminal."""

import io
import sys

import numpy as np
import pytest
import torch
from gymnasium.wrappers import FlattenObservation
from helpers import fit, lit_rl, small
from pettingzoo.classic.tictactoe.tictactoe import raw_env as TicTacToe
from resuming import NEW_EPISODES, assert_identical, broken_and_whole

from lit_rl import A2C, DQN, PPO, Policy, evaluate
from lit_rl.envs.multi_agent.two_players import TwoPlayerGame
from lit_rl.tasks.opponents import connect_four_lookahead, perfect_tictactoe
from lit_rl.utils.errors import ConfigError

PERFECT = {"opponent": "lit_rl.tasks.opponents:perfect_tictactoe"}


def first_free(obs, mask):
    return int(np.argmax(mask))


def test_the_agent_plays_each_side_in_turn_and_is_paid_for_the_opponents_move_too():
    env, played = TwoPlayerGame(TicTacToe(), first_free), []
    for seed in (0, None):
        (obs, info), rewards, over = env.reset(seed=seed), [], False
        while not over:
            obs, reward, over, _, info = env.step(first_free(obs, info["action_mask"]))
            rewards.append(reward)
        played.append((rewards, info["episode_summary"]["win"]))
    assert played == [([0, 0, 0, 1], True), ([0, 0, -1], False)]  # The first player gets the cells 2, 4 and 6.


@pytest.mark.parametrize("seed", range(3))
def test_an_evaluation_has_as_many_games_on_each_side(seed):
    assert evaluate(first_free, TicTacToe, 6, seed=seed, num_envs=6, env_kwargs={"opponent": first_free})["win"] == 0.5


def test_perfect_play_draws_with_itself_and_never_loses():
    game = "pettingzoo:classic/tictactoe-v3"
    assert evaluate(perfect_tictactoe, game, 10, env_kwargs=PERFECT)["draw"] == 1
    against_random = evaluate(perfect_tictactoe, game, 60)
    assert against_random["loss"] == 0 < against_random["draw"] < against_random["win"]


@pytest.mark.parametrize(
    ("own", "other", "move"), [([0, 1, 2], [4, 5, 6], 3), ([0, 0, 1], [6, 6, 6], 6), ([2] * 3, [6] * 3, 2)]
)
def test_the_lookahead_takes_a_win_before_it_blocks_one(own, other, move):
    board = np.zeros((6, 7, 2), np.int8)
    for side, columns in enumerate((own, other)):
        for column in columns:
            board[5 - board[:, column].sum(), column, side] = 1
    assert {connect_four_lookahead({"observation": board}, np.ones(7)) for _ in range(9)} == {move}


def test_opponents_are_the_latest_copies_of_the_policy():
    options = {"pool_size": 2, "interval": 20, "randomness": 0}
    model = fit(small(DQN, TicTacToe, total_steps=90, self_play=options, learning_rate=0.05, eval_episodes=2))
    pool, rng = model.opponents, np.random.default_rng(0)
    assert (pool.newest, list(pool.weights)) == (4, [2, 3, 4])
    assert {pool.draw(pool.newest, rng).number for _ in range(20)} == {3, 4}
    for number in (3, 4):
        torch.testing.assert_close(pool.player(number).state_dict(), pool.weights[number])
    obs, info = TwoPlayerGame(TicTacToe()).reset(seed=1)
    assert not torch.equal(pool.weights[3]["q.output.weight"], pool.weights[4]["q.output.weight"])
    opponent = pool.draw(pool.newest, rng)
    assert opponent(obs, info["action_mask"]) == Policy(pool.player(opponent.number))(obs)


def test_a_traced_opponent_follows_the_weights_that_are_loaded_into_it():
    model = fit(small(A2C, TicTacToe, total_steps=60, self_play={"pool_size": 1, "interval": 10}, compile=True))
    obs = model.layout.stack([TwoPlayerGame(TicTacToe()).reset(seed=1)[0]]) + (np.ones((1, 9), bool),)  # noqa: RUF005
    player, memory = model.opponents.player(6), np.zeros((1, 0), np.float32)
    traced = player.infer(player.probabilities, obs, memory)
    np.testing.assert_allclose(traced, player.infer_once(player.probabilities, obs, memory), atol=1e-6)


def test_the_mean_share_of_random_moves_is_the_setting():
    pool, rng = small(DQN, TicTacToe, self_play={"randomness": 0.3}).opponents, np.random.default_rng(0)
    assert np.mean([pool.draw(0, rng).epsilon for _ in range(2_000)]) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(DQN, {"frame_stack": 2}), (PPO, {"recurrent": True, "observe_action": True})]
)
def test_the_pool_is_saved_and_a_resume_is_exact(algorithm, settings, caplog):
    settings = settings | {"total_steps": 96, "num_envs": 2, "self_play": {"pool_size": 2, "interval": 14}}
    assert_identical(*broken_and_whole(lambda: small(algorithm, TicTacToe, **settings), [28, 62]))
    assert NEW_EPISODES not in caplog.text


def test_a_fixed_opponent_takes_the_place_of_the_pool():
    model = fit(small(A2C, TicTacToe, total_steps=40, env_kwargs=PERFECT))
    assert model.opponents is None
    assert max(model.reporter.episodes.recent_returns) <= 0


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"self_play": {}}, "turn-based"),
        ("CartPole-v1", {"env_kwargs": {"opponent": "random"}}, "no argument opponent"),
        (TicTacToe, {"self_play": {"pool": 3}}, "pool_size"),
        (TicTacToe, {"subprocesses": True}, "leave subprocesses false"),
        (TicTacToe, {"env_kwargs": {"opponent": "nobody"}}, "import path"),
        (TicTacToe, {"env_kwargs": {"opponent": lambda obs, mask: 0}}, "not a legal move"),
        (TicTacToe, {"wrappers": [FlattenObservation]}, "only one of the two players"),
        (TicTacToe, {"env_kwargs": {"side": 2}}, "side"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(ConfigError, match=message):
        fit(small(A2C, env, total_steps=40, **settings))


def test_a_person_plays_in_the_terminal(monkeypatch, capsys):
    options = "--config ppo/tictactoe --model.total_steps 64 --model.n_steps 2 --model.eval_episodes 2 --run_dir run"
    assert lit_rl("train", *options.split(), "--trainer.logger=false", "--model.compile=false") == 0
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(["x", *"012345678" * 5, "q"])))
    assert lit_rl("play", "run", "--env_kwargs.side", 1, "--episodes", 99) == 0
    said = capsys.readouterr().out
    assert "\n0 1 2\n3 4 5\n6 7 8\nYou are X. Your move (0 1 2 3 4 5 6 7 8): 'x' is not one of those moves." in said
    assert any(outcome in said for outcome in ("You win.", "You lose.", "A draw."))
