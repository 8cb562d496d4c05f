import math

import numpy as np
import pytest
import torch
from helpers import fit, learned_value, small
from probes import Constant, Counter, Recall
from torch import tensor

from lit_rl import A2C, A3C
from lit_rl.data.batches import Rollout

ADAM = {"optimizer": "torch.optim.Adam", "learning_rate": 0.01}


@pytest.mark.parametrize("algorithm", [A2C, A3C])
@pytest.mark.parametrize(("gae_lambda", "advantages"), [(0.0, [1, 2]), (0.5, [1.5, 2]), (1.0, [2, 2])])
def test_loss(algorithm, gae_lambda, advantages):
    model = algorithm(Constant, hidden_sizes=[], gae_lambda=gae_lambda, ent_coef=0.1, vf_coef=0.25)
    with torch.no_grad():
        model.net.value.weight.fill_(1.0)  # The value is the observation.
        model.net.value.bias.zero_()
        model.net.policy.output.weight.zero_()
        model.net.policy.output.bias.copy_(tensor([0.0, math.log(3)]))  # The probabilities are 1/4 and 3/4.
    batch = Rollout(
        obs=(tensor([1.0, 2.0, 6.0]).view(3, 1, 1),),
        action=tensor([[0], [1]]),
        reward=torch.ones(2, 1),
        discount=torch.full((2, 1), 0.5),  # so the TD errors are 1 + 2/2 - 1 and 1 + 6/2 - 2
        weight=torch.full((2, 1), 0.5),
        memory=torch.zeros(1, 0),
        continues=torch.ones(3, 1),
    )
    log_p = np.log([0.25, 0.75])
    expected = -log_p @ advantages / 2 + 0.25 * np.square(advantages).mean() + 0.1 * log_p @ [0.25, 0.75]
    assert model.loss(batch)["loss"].item() == pytest.approx(expected)


def test_rollouts_join_up_and_mark_where_episodes_start():
    previous = None
    for batch in small(A2C, Counter, n_steps=4, num_envs=3, gamma=0.5).train_dataloader():
        (obs,) = batch.obs
        assert previous is None or torch.equal(obs[0], previous)
        assert torch.equal(batch.continues[1:] == 0, obs[1:, :, 1] == 0)
        assert torch.equal(batch.discount, 0.5 * batch.continues[1:])
        previous = obs[-1]
    assert previous is not None


@pytest.mark.parametrize("n_steps", [1, 7, "episode"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_kind_of_return_looks_past_a_time_limit(n_steps, recurrent):
    settings = {"n_steps": n_steps, "recurrent": recurrent, "lstm_size": 8, "gae_lambda": 0.9, "gamma": 0.5}
    settings |= {"total_steps": 100 * (3 if n_steps == "episode" else n_steps), "compile": False}  # 100 updates
    model = small(A2C, lambda: Constant(length=3, terminate=False), **settings, **ADAM)
    assert learned_value(fit(model), [0.0]) == pytest.approx(2, abs=0.05)  # 1.75 if the limit were terminal


def test_steps_that_are_held_take_a_new_gamma():
    model = small(A2C, lambda: Constant(length=2, terminate=False), n_steps=4, gamma=0.5, total_steps=4)
    model.value_of = lambda *_: np.array([8.0])
    model.clock.stop_at = 2
    assert not list(model.dataset)
    model.dataset.change_discounts(0.25)
    batch = model.dataset.take_rollout()
    assert (batch.discount.ravel().tolist(), batch.reward.ravel().tolist()) == ([0.25, 0], [1, 1 + 8 / 4])


def test_one_update_for_each_whole_episode():
    model = fit(small(A2C, Counter, n_steps="episode", total_steps=100))
    assert model.updates == model.reporter.episodes.count


@pytest.mark.parametrize("shared_trunk", [False, True])
def test_learning_sees_the_memory_that_acting_had(shared_trunk):
    model = small(A2C, Counter, n_steps=3, num_envs=2, recurrent=True, shared_trunk=shared_trunk, total_steps=60)
    batches = [model.prepare(batch) for batch in model.train_dataloader()]
    for batch, following in zip(batches, batches[1:], strict=False):  # noqa: RUF007
        *_, memory = model.net(tuple(leaf[:-1] for leaf in batch.obs), batch.memory, batch.continues[:-1])
        torch.testing.assert_close(memory * batch.continues[-1, :, None], following.memory)
    assert any(batch.memory.any() for batch in batches)


def test_without_an_lstm_the_cue_is_lost():
    model = fit(
        small(
            A2C,
            Recall,
            n_steps=6,
            num_envs=8,
            total_steps=8_000,
            eval_interval=8_000,
            eval_episodes=100,
            compile=False,
            **ADAM,
        )
    )
    assert model.reporter.latest["eval/return"] < 0.7


def test_the_entropy_weight_moves_to_its_final_value():
    assert fit(
        small(A2C, total_steps=40, ent_coef=0.5, ent_coef_final=0.1), max_epochs=5
    ).entropy_weight == pytest.approx(0.3)
