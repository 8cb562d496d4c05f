"""Run by `make gpu`, and skipped without a CUDA device."""

import lightning as L
import pytest
import torch
from gymnasium import spaces
from helpers import ALGORITHMS, fit, learned_value, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from probes import Constant, Target, actions_of
from test_compile import EVERYTHING, VARIANTS, assert_same_training, run

from lit_rl import A2C, A3C, DDPG, DQN, PPO, REINFORCE, SAC, TD3, HogwildStrategy, load_policy
from lit_rl.graph.cuda_graph import CudaGraph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = {"accelerator": "gpu", "devices": 1}
PIXELS = {"env": "lit_rl/Catch-v0", "frame_stack": 2, "buffer_size": 50, "batch_size": 8, "total_steps": 120}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("precision", "compile"), [(32, False), ("16-mixed", False), (64, True), ("bf16-mixed", True)])
def test_learns_and_loads_on_the_cpu(algorithm, precision, compile):
    settings = {"eval_episodes": 1, "normalize_observations": True, "learning_rate": 0.02, "lr_schedule": "linear"}
    settings |= {"compile": compile}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm)), **settings), precision=precision, **GPU)
    policy = load_policy(saved(model))
    assert learned_value(policy.module, [0.0]) == pytest.approx(1, abs=0.1)
    assert policy.action_space.contains(policy([0.0]))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((algorithm, VARIANTS[algorithm]) for algorithm in ALGORITHMS),
        (REINFORCE, {"recurrent": True, "env": "lit_rl/Copy-v0"}),
        (PPO, {"recurrent": True, "sequence_length": 3, "env": "lit_rl/Moving-v0"}),
        (A2C, {"env": "lit_rl/Wordle-v0", "env_kwargs": {"vocabulary_size": 20}}),
        (DQN, PIXELS | {"total_steps": 12}),
    ],
)
def test_a_cuda_graph_matches_eager_updates(algorithm, settings):
    eager, _ = run(algorithm, GPU, compile=False, **EVERYTHING, **settings)
    model, traced = run(algorithm, GPU, compile=True, **EVERYTHING, **settings)
    assert traced
    assert_same_training(model, eager, tolerance=1e-3)


@pytest.mark.parametrize(("algorithm", "settings"), [(TD3, {}), (SAC, {}), (A2C, {}), (PPO, {}), (DQN, PIXELS)])
def test_nothing_waits_for_the_device_in_an_update(algorithm, settings):
    def update_again(_, model):
        dataset, learner = model.dataset, model._stage.learner
        dataset.clock.stop_at += 100
        for _ in range(2):
            while not dataset.ready():
                dataset.act()
            torch.cuda.set_sync_debug_mode("error")
            try:
                learner.learn(dataset.take())
            finally:
                torch.cuda.set_sync_debug_mode("default")
        runners.extend(runner for graph in learner.update.graphs for runner in graph._runners.values())

    runners = []
    fit(small(algorithm, compile=True, **settings), callbacks=[LambdaCallback(on_train_end=update_again)], **GPU)
    assert {type(runner) for runner in runners} == {CudaGraph}


@pytest.mark.parametrize("max_episode_steps", [3, 100])
def test_frames_on_the_device_are_the_hosts(max_episode_steps):
    def compare(_, model):
        sampler = model.dataset.sampler
        positions = sampler.draw(500, model.rng)
        batches.append(sampler.reader.read(positions))
        sampler.buffer.use_device(None)
        batches.append(sampler.reader.read(positions))

    batches, model = (
        [],
        small(DQN, compile=True, n_steps=2, env_kwargs={"max_episode_steps": max_episode_steps}, **PIXELS),
    )
    fit(model, callbacks=[LambdaCallback(on_train_end=compare)], **GPU)
    assert batches[0].obs[0].is_cuda
    torch.testing.assert_close(*batches, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("algorithm", [DQN, SAC, PPO])
def test_resumes_exactly_and_also_on_the_cpu(algorithm):
    make = lambda: small(algorithm, total_steps=200, eval_episodes=1, compile=True)  # noqa: E731
    L.seed_everything(1)
    whole, _ = fit(make(), **GPU), L.seed_everything(1)
    path, _ = saved(fit(make(), max_steps=41, **GPU)), L.seed_everything(2)
    torch.testing.assert_close(fit(make(), path, **GPU).state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert fit(small(algorithm, total_steps=200), path).updates == whole.updates


@pytest.mark.parametrize("compile", [False, True])
def test_validates_and_tests_after_a_fit(compile):
    model = fit(small(DQN, Constant, total_steps=40, eval_episodes=1, test_episodes=2, compile=compile), **GPU)
    assert model.trainer.validate(model)[0]["eval/return"] == model.trainer.test(model)[0]["test/return"] == 1


def test_a_changed_setting_takes_effect():
    change = LambdaCallback(on_train_epoch_end=lambda _, model: setattr(model, "tau", 0.5))
    assert_same_training(*(run(DDPG, GPU | {"callbacks": [change]}, compile=value)[0] for value in (True, False)))


@pytest.mark.parametrize("precision", [32, "16-mixed"])
def test_ddp_on_nccl(precision):
    settings = {"learning_rate": 0.02, "lr_schedule": "linear"}
    model = fit(small(DDPG, lambda: Constant(actions_of(DDPG)), **settings), strategy="ddp", precision=precision, **GPU)
    torch.distributed.destroy_process_group()
    assert learned_value(model, [0.0]) == pytest.approx(1, abs=0.1)


def test_hogwild_with_local_networks_on_a_gpu():
    model = small(A3C, lambda: Target(spaces.Discrete(3), 2), total_steps=2_000)
    fit(model, strategy=HogwildStrategy(local_device="cuda:0"), devices=2)
    assert load_policy(saved(model))([0.0]) == 2
