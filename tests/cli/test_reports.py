"""`lit-rl compare` and `lit-rl plot`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import lit_rl
from quick_tasks import options

from lit_rl.cli.experiments.curves import read_curves
from lit_rl.cli.experiments.groups import find_runs
from lit_rl.cli.experiments.plot import band_of


def train(folder, *args, seeds=(1,)):
    for seed in seeds:
        assert lit_rl("train", *args, "--seed_everything", seed, "--run_dir", f"runs/{folder}/seed-{seed}") == 0


def compared(capsys, *args):
    capsys.readouterr()
    assert lit_rl("compare", "runs", "--episodes", 4, *args) == 0
    return capsys.readouterr()


def test_all_runs_play_the_same_episodes_and_only_those_of_one_task_are_compared(capsys):
    train("one", *options(noise=1), seeds=(1, 2))
    train("many", *options(noise=1), "--model.num_envs", 3)
    train("other", *options(noise=1, reward=10))
    shutil.copytree("runs/one/seed-1", "runs/one/seed-9")
    output = compared(capsys, "--json")
    many, one, other = json.loads(output.out)
    assert [(row["name"], row["runs"]) for row in (many, one, other)] == [("many", 1), ("one", 2), ("other", 1)]
    assert [many["return_mean"], one["iqm"], other["return_mean"] - 10] == pytest.approx([one["return_mean"]] * 3)
    assert (many["low"], many["chance_to_beat"], other["chance_to_beat"]) == (None, {"one": 0.5}, {})
    assert one["low"] < one["return_mean"] < one["high"]  # The runs agree, but other episodes would not.
    assert all(text in output.err for text in ("seed-9 has the settings and the seed", "too few seeds", "not compared"))
    again = json.loads(compared(capsys, "--json", "--seed", 1, "--env_kwargs.reward", 0).out)
    assert {len(row["chance_to_beat"]) for row in again} == {2}
    assert again[0]["return_mean"] != one["return_mean"]


def test_each_format_has_the_scores_and_keeps_names_as_text(capsys):
    wrapper = "[{class_path: gymnasium.wrappers.ClipReward, init_args: {min_reward: -9, max_reward: -2}}]"
    train("=1+1", *options(reward=-1), seeds=(1, 2, 3))
    train("a|<b>", *options(reward=-1), "--model.wrappers", wrapper, seeds=(1, 2, 3))
    Path("runs/a|<b>/seed-3/checkpoints/last.ckpt").write_text("damaged")
    better, worse = csv.DictReader(compared(capsys, "--csv").out.splitlines())
    assert (better["name"], better["return_mean"], worse["high"]) == ("'=1+1", "-1.0", "-2.0")
    assert (better["chance_to_beat a|<b>"], worse["chance_to_beat =1+1"]) == ("1.0", "0.0")
    markdown = compared(capsys, "--format", "markdown").out
    assert r"=1+1 is better than a\|\<b\>" in markdown
    assert "| 3 | -2.000 | -2.000 | -2.000 to -2.000 | 0% |  |" in markdown
    text = compared(capsys, "--checkpoint", "last")
    assert "seed-3 is left out" in text.err
    assert "too few seeds to tell whether =1+1 is better than a|<b>" in text.out


def test_plot_groups_runs_by_config(capsys):
    for seed, args in enumerate([options(), options(), options(reward=1)]):
        assert lit_rl("train", *args, "--seed_everything", seed, "--run_dir", f"runs/{seed}") == 0
    Path("runs/0/metrics.csv").write_text("env_steps,eval/return,time/seconds\n5,0,1\n10,1,2\n20,,3\n30,3,4\n")
    Path("runs/1/metrics.csv").write_text("env_steps,eval/return,time/seconds\n10,5,1\n20,6,2\n40,9,3\n")
    runs = find_runs([Path("runs"), Path("runs/0")])
    _, (pair, single) = read_curves(runs)
    assert [each.tolist() for each in pair.aligned()] == [[10, 30], [[1, 3], [5, 7.5]]]
    assert pair.aligned(smoothing=2)[1].tolist() == [[0.5, 2], [5, 6.5]]
    assert [each.tolist() for each in read_curves(runs, None, "seconds")[1][0].aligned()] == [
        [1, 2, 3],
        [[0, 1, 2], [5, 6, 9]],
    ]
    assert len(single.points) == 1

    assert lit_rl("plot", "runs", "-o", "curves.svg") == 0
    assert all(text in Path("curves.svg").read_text() for text in ("null (2 runs)", "reward 1", "Pays", "their range"))
    args = "--labels _a $b$ --title <T> --smoothing 2 --x_axis seconds --band interval -o curves.svg".split()
    assert lit_rl("plot", "runs", *args) == 0
    expected = "_a (2 runs)", "$b$ (1 run)", "&lt;T&gt;", "latest 2 points", "seconds of training", "95% confidence"
    assert all(text in Path("curves.svg").read_text() for text in expected)
    assert lit_rl("plot", "runs", "--metric", "eval/retrun") == lit_rl("plot", "nowhere") == 2
    assert lit_rl("plot", "runs", "--labels", "a") == 2
    said = capsys.readouterr().err
    assert ("Did you mean eval/return?" in said, "each of these 2 lines" in said) == (True, True)


def test_the_bands():
    values = np.array([1.0, 2.0, 6.0])
    assert band_of(values, "range") == (1, 6)
    assert band_of(values, "interval") == pytest.approx((3 - 6.572, 3 + 6.572), abs=1e-3)  # 4.303 * sqrt(7 / 3)
