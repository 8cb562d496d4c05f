import numpy as np
import pytest
import torch
from gymnasium import spaces

from lit_rl.envs.observations import ObservationLayout
from lit_rl.nn.noise import OrnsteinUhlenbeckNoise
from lit_rl.nn.normalizers import MovingMean, ObservationNormalizer, RewardNormalizer
from lit_rl.nn.preprocess import Preprocessor


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (spaces.Discrete(3, start=-1), 0, [0, 1, 0]),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), [6, 0], [0, 1, 1, 0, 0]),
        (spaces.MultiDiscrete([[2], [2]]), [[1], [0]], [0, 1, 1, 0]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
        (spaces.Box(0, 255, (2,), np.uint8), [255, 51], [1, 0.2]),
        (spaces.Box(0, 9, (2,), np.uint8), [9, 3], [9, 3]),
    ],
)
def test_preprocessing(space, obs, expected):
    layout = ObservationLayout(space)
    (features,) = Preprocessor(layout, 1, False)(tuple(map(torch.from_numpy, layout.stack([obs]))), torch.float32)
    assert features.tolist() == [pytest.approx(expected)]


@pytest.mark.parametrize("seed", range(5))
def test_running_moments_match_those_of_all_the_data(seed):
    rng = np.random.default_rng(seed)
    batches = [rng.normal(1e4, 2, (rng.integers(1, 9), 3)).astype(np.float32) for _ in range(20)]
    normalizer = ObservationNormalizer((3,))
    for batch in batches[:10]:
        normalizer.update(batch)
    restored = ObservationNormalizer((3,))
    restored.load_state_dict(normalizer.state_dict())
    for batch in batches[10:]:
        restored.update(batch)
    data = np.concatenate(batches).astype(np.float64)
    assert restored(torch.from_numpy(data)).numpy() == pytest.approx((data - data.mean(0)) / data.std(0), abs=1e-3)


def test_rewards_are_scaled_by_the_spread_of_their_discounted_sums():
    normalizer = RewardNormalizer(num_envs=1, gamma=0.5)
    for reward, ended in [(2.0, []), (5.0, [0]), (2.0, []), (5.0, [])]:
        normalizer.observe(np.array([reward]), np.array(ended, int))
    assert normalizer(torch.tensor([4.0, 1e9])).tolist() == pytest.approx(
        [2, 10]
    )  # the sums 2, 6, 2, 6 have a std of 2


def test_moving_mean_is_that_of_earlier_values():
    mean = MovingMean(rate=0.5)
    assert [mean(torch.tensor(value)).item() for value in (3.0, 6.0, 0.0)] == [0, 3, 5]  # (3/4 + 6/2) / (3/4)


def test_ornstein_uhlenbeck_steps():
    noise = OrnsteinUhlenbeckNoise((2, 1), theta=2.0, dt=0.25)
    rng, draws = np.random.default_rng(0), np.random.default_rng(0).standard_normal((2, 2, 1))
    assert noise.sample(rng) == pytest.approx(0.5 * draws[0])
    noise.reset(np.array([1]))
    kept = np.array([[1], [0]]) * 0.5 * draws[0]
    assert noise.sample(rng) == pytest.approx((1 - 2 * 0.25) * kept + 0.5 * draws[1])
