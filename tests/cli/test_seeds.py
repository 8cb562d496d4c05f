"""`lit-rl train --seeds`."""

import signal
from pathlib import Path

import psutil
import pytest
import torch
from helpers import lit_rl, script, summary, weights
from quick_tasks import options, wait_for_trouble
from wandb_record import OfflineRun

LAST = "checkpoints/last.ckpt"


def test_each_seed_has_the_weights_of_its_own_command_and_all_are_one_wandb_group(capfd):
    args = "--model PPO --model.env CartPole-v1 --model.total_steps 100 --model.compile false".split()
    assert lit_rl("train", *args, "--seeds", 1, 2, 2, "--workers", 2, "--run_dir", "runs/c") == 0
    said = capfd.readouterr().err
    assert ("runs/c/seed-2: 100 steps" in said, "Trained for" in said) == (True, False)
    assert lit_rl("train", *args, "--seed_everything", 2, "--run_dir", "alone", "--trainer.logger", "false") == 0
    first, second = (weights(run / LAST) for run in sorted(Path("runs/c").iterdir()))
    torch.testing.assert_close(second, weights(f"alone/{LAST}"), rtol=0, atol=0)
    assert not torch.equal(*(list(each.values())[-1] for each in (first, second)))
    records = [OfflineRun(folder) for folder in sorted(Path("runs/c").glob("*/wandb/offline-run-*"))]
    assert [(record.group, record.name) for record in records] == [("c", "seed-1"), ("c", "seed-2")]


def test_the_same_command_finishes_what_is_left_and_other_settings_are_refused(capsys):
    Path("trouble-1").write_text("raise")
    Path("trouble-2").write_text("die")
    assert lit_rl("train", *(args := [*options("Troubled", 30), "--seeds", 1, 2, 3])) == 1
    said, (folder,) = capsys.readouterr().err, Path("runs").iterdir()
    assert all(text in said for text in ("The simulator broke", "killed by signal 9", "2 of 3 runs failed"))
    finished = (folder / "seed-3" / LAST).stat().st_mtime_ns
    for file in Path().glob("trouble-*"):
        file.unlink()
    assert lit_rl("train", *args) == 0
    assert [summary(run)["env_steps"] for run in folder.iterdir()] == [30] * 3
    assert (folder / "seed-3" / LAST).stat().st_mtime_ns == finished
    for seed in (1, 4):
        assert lit_rl("train", *args, "--run_dir", folder, "--model.gamma", 0.5, "--seeds", seed) == 2
        assert "another model.gamma" in capsys.readouterr().err
    assert lit_rl("train", *args, "--model.total_steps", 40) == 0
    assert summary(folder / "seed-3")["env_steps"] == 40


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_all_runs_save_and_end_with_the_command(stop, code):
    for seed in (1, 2):
        Path(f"trouble-{seed}").write_text("slow")
    args = *options("Troubled", 10_000), "--seeds", 1, 2, 3, "--workers", 2, "--run_dir", "c"
    with script("train.py", *args) as command:
        workers = [psutil.Process(pid) for pid in wait_for_trouble(2)]
        command.send_signal(stop)
        assert "Traceback" not in command.communicate(timeout=60)[1]
    assert command.returncode == code
    assert [each for each in psutil.wait_procs(workers, 0.5)[1] if each.status() != "zombie"] == []
    assert [(run.name, (run / LAST).exists()) for run in sorted(Path("c").iterdir())] == [
        ("seed-1", True),
        ("seed-2", True),
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--seeds 1 2 --model.gamma 7", "gamma must be"),
        ("--seeds 1.5", "whole number"),
        ("--seeds 1 --workers 0", "--workers must be"),
        ("--seeds 1 --seed_everything 1", "not both"),
        ("--seeds 1 --resume a", "repeat the command"),
        ("--workers 2", "several --seeds"),
    ],
)
def test_bad_options_are_refused_once_and_leave_nothing(args, message, capsys):
    assert lit_rl("train", *options(), *args.split()) == 2
    assert (capsys.readouterr().err.count(message), list(Path().iterdir())) == (1, [])
