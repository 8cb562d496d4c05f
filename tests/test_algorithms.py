"""What is particular to each algorithm."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Rows, fit, observed, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from probes import UNIT, Constant, NormedEncoder, Target
from torch import tensor

from lit_rl import DDPG, DQN, REINFORCE, load_policy
from lit_rl.data.batches import Episodes, Transitions


@torch.no_grad()
def set_linear(network, weight, bias):
    network.output.weight.copy_(tensor(weight))
    network.output.bias.copy_(tensor(bias))


def transition(action):
    """From observation 0 to observation 1, with a reward of 1 and a discount of a half."""
    return Transitions((tensor([[0.0]]),), tensor([action]), tensor([1.0]), tensor([0.5]), (tensor([[1.0]]),))


def flat(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ({}, (1 + 10 / 2 - 0.5) ** 2),
        ({"double": True}, (1 + 6 / 2 - 0.5) ** 2),
        ({"target_network": False}, (1 + 4 / 2 - 0.5) ** 2),
        ({"loss": "huber"}, (1 + 10 / 2 - 0.5) - 0.5),  # on its linear part
    ],
)
def test_dqn_loss(settings, loss):
    model = DQN(Constant, hidden_sizes=[], **settings)
    set_linear(model.q, [[1.0], [4.0]], [0.5, 0.0])  # Q is 0.5 for the action taken, and then [1.5, 4]
    if model.q_target:
        set_linear(model.q_target, [[10.0], [6.0]], [0.0, 0.0])
    assert model.q_loss(transition(0))["loss"] == loss


@pytest.mark.parametrize("settings", [{"dueling": True, "double": True}, {"tau": 0.05}, {"target_network": False}])
def test_dqn_variants_learn_the_true_values(settings):
    model = small(DQN, lambda: Constant(length=3, terminate=False), gamma=0.5, learning_rate=0.01, **settings)
    assert fit(model).q(observed(model, [0.0])).tolist() == [pytest.approx([2, 2], abs=0.1)]


def test_epsilon_falls_linearly_to_its_floor_and_drives_exploration():
    logger = Rows()
    settings = {"exploration_fraction": 0.25, "exploration_final_eps": 0.2, "log_interval": 500, "learning_rate": 0.01}
    model = fit(small(DQN, lambda: Target(spaces.Discrete(2), 0), total_steps=4_000, **settings), logger=logger)
    assert model.reporter.latest["train/epsilon"] == 0.2
    assert logger.column("train/epsilon")[:4] == pytest.approx(
        [0.68, 0.6, 0.36, 0.2]
    )  # at 400, 500, 800 and 1,000 steps
    assert model.dataset.buffer.action[2_000:4_000].mean() == pytest.approx(0.1, abs=0.025)  # half of the random ones


@pytest.mark.parametrize("tau", [1.0, 0.25])
@pytest.mark.parametrize("num_envs", [1, 4])
def test_dqn_target_moves_every_so_many_environment_steps(tau, num_envs):
    moves = []

    class Watched(DQN):
        def on_env_step(self, step):
            before = flat(self.q_target)
            super().on_env_step(step)
            if not torch.equal(before, flat(self.q_target)):
                moves.append(self.env_steps)
                torch.testing.assert_close(flat(self.q_target), (1 - tau) * before + tau * flat(self.q))

    fit(small(Watched, "CartPole-v1", tau=tau, num_envs=num_envs, target_update_interval=100))
    assert moves == [100, 200, 300, 400]


def test_a_hard_copy_includes_batch_norm_statistics():
    model = fit(small(DQN, encoder=NormedEncoder, train_freq=3, target_update_interval=40), max_epochs=1)
    assert model.q.trunk.encoder.module[1].num_batches_tracked == model.updates  # acting and targets did not count
    torch.testing.assert_close(model.q_target.state_dict(), model.q.state_dict(), rtol=0, atol=0)


def test_ddpg_losses():
    model = DDPG(lambda: Constant(UNIT), hidden_sizes=[])
    set_linear(model.actor, [[0.0]], [math.atanh(0.25)])
    set_linear(model.critic, [[0.0, 2.0]], [1.0])
    set_linear(model.actor_target, [[math.atanh(0.5)]], [0.0])
    set_linear(model.critic_target, [[4.0, 8.0]], [0.0])
    batch = transition([-1.0])
    assert model.critic_loss(batch).item() == pytest.approx(36)  # Q = 1 - 2, and its target is 1 + (4 + 8/2) / 2
    assert model.actor_loss(batch).item() == pytest.approx(-1.5)  # Q = 1 + 2/4


def test_ddpg_targets_follow_softly():
    model = small(DDPG, tau=0.25)
    before = {name: flat(getattr(model, name)) for name in ("actor", "critic")}
    fit(model, max_steps=2)
    for name, old in before.items():
        new = flat(getattr(model, name))
        assert not torch.equal(new, old)
        torch.testing.assert_close(flat(getattr(model, f"{name}_target")), 0.75 * old + 0.25 * new)


def test_ddpg_noise_is_reset_for_each_environment_at_its_own_episode_end():
    lengths, silent = iter([1, 2, 3]), []  # the first copy is only asked for its spaces

    class Watched(DDPG):
        def on_env_step(self, step):
            super().on_env_step(step)
            silent.append((self.noise.state[:, 0] == 0).tolist())

    fit(
        small(Watched, lambda: Constant(UNIT, next(lengths)), num_envs=2, noise="ou", learning_starts=0, total_steps=40)
    )
    assert silent == [[t % 2 == 0, t % 3 == 0] for t in range(1, 21)]


def test_ddpg_noise_decays_and_actions_are_clipped():
    settings = {"noise_scale": 3.0, "noise_final_scale": 0.05, "noise_decay_fraction": 0.5, "learning_starts": 0}
    model = fit(
        small(DDPG, lambda: Constant(spaces.Box(5, 6, (1,))), total_steps=1_000, learning_rate=1e-9, **settings)
    )
    actions = model.dataset.buffer.action[:1_000]
    assert (actions[:100].min(), actions[:100].max()) == (-1, 1)
    assert actions[500:].std() == pytest.approx(0.05, rel=0.15)


def episodes():
    """Two real steps, with returns 2 and 6, of an episode that a time limit cut."""
    mask = tensor([[True, True, False]])
    returns, discounts = tensor([[2.0, 6.0, 99.0]]), tensor([[0.25, 0.5, 0.5]])
    return Episodes((torch.zeros(1, 3, 1),), tensor([[0, 1, 1]]), returns, discounts, (torch.ones(1, 1),), mask)


@pytest.mark.parametrize(
    ("settings", "advantages"),
    [
        ({"baseline": "none"}, [2, 6]),
        ({"baseline": "none", "normalize_advantage": True}, [1, 3]),
        ({"baseline": "mean"}, [-2, 2]),
        ({"baseline": "learned"}, [2 + 8 / 4 - 1, 6 + 8 / 2 - 1]),
    ],
)
def test_reinforce_loss(settings, advantages):
    model = REINFORCE(Constant, hidden_sizes=[], ent_coef=0.1, **settings)
    set_linear(model.policy.head, [[0.0], [0.0]], [0.0, math.log(3)])  # the probabilities are 1/4 and 3/4
    if model.value:
        set_linear(model.value, [[7.0]], [1.0])  # 1 within the episode, and 8 at its end
        assert model.value_loss(episodes()) == 3**2 + 9**2
    model.policy_loss(episodes())  # gives the moving mean an earlier batch
    log_p = np.log([0.25, 0.75])
    entropy = -log_p @ [0.25, 0.75]
    assert model.policy_loss(episodes())["loss"].item() == pytest.approx(-log_p @ advantages - 2 * 0.1 * entropy)


@pytest.mark.parametrize("baseline", ["none", "mean", "learned"])
@pytest.mark.parametrize("episodes_per_update", [1, 4])
def test_reinforce_learns_from_episodes_of_one_step(baseline, episodes_per_update):
    settings = {"baseline": baseline, "episodes_per_update": episodes_per_update, "learning_rate": 0.02}
    model = fit(small(REINFORCE, lambda: Target(spaces.Discrete(3), 2), **settings))
    assert model.policy(observed(model, [0.0])).probs[0, 2] > 0.9
    assert model.updates == 400 // episodes_per_update


@pytest.mark.parametrize("baseline", ["none", "mean", "learned"])
def test_reinforce_does_not_favour_short_episodes(baseline):
    class Patience(Constant):
        """The first action picks between 1 now and 2 after ten steps."""

        def observe(self):
            return np.float32([self.t > 0])

        def reward(self, action):
            if self.t == 0:
                self.length = 10 if action else 1
            return (2.0 if self.length == 10 else 1.0) * (self.t + 1 == self.length)

    model = fit(small(REINFORCE, Patience, baseline=baseline, gamma=1.0, total_steps=4_000))
    assert model.policy(observed(model, [0.0])).probs[0, 1] > 0.8


def test_the_entropy_bonus_gives_the_softmax_policy():
    settings = {"ent_coef": 1.0, "episodes_per_update": 8, "lr_schedule": "linear"}
    model = fit(small(REINFORCE, lambda: Target(spaces.Discrete(2), 0), total_steps=4_000, **settings))
    assert model.policy(observed(model, [0.0])).probs[0, 0].item() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.04)


@pytest.mark.parametrize(("setting", "order"), [("max_grad_norm", 2), ("max_grad_value", math.inf)])
def test_clipping_bounds_the_step(setting, order):
    model = small(REINFORCE, baseline="none", optimizer=torch.optim.SGD, learning_rate=1.0, **{setting: 1e-3})
    before = flat(model.policy)
    assert (flat(fit(model, max_steps=1).policy) - before).norm(order).item() == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(("tau", "interval"), [(1.0, 3), (0.25, 1)])
def test_the_lagged_policy_follows(tau, interval):
    model = small(REINFORCE, lagged_policy=True, tau=tau, target_update_interval=interval)
    expected, checked = flat(model.policy), set()

    def check(*_):
        nonlocal expected
        if model.updates and model.updates % interval == 0 and model.updates not in checked:
            expected = (1 - tau) * expected + tau * flat(model.policy)
            checked.add(model.updates)
        torch.testing.assert_close(flat(model.lagged_policy), expected)

    fit(model, callbacks=[LambdaCallback(on_train_batch_end=check)])
    assert len(checked) >= 3


def test_evaluation_and_the_saved_policy_use_the_lagged_copy():
    model = small(REINFORCE, lambda: Target(spaces.Discrete(2), 1), lagged_policy=True, tau=1e-9, eval_episodes=1)
    model.lagged_policy.head.output.bias[0] = 5.0
    fit(model)
    assert model.policy(observed(model, [0.0])).mode == 1
    assert (model.reporter.latest["eval/return"], load_policy(saved(model))([0.0])) == (-1, 0)


def test_reinforce_takes_unbounded_actions():
    model = fit(small(REINFORCE, lambda: Constant(spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, np.inf])))))
    assert flat(model).isfinite().all()
