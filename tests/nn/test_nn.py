import numpy as np
import pytest
import torch
from gymnasium import spaces

from lit_rl import PPO
from lit_rl.envs.actions import DiscreteActions
from lit_rl.envs.spaces.compound_actions import CompoundActions
from lit_rl.envs.spaces.observations import ObservationLayout
from lit_rl.nn import ConvEncoder
from lit_rl.nn.actor_critic import Tower
from lit_rl.nn.distributions import Categorical, PolicyHead
from lit_rl.nn.encoders import make_encoder
from lit_rl.nn.exploration import OrnsteinUhlenbeckNoise
from lit_rl.nn.networks import Trunk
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
    assert restored.on_array(data) == pytest.approx((data - data.mean(0)) / data.std(0), abs=1e-3)


def test_rewards_are_scaled_by_the_spread_of_their_discounted_sums():
    normalizer = RewardNormalizer(num_envs=1, gamma=0.5)
    for reward, ended in [(2.0, []), (5.0, [0]), (2.0, []), (5.0, [])]:
        normalizer.observe(np.array([reward]), np.array([0.5]), np.array(ended, int))
    # The sums 2, 6, 2, 6 have a standard deviation of 2.
    assert normalizer.normalize(np.float32([4, 1e9]), np.float32([0.5, 0.5])) == pytest.approx([2, 10])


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


def test_categorical_agrees_with_torch_and_samples_by_its_probabilities():
    logits = torch.tensor([-1e4, 0.0, -1e4, 1.0, 2.0, -1e4]).expand(40_000, -1)
    ours, theirs = Categorical(logits), torch.distributions.Categorical(logits=logits)
    actions = ours.sample()
    torch.testing.assert_close((ours.log_prob(actions), ours.entropy()), (theirs.log_prob(actions), theirs.entropy()))
    shares = actions.bincount(minlength=6) / len(actions)
    torch.testing.assert_close(shares, theirs.probs[0], atol=0.01, rtol=0)
    assert not shares[[0, 2, 5]].any()


def test_a_compound_policy_is_the_product_of_its_parts():
    space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2), spaces.Discrete(3)])
    head = PolicyHead(1, CompoundActions(space), log_std_init=0.0)
    head.output.bias.data = torch.cat([torch.tensor([1, 3, 1, 1, 2]).log(), torch.tensor([0.5])])
    policy = head(torch.zeros(20_000, 1), legal=torch.tensor([True, True, False, True, True]))
    assert policy.mode[0].tolist() == [1, 2, 0.5]
    normal = -0.5 * np.log(2 * np.pi)
    assert policy.log_prob(torch.tensor([0, 2, 1.5]).expand(20_000, 3))[0].item() == pytest.approx(
        np.log(1 / 4 * 2 / 3) + normal - 0.5
    )
    probs = np.array([1 / 4, 3 / 4, 1 / 3, 2 / 3])
    assert policy.entropy()[0].item() == pytest.approx(-probs @ np.log(probs) + 0.5 - normal)
    assert policy.sample().mean(0).tolist() == pytest.approx([3 / 4, 5 / 3, 0.5], abs=0.02)


@pytest.mark.parametrize(("bptt_steps", "reached"), [(None, [1, 1, 1, 1, 1]), (3, [0, 0, 0, 1, 1])])
def test_an_lstm_gives_a_sequence_what_it_gave_each_step_and_cuts_gradients_as_told(bptt_steps, reached):
    preprocessor = Preprocessor(ObservationLayout(spaces.Box(-1, 1, (2,))), 1, False)
    tower = Tower(Trunk(make_encoder(preprocessor, None), lambda size: (torch.nn.Identity(), size)), 4, bptt_steps)
    obs, first = torch.randn(5, 3, 2, requires_grad=True), torch.randn(3, 8)
    sequence, last = tower((obs,), first)
    memory = first
    for step in range(5):
        features, memory = tower((obs[step],), memory)
        torch.testing.assert_close(features, sequence[step])
    torch.testing.assert_close(memory, last)
    sequence[-1].sum().backward()
    assert obs.grad.flatten(1).any(1).tolist() == reached


def test_a_logit_is_the_dot_product_of_the_state_and_the_actions_embedding():
    actions = DiscreteActions(spaces.Discrete(3))
    actions.features = np.array([[1, 0], [0, 1], [1, 1]])
    head = PolicyHead(2, actions, 0.0)
    head.output.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]])  # the actions embed as [1, 2], [3, 4] and [4, 6]
    assert head(torch.tensor([[10.0, 1.0]])).logits.tolist() == [[12, 34, 46]]


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((9, 9, 12), 12),
        ((12, 9, 9), 12),
        ((9, 7, 5), 5),
        ((9, 7), 1),
        ((3, 9, 7), 3),
        ((9, 7, 3), 3),
        ((9, 7, 1), 1),
        ((2, 9, 7, 3), 6),
    ],
)
def test_the_conv_encoder_finds_the_channels(shape, channels):
    encoder = ConvEncoder(spaces.Box(0, 1, shape), channels=[5], kernels=[3], strides=[2])
    assert encoder.layers[0].in_channels == channels
    assert encoder(torch.rand(2, *shape)).shape == (2, 5 * 5 * (4 if 7 in shape else 5))


def test_the_first_weights_do_not_depend_on_the_number_of_threads():
    def built_with(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        return PPO("CartPole-v1", hidden_sizes=[256, 256]).state_dict()

    torch.testing.assert_close(built_with(2), built_with(1), rtol=0, atol=0)
