import json
import re
import shlex
import shutil
from itertools import islice, product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import lit_rl, metrics, script
from wandb_record import OfflineRun

from lit_rl import A2C, load_policy
from lit_rl.tasks.wordle.rules import MARKS, encode, feedback
from lit_rl.tasks.wordle.words import DEFAULT_LIST, read_words
from lit_rl.utils.errors import ConfigError

WORDLE = "lit_rl/Wordle-v0"
WORDS = ["speed", "abide", "erase", "eerie", "those", "crane", "whose", "chose"]


def marks(guess, answer):
    return "".join(MARKS[colour] for colour in feedback(*encode([guess, answer])))


def by_the_rules(guess, answer):
    unclaimed = [a for g, a in zip(guess, answer, strict=True) if g != a]
    result = ""
    for g, a in zip(guess, answer, strict=True):
        result += "G" if g == a else "Y" if g in unclaimed else "-"
        if result[-1] == "Y":
            unclaimed.remove(g)
    return result


def game(answer, *guesses, **settings):
    """The environment, and the results of its steps."""
    env = gym.make(WORDLE, answers=WORDS, render_mode="ansi", **{"shaping": 0} | settings)
    env.reset(options={"answer": answer})
    return env, [env.step(WORDS.index(guess)) for guess in guesses]


@pytest.mark.parametrize(
    ("guess", "answer", "expected"),
    [("speed", "abide", "--Y-Y"), ("speed", "erase", "Y-YY-"), ("eerie", "those", "----G")],
)
def test_feedback_with_repeated_letters(guess, answer, expected):
    assert marks(guess, answer) == expected


@pytest.mark.parametrize("length", [1, 3, 5, 7])
def test_feedback_follows_the_rules_on_random_words(length):
    words = ["".join(letters) for letters in np.random.default_rng(length).choice(list("abc"), (400, length))]
    assert all(marks(g, a) == by_the_rules(g, a) for g, a in zip(words[::2], words[1::2], strict=True))


def test_it_passes_gymnasiums_checks():
    check_env(gym.make(WORDLE, vocabulary_size=50).unwrapped)


def test_a_won_game():
    env, steps = game("erase", "speed", "erase")
    assert [step[1:4] for step in steps] == [(-1, False, False), (-1, True, False)]
    assert steps[-1][4] == {"episode_summary": {"win_rate": 1, "mean_guesses": 2}}
    assert env.render() == "SPEED  Y-YY-\nERASE  GGGGG"


def test_a_loss_counts_as_seven_and_a_win_on_the_sixth_guess_as_six():
    env, steps = game("erase", *["crane"] * 6)
    assert (sum(step[1] for step in steps), steps[-1][2]) == (-7, True)
    assert steps[-1][4]["episode_summary"] == {"win_rate": 0, "mean_guesses": 7}
    assert env.render().endswith("The word was ERASE.")
    assert game("erase", *["crane"] * 5, "erase")[1][-1][4]["episode_summary"] == {"win_rate": 1, "mean_guesses": 6}


def test_shaping_pays_for_the_log_of_the_cut():
    _, steps = game("those", "eerie", "those", shaping=0.5)  # EERIE leaves THOSE, WHOSE and CHOSE of the eight
    assert [step[1] for step in steps] == pytest.approx([-1 + 0.5 * np.log(8 / 3), -1 + 0.5 * np.log(3)])


def test_the_observation_depends_on_the_feedback_alone():
    seen = {}
    for answer in WORDS:
        for guess in WORDS:
            obs = game(answer, guess)[1][0][0].tobytes()
            assert seen.setdefault((guess, marks(guess, answer)), obs) == obs
    assert len(set(seen.values())) == len(seen) < len(WORDS) ** 2


def test_hard_mode_refuses_a_guess_that_ignores_a_hint():
    env, steps = game("those", "eerie", "speed", "crane", "whose", "chose", hard_mode=True)
    assert env.render().splitlines() == [
        "EERIE  ----G",
        "SPEED  refused in hard mode",
        "CRANE  ----G",
        "WHOSE  -GGGG",
        "CHOSE  -GGGG",
    ]
    assert (steps[0][0] != steps[1][0]).sum() == 2  # only the turn has moved
    assert "refused" in game("abide", "speed", "crane", hard_mode=True)[0].render()  # The yellow D is missing.


@pytest.mark.parametrize("hard_mode", [False, True])
def test_the_vector_form_plays_as_single_games_do(hard_mode):
    settings = {"answers": WORDS, "hard_mode": hard_mode}
    envs, rng = gym.make_vec(WORDLE, 4, **settings), np.random.default_rng(0)
    singles, games = [gym.make(WORDLE, **settings) for _ in range(4)], envs.unwrapped.task
    obs, _ = envs.reset(seed=0)
    over = np.ones(4, bool)
    for _ in range(60):
        for index in over.nonzero()[0]:
            assert np.array_equal(singles[index].reset(options={"answer": WORDS[games.answer[index]]})[0], obs[index])
        actions = rng.integers(len(WORDS), size=4)
        obs, reward, over, _, info = envs.step(actions)
        for index, single in enumerate(singles):
            its_obs, *rest = single.step(actions[index])[:3]
            assert np.array_equal(its_obs, info["final_obs"][index] if over[index] else obs[index])
            assert rest == [reward[index], over[index]]


@pytest.mark.parametrize("settings", [{}, {"wrappers": [gym.wrappers.RecordEpisodeStatistics]}])
def test_evaluation_plays_each_answer_once_and_without_shaping(settings):
    evaluator = A2C(WORDLE, env_kwargs={"answers": WORDS}, eval_num_envs=3, **settings).eval_envs
    for seed in (0, 1):
        played = evaluator.play(len(WORDS), np.random.SeedSequence(seed))
        result = played.summary()
        assert sorted(episode["goal"] for episode in played) == sorted(WORDS)
        assert result["mean_guesses"] == -result["return_mean"]


def test_lost_answers_come_back_in_training():
    env, _ = game("erase", *["crane"] * 6, retry_lost=0.5)
    answers = [env.reset() and env.unwrapped.task.answer[0] for _ in range(800)]
    assert np.mean(np.equal(answers, WORDS.index("erase"))) == pytest.approx(0.5 + 0.5 / 8, abs=0.06)


def test_the_lists_set_the_word_length_and_the_actions():
    games = gym.make(WORDLE, answers=["cat", "dog", "owl"], guesses=["ant", "dog"], vocabulary_size=2).unwrapped.task
    assert (games.length, games.answers, games.guesses) == (3, ["cat", "dog"], ["ant", "dog", "cat"])


def test_the_default_list():
    words = read_words("answers", DEFAULT_LIST)
    assert len(words) > 2_000
    assert {"crane", "glass", "speed"} <= set(words)
    assert not {"cakes", "baked", "tried", "xviii"} & set(words)
    assert "Kevin Atkinson" in DEFAULT_LIST.with_name("NOTICE").read_text()


def test_a_list_reads_the_same_however_it_was_saved():
    Path("words.txt").write_bytes(b"\xef\xbb\xbfCRANE\r\n\r\n  Those \r\ncrane\r\nabide")
    assert read_words("answers", "words.txt") == ["crane", "those", "abide"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"crane\n\ncat\n", "words.txt, line 3: 'cat' has 3 letters"),
        (b"crane\nca-ke\n", "words.txt, line 2: 'ca-ke' is not one word"),
        ("crane\nnaïve\n".encode(), "line 2: 'naïve'"),
        ("crane\n".encode("utf-16"), "not UTF-8"),
        (b"\n", "no words"),
        (b"\nWords\ncrane\n", "starts with a header, 'Words'"),
        (b"word\ncrane\n", "starts with a header"),
        pytest.param(b"crane\n" * 200_000, "the limit is 1 MB", id="huge"),
    ],
)
def test_a_bad_list_is_named_with_its_line(content, message):
    Path("words.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        A2C(WORDLE, env_kwargs={"answers": "words.txt"})


def test_a_list_that_is_too_long_to_play_is_refused_unless_it_is_cut():
    Path("words.txt").write_text("\n".join(map("".join, islice(product("abcdefghij", repeat=5), 60_000))) + "\nwords")
    for lists in ({"answers": "words.txt"}, {"answers": ["aaaaa"], "guesses": "words.txt"}):
        with pytest.raises(ConfigError, match="60,001 words, but the limit is 20,000"):
            gym.make(WORDLE, **lists)
    assert gym.make(WORDLE, answers="words.txt", vocabulary_size=9).action_space.n == 9


@pytest.fixture
def run(tmp_path_factory):
    """A copy of a run on a word list that has since been removed. It is trained once."""
    trained = tmp_path_factory.getbasetemp() / "wordle_run"
    if not trained.exists():
        Path("words.txt").write_text("\n".join(WORDS))
        options = "--config a3c/wordle_small --model.env_kwargs '{answers: words.txt}' --model.total_steps 3e4"
        assert lit_rl("train", *shlex.split(f"{options} --trainer.logger false --seed_everything 0 --run_dir new")) == 0
        Path("words.txt").unlink()
        Path("new").rename(trained)
    return shutil.copytree(trained, "run")


def test_a_run_works_after_its_word_list_has_gone(run, capsys):
    assert lit_rl("evaluate", run, "--json", "--episodes", len(WORDS)) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["win_rate"] == 1
    assert result["mean_guesses"] <= 2.25
    assert load_policy(run).action_space.n == len(WORDS)
    assert lit_rl("train", "--resume", run, "--model.total_steps", 32_000, "--model.compile", "false") == 0
    assert {"episode/win_rate", "episode/mean_guesses", "eval/win_rate", "eval/mean_guesses"} <= metrics(run)[0].keys()

    assert lit_rl("play", run, "--episodes", 2) == 0
    said = capsys.readouterr().out
    assert said.count("GGGGG") == len(re.findall(r"(\d) steps, return -\1\n", said)) == 2


def test_suggestions_solve_a_live_game_and_survive_typos(run, capsys, monkeypatch):
    typed = iter(["", "gyg", "yyyyy", "CRANE - - - - G"])  # two slips, impossible colours, and a word of one's own

    def colours(prompt):
        return next(typed) if "Guess 1" in prompt else marks(prompt.split()[2].lower(), "whose")

    monkeypatch.setattr("builtins.input", colours)
    assert lit_rl("play", run, "--suggest") == 0
    said = capsys.readouterr().out
    assert (said.count("Give 5 colours"), said.count("No answer in"), said.count("Solved in")) == (2, 1, 1)


def test_suggestions_go_on_when_the_answer_is_not_in_the_list(run, capsys, monkeypatch):
    typed = iter(["yyyyy", "yyyyy", "-----", "ggggg"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    assert lit_rl("play", run, "--suggest") == 0
    assert capsys.readouterr().out.endswith("Solved in 3.\n")


def test_sampled_games_reach_wandb_as_a_table():
    options = "--config a3c/wordle_small --model.total_steps 2e3 --model.compile false --run_dir run"
    process = script("train.py", *shlex.split(options), env={"WANDB_DATA_DIR": "staging", "WANDB_CACHE_DIR": "cache"})
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    (folder,) = Path("run/wandb").glob("offline-run-*")
    assert any("eval/win_rate" in row for row in OfflineRun(folder).history)
    table = json.loads(next(folder.rglob("episodes_*.table.json")).read_text())
    assert table["columns"] == ["goal", "guesses", "result"]
    assert len(table["data"]) == 20
    assert all((guesses.split()[-1] == goal) == (result == "won") for goal, guesses, result in table["data"])
