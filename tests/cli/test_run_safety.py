"""No run is lost or leaks: through kills, full disks, second processes, damaged files and secrets."""

import errno
import shlex
import signal
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit, lit_rl, metrics, script, small, summary, weights
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from probes import Breaks, Constant, Counter

from lit_rl import DQN, REINFORCE, load_policy
from lit_rl.callbacks import RunCheckpoints, checkpoints
from lit_rl.core.trainer import checkpoint_io
from lit_rl.data import replay
from lit_rl.utils import files
from lit_rl.utils.errors import ConfigError, SaveError, scrub
from lit_rl.utils.redaction import hide, hide_secrets, scrub_command

TRACED = "--model DQN --model.env CartPole-v1 --model.eval_episodes 1 --seed_everything 0 --trainer.logger false"
QUICK = f"{TRACED} --model.compile false"
LAST = Path("run/checkpoints/last.ckpt")


def train(options, *more):
    return lit_rl("train", *shlex.split(options), *more)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


def fit_in_folder(model, ckpt_path=None):
    return fit(model, ckpt_path, callbacks=[RunCheckpoints("run")], enable_checkpointing=True)


def watch_saves(monkeypatch, before=lambda saved: None):
    steps, write = [], checkpoint_io._write

    def spy(saved, path):
        if path.name == "last.ckpt":
            before(saved)
            steps.append(saved["lit_rl"]["env_steps"])
        write(saved, path)

    monkeypatch.setattr(checkpoint_io, "_write", spy)
    return steps


def test_kills_and_signals_change_neither_the_weights_nor_the_rows():
    options = f"{TRACED} --model.total_steps 4000 --model.log_interval 20"
    command = [*shlex.split(options), "--run_dir", "run"]
    for stop, rows in [(signal.SIGKILL, 30), (signal.SIGTERM, 65), (signal.SIGINT, 100)]:
        process = script("train.py", *command)
        wait_until(lambda rows=rows: Path("run/metrics.csv").exists() and len(metrics("run")) > rows, process)
        process.send_signal(stop)
        process.communicate(timeout=60)
        assert process.returncode != 0
        command = ["--resume", "run"]
    Path("run").rename("moved élsewhere")
    assert train("--resume 'moved élsewhere'") == train(options, "--run_dir", "whole") == 0
    for name in ("last", "best"):
        states = (weights(f"{run}/checkpoints/{name}.ckpt") for run in ("moved élsewhere", "whole"))
        torch.testing.assert_close(*states, rtol=0, atol=0)
    untimed = [
        [{k: v for k, v in row.items() if "time" not in k} for row in metrics(run)]
        for run in ("moved élsewhere", "whole")
    ]
    assert untimed[0] == untimed[1]


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_does_not_wait_for_an_evaluation(stop, code):
    options = f"{TRACED} --run_dir run --model.total_steps 1000 --model.eval_episodes 1e6 --model.log_interval 99"
    process = script("train.py", *shlex.split(options))
    wait_until(LAST.exists, process)
    time.sleep(0.3)
    process.send_signal(stop)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, summary("run")["env_steps"]) == (code, 100)
    assert "--resume run" in errors


@pytest.mark.parametrize("algorithm", [DQN, REINFORCE])
def test_the_run_is_saved_at_each_tenth_however_fast_it_goes(algorithm, monkeypatch):
    steps = watch_saves(monkeypatch)
    fit_in_folder(small(algorithm, lambda: Constant(length=70), total_steps=95, eval_interval=1_000))
    assert steps == [10, 19, 29, 38, 48, 57, 67, 76, 86, 95]


def test_a_slow_run_is_saved_by_the_clock(monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_SECONDS", 0)
    steps = watch_saves(monkeypatch)
    fit_in_folder(small(DQN, total_steps=100, eval_interval=4))
    assert len(steps) >= 25


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_an_error_and_leaves_the_previous_checkpoint(background, monkeypatch):
    monkeypatch.setattr(replay, "COPIED_BYTES", 0 if background else 2**25)
    save = torch.save

    def fill_up(saved, file):
        if saved["lit_rl"]["env_steps"] < 200:
            return save(saved, file)

        class Full:
            flush = file.flush

            def write(self, data):
                if file.tell() > 1_000:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return file.write(data)

        save(saved, Full())

    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(SaveError, match=r"last\.ckpt: No space left"):
        fit_in_folder(small(DQN))
    assert list(LAST.parent.iterdir()) == [LAST]
    assert torch.load(LAST, weights_only=True)["lit_rl"]["env_steps"] == 160


@pytest.mark.parametrize("other_saves", [False, True])
def test_a_slow_save_in_the_background_still_holds_the_moment_at_which_it_began(other_saves, monkeypatch):
    settings = {"buffer_size": 70, "frame_stack": 3, "num_envs": 2, "batch_size": 8, "normalize_observations": True}
    monkeypatch.setattr(replay, "COPIED_BYTES", 300)
    monkeypatch.setattr(files, "PIECE_BYTES", 1_000)
    threads, write = set(), checkpoint_io._write

    def dawdle(saved):
        threads.add(threading.current_thread())
        time.sleep(0.04)
        if saved["lit_rl"]["env_steps"] == 240:
            write(saved, Path("kept.ckpt"))

    watch_saves(monkeypatch, dawdle)
    callbacks = [RunCheckpoints("run"), ModelCheckpoint("other", every_n_train_steps=17)]
    whole = fit(small(DQN, Counter, **settings), callbacks=callbacks[: 1 + other_saves], enable_checkpointing=True)
    assert len(threads) > 1
    resumed = fit(small(DQN, Counter, **settings), ckpt_path="kept.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_most_of_a_large_replay_is_saved_without_a_copy_and_is_held_until_it_is_written(monkeypatch):
    monkeypatch.setattr(replay, "COPIED_BYTES", 0)
    dataset = small(DQN, buffer_size=640, total_steps=10**6, learning_starts=10**5).dataset
    dataset.clock.stop_at = 1_000
    list(dataset)
    pieces = dataset.buffer.get_state()["rings"]["frames.0"]
    assert sum(len(piece) for piece in pieces if not np.shares_memory(piece, dataset.buffer.frames[0])) == 20 + 1
    dataset.protect_during_save(writer := Future())
    dataset.clock.stop_at = 1_100
    (training := threading.Thread(target=list, args=[dataset])).start()
    training.join(0.2)
    assert training.is_alive()
    assert dataset.clock.env_steps <= 1_000 + 21
    writer.set_result(None)
    training.join()


def test_a_failing_run_is_saved_before_anything_that_could_hang_or_raise():
    breaks_too = LambdaCallback(on_exception=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(
            small(DQN, lambda: Breaks("raise")),
            callbacks=[breaks_too, (saver := RunCheckpoints("run"))],
            enable_checkpointing=True,
        )
    saver.teardown(None, None, "fit")
    assert torch.load(LAST)["lit_rl"]["env_steps"] == 49


def test_two_processes_cannot_write_one_folder(capsys, monkeypatch):
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.1)
    options = f"{QUICK} --run_dir run --model.total_steps 500 --model.env probes:Constant --model.env_kwargs.delay 0.01"
    process = script("train.py", *shlex.split(options))
    try:
        wait_until(LAST.exists, process)
        assert train("--resume run") == 2
        assert "Another process is writing to run" in capsys.readouterr().err
        with pytest.raises(ConfigError, match="Another process"):
            fit_in_folder(small(DQN, Constant))
    finally:
        process.kill()
        process.communicate()
    assert train("--resume run --model.env_kwargs.delay 0") == 0


def test_a_stop_on_a_logged_step_leaves_one_row_for_it():
    options = "--model.total_steps 300 --model.log_interval 10 --model.train_freq 1 --trainer.max_steps 20"
    train(f"{QUICK} --run_dir run {options}")
    assert train("--resume run --trainer.max_steps -1") == 0
    assert [int(row["env_steps"]) for row in metrics("run")] == list(range(10, 301, 10))


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda text: text + "3", 0),  # a row that a crash cut off
        (lambda text: "\ufeff" + text.rstrip(), 0),
        (lambda text: text + ",,,\r\n\r\n", 0),
        (lambda text: text.replace(",", ";"), 2),
    ],
)
def test_a_metrics_file_that_a_crash_or_a_spreadsheet_has_touched(spoil, code, capsys):
    train(f"{QUICK} --run_dir run --model.total_steps 100 --model.log_interval 10")
    path = Path("run/metrics.csv")
    path.write_bytes(spoilt := spoil(path.read_bytes().decode()).encode())
    assert train("--resume run --model.total_steps 200") == code
    if code:
        assert "must be comma-separated" in capsys.readouterr().err
        assert path.read_bytes() == spoilt
    else:
        assert [int(row["env_steps"]) for row in metrics("run")] == list(range(10, 201, 10))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_best_checkpoint_that_is_damaged_or_from_another_environment_is_kept_aside(damaged):
    make = lambda length, **more: small(DQN, Constant, env_kwargs={"length": length}, eval_episodes=1, **more)  # noqa: E731
    fit_in_folder(make(9, total_steps=50))
    if damaged:
        Path("run/checkpoints/best.ckpt").write_text("damaged")
    before = Path("run/checkpoints/best.ckpt").read_bytes()
    fit_in_folder(make(9 if damaged else 2, total_steps=100), LAST)
    assert Path("run/checkpoints/best-before-50.ckpt").read_bytes() == before
    assert torch.load("run/checkpoints/best.ckpt")["lit_rl"]["env_steps"] == 100


def test_no_secret_reaches_a_file_or_the_terminal(monkeypatch, capsys):
    secrets = {"WANDB_API_KEY": "f00d" * 10, "LIT_RL_API_KEY": "swordfish", "LIT_RL_SERVER": "db://me:hunter2@host/x"}
    Path("guarded.py").write_text(
        "from probes import Constant\n"
        "class Guarded(Constant):\n"
        "    def __init__(self, api_key, server):\n"
        "        assert (len(api_key), len(server)) == (9, 22)\n"
        "        super().__init__()\n"
    )
    options = "--model DQN --model.env guarded:Guarded --model.total_steps 50 --model.env_kwargs.api_key swordfish"
    options += " --model.env_kwargs.server=db://me:hunter2@host/x"
    process = script("train.py", *shlex.split(options), "--run_dir", "run", env={"WANDB_API_KEY": "f00d" * 10})
    said = "".join(process.communicate())
    assert process.returncode == 0, said
    assert (train(options, "--print_config"), train(options, "--model.env", "CartPole-v1")) == (0, 2)
    assert load_policy("run")([0.0]) in (0, 1)
    assert train("--resume run --model.total_steps 60") == 2
    said += "".join(capsys.readouterr())
    assert "Put it in the variable LIT_RL_API_KEY" in said
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    assert train("--resume run --model.total_steps 60") == lit_rl("evaluate", "run") == 0
    everything = said.encode() + b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert [word for word in (b"f00df00d", b"swordfish", b"hunter2") if word in everything] == []


def test_what_counts_as_a_secret():
    harmless = {"pad_token": "<pad>", "max_tokens": "9", "key": "C major", "url": "http://host:80/a@b", "token": 3}
    assert hide_secrets(harmless) == harmless
    nested = {"a": [{"HF-Token": "x", "password": 1234}], "url": "https://host/?api_key=x"}
    assert hide(nested) == {
        "a": [{"HF-Token": "${LIT_RL_A_0_HF_TOKEN}", "password": "${LIT_RL_A_0_PASSWORD}"}],
        "url": "${LIT_RL_URL}",
    }
    assert hide({"auth": ["me", "x"]}) == {"auth": ["${LIT_RL_AUTH_0}", "${LIT_RL_AUTH_1}"]}
    for text in ('{"api_key":"s3"}', "Authorization: Bearer s3", "https://s3@host", "503 for /x?token=s3&y=1"):
        assert "s3" not in scrub(text)
    assert scrub("kwargs ({'secret': 'a b', 'size': 2})") == "kwargs ({'secret': ***, 'size': 2})"
    assert scrub_command(["--a.token", "x", "--a.token=x", "--b", "y"]) == [
        "--a.token",
        "***",
        "--a.token=***",
        "--b",
        "y",
    ]
