"""Resuming from a checkpoint, and loading a policy from one."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ALGORITHMS, FAMILIES, Rows, fit, lit_rl, metrics, saved, small, summary
from lightning.pytorch.callbacks import ModelCheckpoint
from probes import Constant, Counter, NormedEncoder
from stored_checkpoints import FIXTURES, outputs

from lit_rl import A2C, DDPG, DQN, REINFORCE, load_policy
from lit_rl.callbacks import RunCheckpoints
from lit_rl.core.saving import checkpoint
from lit_rl.core.saving.checkpoint import FORMAT
from lit_rl.utils.errors import ConfigError


@pytest.mark.parametrize(("algorithm", "max_steps"), list(zip(FAMILIES, [-1, 10**6, 10**6, -1], strict=True)))
@pytest.mark.parametrize("trigger", [{"every_n_train_steps": ...}, {"every_n_epochs": 1}])
def test_a_run_goes_on_from_any_checkpoint_to_the_same_totals(algorithm, trigger, max_steps):
    settings = {"env_kwargs": {"max_episode_steps": 5}, "total_steps": 40, "eval_interval": 10, "eval_episodes": 1}
    if "every_n_train_steps" in trigger:
        trigger = {"every_n_train_steps": {DQN: 6, DDPG: 12, REINFORCE: 4, A2C: 5}[algorithm]}
    checkpoints = ModelCheckpoint("saved", save_top_k=-1, **trigger)
    whole = fit(small(algorithm, **settings), callbacks=[checkpoints], enable_checkpointing=True)
    paths = sorted(Path("saved").iterdir())
    assert len(paths) >= 4
    for path in paths:
        logger, state = Rows(), torch.load(path, weights_only=True)["lit_rl"]["training"]
        resumed = fit(small(algorithm, **settings), ckpt_path=path, logger=logger, max_steps=max_steps)
        assert (resumed.env_steps, resumed.updates) == (whole.env_steps, whole.updates)
        assert resumed.trainer.global_step == whole.trainer.global_step
        evaluations = [row["env_steps"] for row in logger.rows if "eval/return" in row]
        assert evaluations == [
            steps for steps in (10, 20, 30, 40) if steps > state["parts"]["clock"]["evaluated_at"][0]
        ]


def test_a_resume_takes_new_settings():
    second = fit(small(DQN, learning_rate=0.25, gamma=0.5), ckpt_path=saved(fit(small(DQN), max_epochs=5)))
    assert second.trainer.optimizers[0].param_groups[0]["lr"] == 0.25
    assert set(second.dataset.buffer.discount) == {0, 0.5}


def test_a_longer_run_neither_explores_nor_warms_up_again():
    logger, first = Rows(), fit(small(DQN, total_steps=100))
    second = fit(small(DQN, total_steps=2_000), ckpt_path=saved(first), logger=logger)
    assert set(logger.column("train/epsilon")) == {0.05}
    assert (second.updates, len(second.dataset.buffer)) == (1_990, 2_000)


def test_a_float64_run_resumes_unrounded():
    first = fit(small(DQN), precision=64)
    second = fit(small(DQN), ckpt_path=saved(first), precision=64)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_sizes": [8]}, r"was \[16, 4\] and is now \[8, 4\]"),
        ({"num_envs": 2}, "num_envs"),
        ({"activation": "tanh"}, "activation"),
        ({"optimizer": torch.optim.SGD}, "optimizer, Adam, not SGD"),
        ({"total_steps": 100}, "400 already taken"),
    ],
)
def test_a_resume_that_cannot_work_is_refused(change, message):
    path = saved(fit(small(DQN)))
    with pytest.raises(ConfigError, match=message):
        fit(small(DQN, **change), ckpt_path=path)


def test_the_best_checkpoint_is_the_best_and_survives_a_resume():
    rewards = {80: 5.0, 240: 5.0, 600: 4.0}

    class Scripted(Constant):
        def reward(self, action):
            rescoring = model.env_steps == 440 and model.reporter.latest["env_steps"] == 440
            return 5.0 if rescoring else rewards.get(model.env_steps, 0.0)

    for total_steps, path in [(400, None), (800, "run/checkpoints/last.ckpt")]:
        model = small(DQN, Scripted, total_steps=total_steps, eval_interval=40, eval_episodes=1)
        fit(model, ckpt_path=path, callbacks=[RunCheckpoints("run")], enable_checkpointing=True)
        best = torch.load("run/checkpoints/best.ckpt", weights_only=True)
        assert (best["lit_rl"]["env_steps"], best["lit_rl"]["eval_return"]) == (240, 5)
    assert "training" not in best["lit_rl"]
    torch.testing.assert_close(load_policy("run").module.state_dict(), best["state_dict"])
    with pytest.raises(ConfigError, match="belongs to another run"):
        fit(small(DQN, Scripted), callbacks=[RunCheckpoints("run")], enable_checkpointing=True)
    with pytest.raises(ConfigError, match="only weights"):
        fit(small(DQN, Scripted), ckpt_path="run/checkpoints/best.ckpt")


def test_loading_a_policy_builds_no_environment_and_draws_no_random_numbers(monkeypatch):
    path = saved(fit(small(DQN, wrappers=[lambda env: env], optimizer=lambda p, lr: torch.optim.SGD(p, lr))))
    monkeypatch.setattr(gym, "make", None)
    before = torch.get_rng_state()
    assert load_policy(path)([0.0, 0.0, 0.0, 0.0]) in (0, 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_policy_stacks_frames_until_it_is_reset(monkeypatch):
    policy, stacks = load_policy(saved(fit(small(DQN, Counter, frame_stack=2)))), []
    monkeypatch.setattr(
        policy.module, "greedy", lambda obs, _: stacks.append(obs[0][0, :, 0].tolist()) or np.zeros(1, int)
    )
    for value in (1, 2, 3):
        policy([value, 0])
    policy.reset()
    policy([4, 0])
    assert stacks == [[1, 1], [1, 2], [2, 3], [4, 4]]


def test_a_policy_refuses_what_is_not_one_observation():
    policy = load_policy(saved(fit(small(DQN))))
    for wrong in (np.zeros((2, 4)), np.full(4, np.nan), gym.make("CartPole-v1").reset()):
        with pytest.raises(ConfigError, match="one finite observation"):
            policy(wrong)


@pytest.mark.parametrize(
    "encoder",
    [NormedEncoder, partial(NormedEncoder, width=3), {"class_path": "probes.NormedEncoder", "init_args": {"width": 3}}],
)
def test_an_encoder_comes_back_by_its_class_path(encoder):
    model = fit(small(DQN, encoder=encoder, total_steps=50))
    policy = load_policy(saved(model))
    torch.testing.assert_close(policy.module.state_dict(), model.state_dict())
    assert policy(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize("encoder", [lambda space: NormedEncoder(space), partial(NormedEncoder, last=torch.nn.Tanh)])
def test_what_a_checkpoint_cannot_store_is_asked_for(encoder):
    path = saved(fit(small(DQN, encoder=encoder, total_steps=50)))
    with pytest.raises(ConfigError, match="Pass encoder again"):
        load_policy(path)
    assert load_policy(path, encoder=NormedEncoder)(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["lit_rl"].update(format=99), "Upgrade lit_rl"),
        (lambda saved: saved["lit_rl"].update(format=1), "before the first release"),
        (lambda saved: saved["lit_rl"].update(algorithm="pip.__main__.Run"), "in a program"),
        (lambda saved: saved.update(lit_rl=1), "not a lit_rl checkpoint"),
        (lambda saved: saved.pop("lit_rl"), "not a lit_rl checkpoint"),
        (lambda saved: saved.update(extra=Path("object")), "not a lit_rl checkpoint"),
        (lambda saved: saved["lit_rl"].update(algorithm="pathlib.Path"), "not a subclass"),
        (lambda saved: saved["hyper_parameters"].update(encoder="pathlib.Path"), "not a subclass"),
    ],
)
def test_a_foreign_checkpoint_gets_a_clear_message(spoil, message):
    checkpoint = torch.load(saved(fit(small(DQN, total_steps=20))), weights_only=True)
    spoil(checkpoint)
    torch.save(checkpoint, "spoilt.ckpt")
    with pytest.raises(ConfigError, match=message):
        load_policy("spoilt.ckpt")


def test_a_damaged_weight_is_noticed():
    model = fit(small(DQN, total_steps=20))
    weight = model.q.output.weight.detach().numpy().tobytes()
    Path("bad.ckpt").write_bytes(Path(saved(model)).read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(ConfigError, match="damaged"):
        load_policy("bad.ckpt")


@pytest.mark.parametrize("size", [0, 100, 5_000])
def test_a_cut_off_checkpoint_gets_a_clear_message(size):
    Path("cut.ckpt").write_bytes(Path(saved(fit(small(DQN, total_steps=20)))).read_bytes()[:size])
    with pytest.raises(ConfigError, match="cut off"):
        load_policy("cut.ckpt")
    with pytest.raises(ConfigError, match="cut off"):
        fit(small(DQN), ckpt_path="cut.ckpt")


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_stored_checkpoints_act_as_they_did_and_resume(path):
    policy = load_policy(path)
    np.testing.assert_allclose(outputs(policy), json.loads(path.with_suffix(".json").read_text()), atol=1e-5)
    stored = torch.load(path, weights_only=True)
    model = fit(
        type(policy.module)(**stored["hyper_parameters"] | {"total_steps": 120, "compile": False}), ckpt_path=path
    )
    assert model.env_steps == 120
    assert model.updates > checkpoint.read(path)["lit_rl"]["training"]["parts"]["clock"]["counts"][1] > 0


def test_a_run_folder_of_the_first_release_evaluates_plots_and_resumes(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shutil.copytree(FIXTURES / "format2/run", "run")
    rows = metrics("run")
    assert lit_rl("evaluate", "run", "--episodes", 2) == lit_rl("plot", "run") == 0
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 400, "--model.compile", "false") == 0
    assert "could not be restored" not in capsys.readouterr().err
    assert [{name: row[name] for name in rows[0]} for row in metrics("run")[: len(rows)]] == rows
    assert (summary("run")["env_steps"], summary("run")["updates"]) == (400, 185)


def test_every_algorithm_has_a_stored_checkpoint_of_this_format():
    stored = {path.stem for path in (FIXTURES / f"format{FORMAT}").glob("*.ckpt")}
    assert stored == {algorithm.__name__ for algorithm in ALGORITHMS}, "Run tests/stored_checkpoints.py."
