"""Two ranks on the CPU, under each launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from helpers import ALGORITHMS, ROOT, lit_rl, metrics, script, summary, weights

RUN = "--model A2C --model.env CartPole-v1 --model.num_envs 2 --model.hidden_sizes [8] --model.eval_episodes 1".split()
RUN += "--model.compile false --model.normalize_observations true --trainer.strategy ddp --run_dir run".split()


def finish(process, code=0):
    output, errors = process.communicate(timeout=400)
    assert process.returncode == code, errors
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_every_algorithm_under_torchrun():
    """ddp_checks.py holds the checks, because starting ranks takes longer than any of them."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", ROOT / "tests/strategies/ddp_checks.py"]
    environ = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    output = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environ))
    assert {algorithm.__name__ for algorithm in ALGORITHMS} <= set(json.loads(output.splitlines()[-1]))


def two_nodes(options, cluster):
    meet = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [script("train.py", *options, env=meet | cluster(node)) for node in (0, 1)]


def by_hand(node):
    return {"NODE_RANK": str(node)}


def slurm(node):
    sizes = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_JOB_NAME": "train"}
    return sizes | {"SLURM_PROCID": str(node), "SLURM_NODEID": str(node), "SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}


def test_a_run_from_lightnings_launcher_repeats_on_two_nodes_across_a_sigterm(capsys):
    finish(script("train.py", *RUN, "--trainer.devices", 2, "--model.total_steps", 1_000))  # with a random seed
    assert (summary("run")["env_steps"], summary("run")["updates"]) == (1_000, 50)
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 1
    assert not Path("runs").exists()

    options = ["--trainer.devices", 1, "--trainer.num_nodes", 2, "--trainer.logger", "false"]
    first, second = two_nodes(["--config", "run/config.yaml", "--run_dir", "again", *options], by_hand)
    while not Path("again/checkpoints/best.ckpt").exists() and first.poll() is None:
        time.sleep(0.01)
    second.send_signal(signal.SIGTERM)
    finish(first, 143), finish(second)
    assert 0 < summary("again")["env_steps"] < 1_000

    assert lit_rl("train", "--resume", "again", "--trainer.strategy", "auto", "--trainer.num_nodes", 1) == 2
    assert "number of ddp ranks, 2, not 1" in capsys.readouterr().err
    for process in two_nodes(["--resume", "again"], slurm):
        finish(process)
    torch.testing.assert_close(*(weights(f"{run}/checkpoints/last.ckpt") for run in ("run", "again")), rtol=0, atol=0)
    assert [row["episode/return"] for row in metrics("again")] == [row["episode/return"] for row in metrics("run")]
