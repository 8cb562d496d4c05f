"""TD3 and SAC."""

import math

import pytest
import torch
from helpers import fit, learned_value, small
from probes import UNIT, Constant, Target
from torch import tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from lit_rl import SAC, TD3
from lit_rl.data.batches import Transitions
from lit_rl.functional.densities import squashed_gaussian
from lit_rl.nn.distributions import Gaussian


def linear_model(algorithm, slope=0.0, **settings):
    """The actor says 0. The critics give 1 and 2, and their targets 7 and 4, plus `slope` times the action."""
    model = algorithm(lambda: Constant(UNIT), hidden_sizes=[], **settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(parameter.ndim == 0)
        for critic, bias in zip([*model.critic, *model.critic_target], (1, 2, 7, 4), strict=True):
            critic.output.bias.fill_(bias)
            critic.output.weight[0, 1] = slope
    return model


def transitions(count):
    obs = (torch.zeros(count, 1),)
    return Transitions(obs, torch.zeros(count, 1), torch.ones(count), torch.full((count,), 0.5), obs)


@pytest.mark.parametrize(("algorithm", "settings"), [(TD3, {}), (SAC, {"ent_coef": 0.0})])
def test_both_critics_learn_from_the_lower_target(algorithm, settings):
    model, batch = linear_model(algorithm, **settings), transitions(2)
    assert model.critic_loss(batch)["loss"].item() == (2**2 + 1**2) / 2  # The target is 1 + 4 / 2.
    weighted = model.critic_loss(batch._replace(weight=tensor([1.0, 0.0])))
    assert (weighted["loss"].item(), weighted["td_errors"].tolist()) == (1.25, [1.5, 1.5])


def test_td3_draws_clipped_noise_for_each_transition():
    noise = linear_model(TD3, slope=1.0, target_noise_clip=0.3).next_value(transitions(4_000).obs) - 4
    assert noise.abs().max() == pytest.approx(0.3, abs=1e-5)
    assert noise.abs().median() == pytest.approx(0.2 * 0.6745, abs=0.01)


def test_td3_steps_its_actor_and_targets_at_every_second_update():
    model = small(TD3, learning_starts=10)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fit(model, max_steps=1)
    assert {name.split(".")[0] for name, value in model.state_dict().items() if (value != before[name]).any()} == {
        "critic"
    }
    critic, actor = fit(small(TD3, learning_starts=10, total_steps=30)).trainer.optimizers
    assert [next(iter(each.state.values()))["step"] for each in (critic, actor)] == [20, 10]


def test_the_gaussian_is_torchs():
    (mean, value), log_std = torch.randn(2, 5, 3), torch.randn(3)
    ours, reference = Gaussian(mean, log_std), Normal(mean, log_std.exp())
    torch.testing.assert_close(ours.log_prob(value), reference.log_prob(value).sum(-1))
    torch.testing.assert_close(ours.entropy(), reference.entropy().sum(-1))
    draws = Gaussian(torch.full((9_000, 1), 3.0), tensor([math.log(2)])).sample()
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((3, 2), abs=0.06)


def test_the_squashed_density():
    mean, log_std, noise = torch.randn(3, 5, 2, dtype=torch.float64) / 2
    action, log_prob = squashed_gaussian(mean, log_std, noise)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(-1))
    far = squashed_gaussian(tensor([30.0]), tensor([0.0]), tensor([0.0]))[1]
    assert far.item() == pytest.approx(60 - math.log(4) - math.log(2 * math.pi) / 2)


def test_sac_holds_its_entropy_at_the_target_though_the_temperature_is_clipped_with_the_actor():
    settings = {"target_entropy": -0.5, "ent_coef_init": 1.0, "learning_rate": 0.02, "lr_schedule": "linear"}
    model = fit(small(SAC, lambda: Target(UNIT, 0.2), total_steps=1_500, max_grad_norm=0.1, **settings))
    assert -model.draw(transitions(4_000).obs)[1].mean().item() == pytest.approx(-0.5, abs=0.1)


def test_sac_values_count_future_entropy():
    settings = {"ent_coef": 1.0, "gamma": 0.5, "tau": 0.2, "learning_rate": 0.02, "lr_schedule": "linear"}
    model = fit(small(SAC, lambda: Constant(UNIT, terminate=False), total_steps=800, **settings))
    # Q = 1 + (Q + H) / 2, where the policy is nearly uniform on [-1, 1].
    assert learned_value(model, [0.0]) == pytest.approx(2 + math.log(2), abs=0.05)
    assert model.log_temperature.exp().item() == pytest.approx(0.01)  # untouched
