"""The benchmark of the defaults judges rows as its page says, and goes on where it stopped."""

import importlib
import sys
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("defaults")


def test_a_row_holds_with_its_median_at_the_floor_and_at_most_one_miss(suite):
    row = suite.Row("CartPole-v1", "DQN", 1, floor=5)
    assert [row.holds(scores) for scores in ([5, 5, 5, 5, 0], [9, 9, 9, 4, 4], [4])] == [True, False, False]


def test_a_finished_run_is_kept_and_shown(suite, monkeypatch, capsys):
    monkeypatch.setattr(suite, "ROWS", [row := suite.Row("CartPole-v1", "PPO", 20, 475)])
    monkeypatch.setattr(suite, "EPISODES", 1)
    line = suite.Run("lit_rl-other-units", row, 1).finish()
    score = float(line[4])
    assert 8 <= score < 475  # in the task's own units

    stale = [*line[:3], "other defaults", "500", "1"]
    Path("results.csv").write_text("\n".join(["header", ",".join(line), ",".join(stale)]))
    monkeypatch.setattr(suite, "run_jobs", None)  # Nothing is left to train.
    monkeypatch.setattr(
        sys, "argv", "defaults.py --libraries lit_rl-other-units --seeds 1 --results results.csv".split()
    )
    suite.main()
    assert f"| **{score:.{2 if score < 10 else 0}f}**, 0/1," in capsys.readouterr().out
