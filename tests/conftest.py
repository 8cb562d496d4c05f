import gc
import logging
import os
import signal
import sys
from functools import cache

import lightning as L
import pytest
import torch
from lightning.fabric.utilities import registry

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore this one,
if hasattr(signal, "SIGHUP"):  # and nohup this one.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
gc.set_threshold(10_000, 10, 20)  # Each full collection searches the libraries' million objects.
torch.cuda.device_count = cache(torch.cuda.device_count)  # With no GPU, each call searches for its driver.
registry.entry_points = cache(registry.entry_points)  # Each Trainer would read the metadata of every installed package.


@pytest.fixture(autouse=True)
def _fresh_start(tmp_path, monkeypatch, request):
    """Each test has a folder, a seed and environment variables of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))  # where artifacts are staged
    if request.path.name != "test_interrupts.py":  # Each fit would start an interpreter, which only those tests need.
        monkeypatch.setattr("lit_rl.core.trainer.interrupts.Interrupts._start_watchdog", lambda *_: None)
    before = dict(os.environ)
    L.seed_everything(0, verbose=False)
    yield
    if os.environ.get("WANDB_MODE") != "offline" and "wandb" in sys.modules:
        sys.modules["wandb"].teardown()  # It would keep that mode for later tests.
    gc.unfreeze()  # what a command in this process froze
    os.environ.clear()
    os.environ.update(before)
    log = logging.getLogger("lit_rl")
    log.handlers, log.propagate = [], True  # as they were before a command ran in this process
