"""Run by test_ddp.py on two ranks. Prints the names of the checks that it made."""

import atexit
import gc
import json
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from callback_checks import CHECKS
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import ALGORITHMS, REPLAY, Rows, fit, learned_value, saved, small
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from probes import Constant, Counter, Ladder, NormedEncoder, actions_of

from lit_rl import A2C, BC, DDPG, DQN, PPO, REINFORCE, TD3, record
from lit_rl.core.peers.ddp import gather

RANK = int(os.environ["RANK"])


def train(model, **trainer):
    return fit(model, strategy="ddp", devices=2, **trainer)


def assert_equal_on_both(model):
    state = {name: value.numpy() for name, value in model.state_dict().items()}
    np.testing.assert_equal(*gather((state, model.env_steps, model.updates, model.reporter.episodes.count)))


def ranks_agree_and_resume(algorithm, normalize=True, batched=False, **settings):
    """Rank 1's episodes are five times as long, and each rank starts from other weights."""
    settings |= {"normalize_observations": normalize, "normalize_rewards": normalize, "total_steps": 72, "num_envs": 2}
    settings |= {"eval_episodes": 1, "eval_interval": 40, "log_interval": 30}
    single = partial(Counter, 2 + 8 * RANK, actions_of(algorithm))
    make = partial(
        small, algorithm, (lambda num_envs: SyncVectorEnv([single] * num_envs)) if batched else single, **settings
    )
    L.seed_everything(RANK)
    Constant.calls = 0
    whole = train(make())
    assert_equal_on_both(whole)
    assert whole.updates > 0
    lag = whole.env_steps - whole.preprocess.converters[0].normalizer.count
    assert 0 <= lag <= (8 if normalize == "auto" else 0) < 72 <= whole.env_steps

    L.seed_everything(RANK)
    path = saved(train(make(), max_epochs=1))
    L.seed_everything(5)
    torch.testing.assert_close(train(make(), ckpt_path=path).state_dict(), whole.state_dict(), rtol=0, atol=0)


def ranks_share_recorded_episodes():
    record(lambda _: 1, Counter, 4, demos := f"demos{RANK}")
    assert_equal_on_both(clone := train(BC(demonstrations=demos, total_steps=20, hidden_sizes=[4], compile=False)))
    start = saved(clone, "clone.ckpt")
    assert_equal_on_both(train(DQN(Counter, demonstrations=demos, init_from=start, total_steps=40, compile=False)))


def each_rank_has_its_own_experience():
    L.seed_everything(0)
    model = train(small(DQN, total_steps=40, learning_starts=30))
    buffer = model.dataset.buffer
    (frames, actions), (other_frames, other_actions) = gather((buffer.frames[0][0], buffer.action[:15]))
    assert (frames != other_frames).all()
    assert (actions != other_actions).any()
    assert len(buffer) == 20


class PaysByRank(Constant):
    def reward(self, action):
        return 1.0 + 2 * RANK


def gradients_counters_and_metrics_are_global(compile, precision):
    Constant.calls, logger = 0, Rows()
    settings = {"learning_rate": 0.03, "lr_schedule": "linear", "compile": compile, "total_steps": 200}
    model = train(small(DQN, lambda: PaysByRank(spaces.Discrete(1)), **settings), logger=logger, precision=precision)
    assert learned_value(model, [0.0]) == pytest.approx(2, abs=0.05)
    assert sum(gather(Constant.calls)) == model.env_steps == model.reporter.episodes.count == 200
    assert set(logger.column("episode/return")) == (set() if RANK else {2})


class Unseeded(Constant):
    def observe(self):
        return np.float32([RANK * random.SystemRandom().random()])


def going_on_keeps_the_ranks_in_step():
    """In the middle of a rollout: by a second fit, and by a resume that only rank 0 can make exactly."""
    make = lambda env: small(A2C, env, n_steps=7, total_steps=100, compile=False)  # noqa: E731
    assert_equal_on_both(train(train(make("CartPole-v1"), max_epochs=1)))
    unseeded = lambda: Unseeded(length=99)  # noqa: E731
    assert_equal_on_both(train(make(unseeded), ckpt_path=saved(train(make(unseeded), max_epochs=1))))


def all_ranks_stop_together():
    assert train(small(A2C, PaysByRank, stop_at_return=2, log_interval=10, compile=False)).env_steps == 100
    stopper = EarlyStopping("eval/return", mode="max", patience=1)
    assert train(small(A2C, PaysByRank, eval_episodes=1, compile=False), callbacks=[stopper]).env_steps == 80


def a_warning_to_one_rank_saves_the_run_under_a_stock_trainer():
    warn = LambdaCallback(on_train_epoch_start=lambda trainer, _: RANK and signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        train(train(small(A2C, compile=False), max_epochs=1), callbacks=[warn], enable_checkpointing=True)
    gather(None)  # Rank 0 has written the file by now.
    assert torch.load("checkpoints/last.ckpt")["lit_rl"]["env_steps"] == 40


def gloo_threads():
    return [path for path in Path("/proc/self/task").glob("*/comm") if "gloo_runloop" in path.read_text()]


if __name__ == "__main__":
    gc.freeze()  # so that collections do not search the libraries' objects
    done = []
    for algorithm in ALGORITHMS:
        compile = "auto" if algorithm in (TD3, REINFORCE) else False  # Tracing takes longer than these runs do.
        ranks_agree_and_resume(algorithm, compile=compile, **{"batch_size": 8} if algorithm in REPLAY else {})
        done.append(algorithm.__name__)
    ranks_agree_and_resume(PPO, n_steps="episode", target_kl=1e-4, compile=False)
    ranks_agree_and_resume(REINFORCE, "auto", baseline="mean", compile=False)
    for algorithm in (DQN, PPO, REINFORCE):  # The ranks' steps that only reset come at different times.
        ranks_agree_and_resume(algorithm, batched=True, compile=False, **{"batch_size": 8} if algorithm is DQN else {})
    assert_equal_on_both(train(small(DDPG, encoder=NormedEncoder, total_steps=40)))
    assert_equal_on_both(train(small(DQN, Ladder, her=True, normalize_observations="auto", total_steps=40)))
    ranks_share_recorded_episodes()
    each_rank_has_its_own_experience()
    gradients_counters_and_metrics_are_global("auto", 32)
    gradients_counters_and_metrics_are_global(False, "bf16-mixed")
    going_on_keeps_the_ranks_in_step()
    all_ranks_stop_together()
    for check in CHECKS:
        check(strategy="ddp", devices=2)
    a_warning_to_one_rank_saves_the_run_under_a_stock_trainer()
    if RANK == 0:
        print(json.dumps(done))
    assert gloo_threads() or sys.platform != "linux"
    atexit._run_exitfuncs()
    assert not gloo_threads(), "One that outlives the exit handlers may abort the process."
