import pytest
import torch
from torch import tensor

from lit_rl.functional.bounds import clip_inverting_gradients
from lit_rl.functional.masked import masked_mean, unit_variance
from lit_rl.functional.returns import generalized_advantage, rollout_advantage, td_target
from lit_rl.functional.schedules import LR_SCHEDULES, linear
from lit_rl.functional.values import dueling_q, value_of
from lit_rl.functional.weights import clip_gradients, polyak_


def test_returns_are_exact_over_a_long_episode():
    returns = generalized_advantage(torch.ones(100_000, 1), torch.full((100_000, 1), 0.5), 1.0)
    assert (returns[0], returns[-2], returns[-1]) == (2.0, 1.5, 1.0)


def test_rollout_advantage_bootstraps_from_the_final_value_and_ignores_padding():
    reward, values = tensor([[1.0], [2.0], [99.0]]), tensor([[1.0], [3.0], [8.0], [99.0]])
    advantage = rollout_advantage(reward, torch.full((3, 1), 0.5), values, tensor([[True], [True], [False]]), 1.0)
    assert advantage.flatten().tolist() == [3, 3, 0]  # 1 + (2 + 8/2)/2 - 1, and 2 + 8/2 - 3


@pytest.mark.parametrize(
    ("output", "slope", "expected"),
    [
        (0.5, 1.0, 0.25),  # Q rises with p, which has a quarter of its range left above it
        (0.5, -1.0, -0.75),
        (1.0, 2.0, 0.0),
        (2.0, 1.0, -0.5),  # past the bound, and so turned round
        (-3.0, -1.0, 1.0),
    ],
)
def test_inverting_gradients(output, slope, expected):
    output = tensor(output, requires_grad=True)
    action = clip_inverting_gradients(output)
    (-slope * action).backward()
    assert (action, -output.grad) == (output.clamp(-1, 1), expected)


def test_generalized_advantage():
    td_error, discount = tensor([[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]]), tensor([[1.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
    advantage = generalized_advantage(td_error, discount, gae_lambda=0.5)
    assert advantage.T.tolist() == [[3, 4, 4], [2, 2, 4]]  # 1 + (2 + 4/2)/2, and with an episode's end 1 + 2/2


@pytest.mark.parametrize("steps", range(1, 20))
def test_generalized_advantage_agrees_with_the_plain_recursion(steps):
    td_error, discount = torch.randn(steps, 1), torch.rand(steps, 1) * (torch.rand(steps, 1) > 0.1)
    expected = td_error.clone()
    for t in reversed(range(steps - 1)):
        expected[t] += 0.9 * discount[t] * expected[t + 1]
    torch.testing.assert_close(generalized_advantage(td_error, discount, 0.9), expected)


def test_td_target_is_a_constant():
    target = td_target(tensor([1.0, 1.0]), tensor([0.5, 0.0]), tensor([8.0, 8.0], requires_grad=True))
    assert target.tolist() == [5.0, 1.0]
    assert not target.requires_grad


def test_td_target_does_not_broadcast():
    with pytest.raises(AssertionError):
        td_target(torch.ones(3), torch.ones(3), torch.ones(3, 1))


def test_value_of():
    assert value_of(tensor([[1.0, 2.0], [3.0, 4.0]]), tensor([1, 0])).tolist() == [2.0, 3.0]


def test_dueling_q_centres_the_advantages():
    assert dueling_q(tensor([[10.0, 1.0, 3.0]])).tolist() == [[9.0, 11.0]]  # 10 + (1 - 2), 10 + (3 - 2)


def test_masked_statistics_ignore_padding():
    values, mask = tensor([[2.0, 6.0, 99.0]]), tensor([[True, True, False]])
    assert masked_mean(values, mask) == 4.0
    assert unit_variance(values, mask)[mask].tolist() == [1.0, 3.0]  # the standard deviation is 2


@pytest.mark.parametrize("values", [[3.0], [0.1, 0.1, 0.1], [0.0, 0.0]])
def test_values_with_no_spread_are_not_scaled(values):
    values = tensor(values)
    assert torch.equal(unit_variance(values, torch.ones_like(values, dtype=torch.bool)), values)


def test_polyak():
    target, source = [tensor([0.0, 8.0])], [tensor([4.0, 0.1])]
    polyak_(target, source, 0.25)
    assert target[0].tolist() == pytest.approx([1.0, 6.025])
    polyak_(target, source, 1.0)
    assert torch.equal(target[0], source[0])


@pytest.mark.parametrize(
    ("max_norm", "max_value", "expected"),
    [
        (None, None, [3, -4]),
        (10, None, [3, -4]),
        (1, None, [0.6, -0.8]),  # the joint norm is 5
        (None, 3.5, [3, -3.5]),
        (2**0.5, 2, [1, -1]),  # first to [2, -2]
    ],
)
def test_clip_gradients(max_norm, max_value, expected):
    clipped = clip_gradients([tensor([3.0]), tensor([-4.0])], max_norm, max_value)
    assert torch.cat(clipped).tolist() == pytest.approx(expected)


def test_linear_schedule_stops_at_its_floor():
    assert [linear(1.0, 0.2, progress, 0.5) for progress in (0, 0.25, 0.5, 3)] == pytest.approx([1, 0.6, 0.2, 0.2])
    assert linear(1.0, 0.2, 0.0, duration=0.0) == 0.2


def test_learning_rate_schedules():
    factors = {name: [schedule(p) for p in (0, 1 / 3, 1, 1.1)] for name, schedule in LR_SCHEDULES.items()}
    assert factors["constant"] == [1, 1, 1, 1]
    assert factors["linear"] == pytest.approx([1, 2 / 3, 0, 0])
    assert factors["cosine"] == pytest.approx([1, 0.75, 0, 0])  # (1 + cos 60°) / 2
