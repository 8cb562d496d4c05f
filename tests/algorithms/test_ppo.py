import math
from collections import Counter as Tally
from functools import partial

import pytest
import torch
from gymnasium import spaces
from helpers import fit, saved, small
from probes import UNIT, Constant, Counter, Target
from torch import Tensor, nn, tensor

from lit_rl import A2C, PPO, ConfigError, load_policy
from lit_rl.core.diagnostics import explained_variance
from lit_rl.data.batches import Minibatch
from lit_rl.functional.masked import standardized


def minibatch(model):
    """Three steps with a value of 2, whose actions have become 2, 1.1 and 0.5 times as likely."""
    with torch.no_grad():
        for layer, bias in ((model.net.value, 2.0), (model.net.policy.output, 0.0)):
            layer.weight.zero_()
            layer.bias.fill_(bias)
    return Minibatch(
        obs=(torch.zeros(3, 1),),
        action=tensor([0, 1, 0]),
        log_prob=(0.5 / tensor([2.0, 1.1, 0.5])).log(),
        value=tensor([1.0, 2.0, 2.0]),
        advantage=tensor([3.0, 1.0, -1.0]),
        weight=torch.full((3,), 1 / 3),
        memory=torch.zeros(3, 0),
        continues=None,
    )


@pytest.mark.parametrize(("clip_range_vf", "first_error"), [(None, 2.0), (0.5, 2.5)])
def test_loss(clip_range_vf, first_error):
    model = PPO(Constant, normalize_advantage=False, ent_coef=0.1, vf_coef=0.25, clip_range_vf=clip_range_vf)
    result = model.loss(minibatch(model))
    gain = (1.2 * 3 + 1.1 * 1 + 0.8 * -1) / 3  # The first and the last ratio are clipped.
    squared_error = (first_error**2 + 1 + 1) / 3  # The targets are 4, 3 and 1.
    assert result["loss"].item() == pytest.approx(-gain + 0.25 * squared_error - 0.1 * math.log(2))
    assert result["approx_kl"].item() == pytest.approx((0.6 - math.log(1.1)) / 3)


def test_the_clip_fraction_leaves_out_padding():
    model = PPO(Constant)
    for weight, fraction in (([1 / 3] * 3, 2 / 3), ([0.5, 0.5, 0.0], 1 / 2)):  # Only the second ratio is in range.
        _, model.reporter.losses = model.update_steps()[0].evaluate(minibatch(model)._replace(weight=tensor(weight)))
        assert model.reporter.read_losses()["train/clip_fraction"] == pytest.approx(fraction)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("algorithm", [A2C, PPO])
def test_logged_diagnostics(algorithm, compile):
    settings = {"n_steps": 3, "total_steps": 3, "gamma": 0.0, "hidden_sizes": [], "learning_rate": 1e-9}
    model = small(algorithm, lambda: Counter(1_000, UNIT), log_std_init=math.log(0.25), compile=compile, **settings)
    model.net.value.weight.data, model.net.value.bias.data = tensor([[0.0, 0.5]]), tensor([7.0])
    model.net.policy.output.weight.data.zero_()
    model.net.requires_grad_(False).policy.log_std.requires_grad_(True)
    row = fit(model).reporter.latest  # The returns are 1, 2 and 3, and the values 7, 7.5 and 8.
    assert (row["train/explained_variance"], row["train/std"]) == pytest.approx((1 - 0.5**2, 0.25))
    assert row.get("train/clip_fraction") == (0 if algorithm is PPO else None)
    assert not [name for name in row if ":" in name]


def test_explained_variance_leaves_out_padding_and_is_0_for_constant_returns():
    advantage, weight = tensor([1.0, -1.0, 99.0]), tensor([0.5, 0.5, 0.0])
    assert explained_variance(advantage, tensor([0.0, 6.0, 0.0]), weight) == 1 - 1 / 4  # The returns are 1 and 5.
    assert explained_variance(advantage, tensor([0.0, 2.0, 0.0]), weight) == 0


def test_an_encoder_may_write_into_its_input():
    class Halving(nn.Linear):
        def __init__(self, observation_space, in_place):
            super().__init__(4, 3)
            self.divide = Tensor.div_ if in_place else Tensor.div

        def forward(self, observations):
            return super().forward(self.divide(observations, 2))

    models = []
    for in_place in (True, False):
        torch.manual_seed(0)
        models.append(fit(small(PPO, encoder=partial(Halving, in_place=in_place), total_steps=16)))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_batch_that_cannot_fit_in_memory_is_refused_at_once():
    model = PPO(Constant, hidden_sizes=[10**5], n_steps=10**6, batch_size=10**6, total_steps=10**9)
    with pytest.raises(ConfigError, match=r"A batch of 1,000,000 with hidden_sizes \[100000\] needs 800.0 GB"):
        model.train_dataloader()


def test_a_ratio_that_has_moved_the_wrong_way_is_not_clipped():
    model = PPO(Constant, normalize_advantage=False)
    batch = minibatch(model)
    loss = model.loss(batch._replace(advantage=-batch.advantage))["policy_loss"]
    assert loss.item() == pytest.approx((2 * 3 + 1.1 - 0.5) / 3)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("n_steps", [7, "episode"])
def test_each_step_is_seen_once_in_each_pass_and_as_it_was_played(recurrent, n_steps):
    settings = {"num_envs": 3, "n_epochs": 4, "batch_size": 8, "sequence_length": 3, "total_steps": 63}
    model = small(PPO, Counter, n_steps=n_steps, recurrent=recurrent, normalize_observations=False, **settings)
    with torch.no_grad():
        for tower in (model.net.actor, model.net.critic):
            tower.trunk.hidden[0].weight[:, 0] *= 1e-6  # or the episode's number would drown all else
    seen, shapes = Tally(), set()
    for batch in model.train_dataloader():
        real = batch.weight > 0
        seen.update(map(tuple, batch.obs[0][real].tolist()))
        shapes.add(batch.weight.shape)
        assert batch.weight.sum() == pytest.approx(1)
        _, value, _ = model.net(model.prepare(batch).obs, batch.memory, batch.continues)
        torch.testing.assert_close(value[real], batch.value[real])
    assert (set(seen.values()), len(shapes)) == ({4}, 1)
    assert len(seen) == 63 or (n_steps == "episode" and len(seen) > 40)


def test_advantages_are_those_of_the_whole_rollout():
    model = small(PPO, lambda: Counter(longest=1_000), n_steps=3, gamma=0.5, gae_lambda=0.5, total_steps=3)
    with torch.no_grad():
        model.net.value.weight.zero_()
        model.net.value.bias.fill_(2.0)
    batch = next(iter(model.train_dataloader()))  # The rewards, and so the TD errors plus 1, are 1, 2 and 3.
    assert batch.advantage[batch.obs[0][:, 1].argsort()].tolist() == [0 + 1.5 / 4, 1 + 2 / 4, 2]


def test_a_minibatch_of_one_step_still_teaches():
    model = small(PPO, lambda: Target(spaces.Discrete(3), 2), batch_size=1, total_steps=100)
    assert load_policy(saved(fit(model)))([0.0]) == 2
    assert standardized(tensor([1.0, 5.0, 99.0]), tensor([True, True, False]))[:2].tolist() == [-1, 1]


def test_target_kl_leaves_a_rollout_early():
    assert fit(small(PPO, n_epochs=10, total_steps=80)).updates == 200
    assert fit(small(PPO, n_epochs=10, total_steps=80, target_kl=1e-12)).updates == 20  # The first has moved nothing.


def test_the_clip_range_moves_to_its_final_value():
    assert fit(
        small(PPO, total_steps=80, clip_range=0.3, clip_range_final=0.1), max_epochs=5
    ).clip_now == pytest.approx(0.2)


def test_each_rollout_follows_the_settings_of_its_time():
    model = small(PPO, Counter, n_steps=4, batch_size=4, n_epochs=1, total_steps=100)
    batches = iter(model.train_dataloader())
    assert len(next(batches).weight) == 4
    model.n_steps, model.batch_size, model.clip_range = 6, 3, 0.5
    assert (len(next(batches).weight), model.env_steps) == (3, 10)
    model.follow_schedules()
    assert model.clip_now == 0.5


@pytest.mark.parametrize(("total_steps", "n_steps"), [(10**6, 512), (2_000, 100)])
def test_the_default_rollout_fits_the_run(total_steps, n_steps):
    assert PPO(Constant, num_envs=2, total_steps=total_steps).n_steps == n_steps
