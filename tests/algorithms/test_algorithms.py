"""What is particular to each algorithm."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Rows, action_probs, fit, observed, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from probes import UNIT, Constant, Target
from torch import tensor

from lit_rl import DDPG, DQN, PDQN, REINFORCE, DiscreteDDPG, HybridDDPG, load_policy
from lit_rl.data.batches import Rollout, Transitions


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
    model = small(DQN, Constant, hidden_sizes=[], **settings)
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
        def observe(self, step):
            before = flat(self.q_target)
            super().observe(step)
            if not torch.equal(before, flat(self.q_target)):
                moves.append(self.env_steps)
                torch.testing.assert_close(flat(self.q_target), (1 - tau) * before + tau * flat(self.q))

    fit(small(Watched, "CartPole-v1", tau=tau, num_envs=num_envs, target_update_interval=20, total_steps=80))
    assert moves == [20, 40, 60, 80]


def test_ddpg_losses():
    model = small(DDPG, lambda: Constant(UNIT), hidden_sizes=[])
    set_linear(model.actor, [[0.0]], [math.atanh(0.25)])
    set_linear(model.critic, [[0.0, 2.0]], [1.0])
    set_linear(model.actor_target, [[math.atanh(0.5)]], [0.0])
    set_linear(model.critic_target, [[4.0, 8.0]], [0.0])
    batch = transition([-1.0])
    assert model.critic_loss(batch)["loss"].item() == pytest.approx(36)  # Q = 1 - 2, against 1 + (4 + 8/2) / 2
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


def hybrid(algorithm, **settings):
    """Two options with a parameter each. The actor gives the parameters 0.5 and -0.25."""
    model = algorithm(lambda: Constant(spaces.Tuple([spaces.Discrete(2), spaces.Tuple([UNIT, UNIT])])), **settings)
    logits = [0.0, math.log(3)] * (algorithm is HybridDDPG)  # The probabilities are 1/4 and 3/4.
    for actor in (model.actor, model.actor_target):
        set_linear(actor, [[0.0]] * (len(logits) + 2), [*logits, 0.5, -0.25])
    for critic in (model.critic, model.critic_target):
        if settings.get("critic") == "probabilities":
            set_linear(critic, [[1.0, 4.0, 8.0, 2.0, 4.0]], [0.0])
        else:
            set_linear(critic.network, [[1.0, 2.0, 4.0], [0.0, 8.0, 4.0]], [0.0, 0.0])
    return model


@pytest.mark.parametrize(
    ("algorithm", "settings", "q", "next_value", "gain"),
    [
        (PDQN, {}, 4, 2, 1 - 1),  # The options are worth s + 2/2 and -4/4.
        (PDQN, {"multi_pass": False}, 8 + 4, 3, 0 + 3),  # s + 2/2 - 4/4, and 8/2 - 4/4
        (PDQN, {"option_parameters": [[], [0]]}, 8, 4, 0 + 4),
        (HybridDDPG, {}, 4, 2 / 4 - 3 / 4, 1 / 4 - 3 / 4),
        (HybridDDPG, {"critic": "probabilities"}, 8 + 2 + 4, 8, 7),  # s + 4/4 + 8 * 3/4 + 2/2 - 4/4
    ],
)
def test_hybrid_losses(algorithm, settings, q, next_value, gain):
    barrier = {"barrier_coef": 0.1} if algorithm is HybridDDPG else {}
    model = hybrid(algorithm, hidden_sizes=[], inverting_gradients=True, **settings, **barrier)
    batch = transition([0.0, 1.0, 1.0, 1.0])  # the second option, with both parameters at 1
    assert model.critic_loss(batch)["loss"].item() == pytest.approx((1 + next_value / 2 - q) ** 2)
    loss = model.actor_loss(batch)
    bonus = 0.1 * np.log([0.25, 0.75]).mean() if barrier else 0
    assert (loss["loss"] if barrier else loss).item() == pytest.approx(-gain - bonus)


@pytest.mark.parametrize(
    ("parts", "reads"),
    [
        ([spaces.Tuple([UNIT, spaces.Box(0, 1, (2,))])], [[1, 0, 0], [0, 1, 1]]),
        ([UNIT, UNIT], None),
        ([spaces.Box(0, 1, (2,))], None),
        ([spaces.Dict(run=UNIT, hop=UNIT)], None),
    ],
)
def test_only_a_tuple_with_a_box_for_each_option_pairs_them_up(parts, reads):
    critic = PDQN(lambda: Constant(spaces.Tuple([spaces.Discrete(2), *parts]))).critic
    assert (None if critic.reads is None else critic.reads.tolist()) == reads


def test_a_softmax_actor_is_sampled_in_training_and_greedy_in_evaluation():
    model = DiscreteDDPG(lambda: Constant(spaces.Discrete(3)), hidden_sizes=[], num_envs=20_000)
    set_linear(model.actor, [[0.0]] * 3, np.log([0.1, 0.6, 0.3]).tolist())
    obs = (np.zeros((20_000, 1), np.float32),)
    played = np.bincount(model.actions.to_env(model.behave(obs))) / 20_000
    assert played.tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.01)
    assert set(model.actions.to_env(model.greedy(obs))) == {1}


def test_inverting_gradients_brings_an_actor_back_from_far_past_a_bound():
    actions = []
    for inverting in (True, False):
        model = small(
            DDPG, lambda: Target(UNIT, [0.0]), inverting_gradients=inverting, learning_rate=0.02, noise_scale=1
        )
        model.actor.output.bias.data.fill_(20.0)
        actions.append(fit(model).act(observed(model, [0.0])).item())
    assert actions == pytest.approx([0, 1], abs=0.3)


def episodes():
    """Two real steps, with returns 2 and 6, of an episode that a time limit cut."""
    return Rollout(
        obs=(tensor([0.0, 0.0, 1.0, 0.0]).view(4, 1, 1),),
        action=tensor([[0], [1], [1]]),
        reward=tensor([[-1.0], [6.0], [99.0]]),
        discount=torch.full((3, 1), 0.5),
        weight=tensor([[1.0], [1.0], [0.0]]),
        memory=torch.zeros(1, 0),
    )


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
    set_linear(model.net.policy, [[0.0], [0.0]], [0.0, math.log(3)])  # the probabilities are 1/4 and 3/4
    if model.net.value:
        set_linear(SimpleNamespace(output=model.net.value), [[7.0]], [1.0])  # 1 within the episode, and 8 at its end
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
    assert action_probs(model, [0.0])[2] > 0.9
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
    assert action_probs(model, [0.0])[1] > 0.8


def test_the_entropy_bonus_gives_the_softmax_policy():
    settings = {"ent_coef": 1.0, "episodes_per_update": 8, "lr_schedule": "linear"}
    model = fit(small(REINFORCE, lambda: Target(spaces.Discrete(2), 0), total_steps=4_000, **settings))
    assert action_probs(model, [0.0])[0].item() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.04)


@pytest.mark.parametrize(("setting", "order"), [("max_grad_norm", 2), ("max_grad_value", math.inf)])
def test_clipping_bounds_the_step(setting, order):
    model = small(REINFORCE, baseline="none", optimizer=torch.optim.SGD, learning_rate=1.0, **{setting: 1e-3})
    before = flat(model.net.halves()[0])
    assert (flat(fit(model, max_steps=1).net.halves()[0]) - before).norm(order).item() == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(("tau", "interval"), [(1.0, 3), (0.25, 1)])
def test_the_lagged_policy_follows(tau, interval):
    settings = {"tau": tau, "target_update_interval": interval, "env_kwargs": {"max_episode_steps": 8}}
    model = small(REINFORCE, lagged_policy=True, total_steps=120, **settings)
    expected, checked = flat(model.net.halves()[0]), set()

    def check(*_):
        nonlocal expected
        if model.updates and model.updates % interval == 0 and model.updates not in checked:
            expected = (1 - tau) * expected + tau * flat(model.net.halves()[0])
            checked.add(model.updates)
        torch.testing.assert_close(flat(model.lagged_policy), expected)

    fit(model, callbacks=[LambdaCallback(on_train_batch_end=check)])
    assert len(checked) >= 3


def test_evaluation_and_the_saved_policy_use_the_lagged_copy():
    model = small(REINFORCE, lambda: Target(spaces.Discrete(2), 1), lagged_policy=True, tau=1e-9, eval_episodes=1)
    model.lagged_policy.policy.output.bias[0] = 5.0
    fit(model)
    assert action_probs(model, [0.0]).argmax() == 1
    assert (model.reporter.latest["eval/return"], load_policy(saved(model))([0.0])) == (-1, 0)


def test_reinforce_takes_unbounded_actions():
    model = fit(
        small(
            REINFORCE,
            lambda: Constant(spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, np.inf]))),
            total_steps=40,
        )
    )
    assert flat(model).isfinite().all()
