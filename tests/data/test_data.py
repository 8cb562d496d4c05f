import copy

import numpy as np
import pytest
import torch
from helpers import fit, small
from probes import Constant, Counter
from torch.utils.data import DataLoader, IterableDataset

from lit_rl import DQN, REINFORCE, Policy
from lit_rl.data import replay, rollouts
from lit_rl.data.clock import Clock
from lit_rl.data.readers import NStepReader
from lit_rl.data.replay import ReplayBuffer
from lit_rl.data.samplers import TD_ERRORS, PrioritizedSampler, Sampler
from lit_rl.data.sum_tree import SumTree
from lit_rl.utils.errors import ConfigError


def collector_for(num_envs, frame_stack=1, subprocesses=False, seed=0, longest=5):
    model = DQN(Counter, env_kwargs={"longest": longest}, frame_stack=frame_stack, gamma=0.5, subprocesses=subprocesses)
    collector = model.new_collector(num_envs)
    collector.reset(np.random.SeedSequence(seed))
    return collector


def replay_for(collector, capacity, n_steps=1, prioritized=False):
    buffer = ReplayBuffer(capacity, collector.num_envs, collector.layout, collector.actions, collector.frames)
    reader = NStepReader(buffer, n_steps, lambda reward, discount: reward)
    return buffer, PrioritizedSampler(reader, Clock(100), alpha=0.5, beta=0.5) if prioritized else Sampler(reader)


def transitions_of(step):
    """The naive way: whole stacks, twice."""
    next_obs = step.next_obs[0].copy()
    if len(step.ended):
        next_obs[step.ended] = step.final_obs[0]
    return list(
        zip(*(x.tolist() for x in (step.obs[0], step.action, step.reward, step.discount, next_obs)), strict=True)
    )


def as_lists(batch):
    (obs,), action, reward, discount, (next_obs,), _ = batch
    return list(zip(*(x.tolist() for x in (obs, action, reward, discount, next_obs)), strict=True))


def contents(sampler):
    return as_lists(sampler.reader.read(np.arange(len(sampler.buffer))))


@pytest.mark.parametrize("subprocesses", [False, True])
def test_every_step_is_a_real_transition(subprocesses):
    collector = collector_for(3, subprocesses=subprocesses)
    steps = [collector.step(np.zeros(3, int)) for _ in range(50)]
    collector.close()
    for step in steps:
        for env, ((episode, t), _, reward, discount, next_obs) in enumerate(transitions_of(step)):
            assert (next_obs, reward) == ([episode, t + 1], t + 1)
            assert discount == 0.5 or (discount == 0 and env in step.ended)
        assert step.episodes == [
            {"return": t * (t + 1) / 2, "length": t} for t in (step.obs[0][step.ended, 1] + 1).tolist()
        ]
        assert not step.next_obs[0][step.ended, 1].any()
    assert {d for step in steps for d in step.discount[step.ended]} == {0, 0.5}  # a time limit keeps gamma
    assert len(set(steps[0].obs[0][:, 0])) == 3  # no two environments share a random stream


def test_frame_stacks_never_cross_an_episode_edge():
    collector = collector_for(2, frame_stack=3)
    for _ in range(30):
        for obs, *_, next_obs in transitions_of(collector.step(np.zeros(2, int))):
            episode, t = obs[-1]
            assert obs == [[episode, max(t - back, 0)] for back in (2, 1, 0)]
            assert next_obs == [*obs[1:], [episode, t + 1]]


def windows(transitions, cuts, num_envs, n_steps):
    """The naive n-step transitions, from single ones and from whether each is its episode's last."""
    result = []
    for first, (obs, action, *_) in enumerate(transitions):
        total, weight = 0.0, 1.0
        for at in range(first, len(transitions), num_envs)[:n_steps]:
            *_, reward, discount, next_obs = transitions[at]
            total, weight = total + weight * reward, weight * discount
            if cuts[at]:
                break
        result.append((obs, action, total, weight, next_obs))
    return result


@pytest.mark.parametrize("seed", range(40))
def test_replay_holds_what_a_list_would(seed):
    """Through wrap-around, restarts of the environments, and restores into other capacities and kinds."""
    rng = np.random.default_rng(seed)
    num_envs, frame_stack, longest, n_steps = (int(rng.integers(1, high)) for high in (4, 5, 9, 5))
    collector = collector_for(num_envs, frame_stack, seed=seed, longest=longest)
    (buffer, sampler), expected, cuts = replay_for(collector, rng.integers(1, 30), n_steps, seed % 2), [], []
    buffer.start(collector.obs)
    for t in range(120):
        if rng.random() < 0.05:
            state = copy.deepcopy(sampler.get_state())
            buffer, sampler = replay_for(collector, rng.integers(1, 30), n_steps, rng.integers(2))
            sampler.set_state(state)
        if cuts and rng.random() < 0.05:
            collector.reset(np.random.SeedSequence([seed, t]))
            buffer.start(collector.obs)
            cuts[-num_envs:] = [True] * num_envs
        step = collector.step(rng.integers(2, size=num_envs))
        buffer.add(step)
        expected = [*expected, *transitions_of(step)][-buffer.capacity :]
        cuts = [*cuts, *(env in step.ended for env in range(num_envs))][-buffer.capacity :]
        assert contents(sampler) == (held := windows(expected, cuts, num_envs, n_steps))
        assert all(transition in held for transition in as_lists(sampler.sample(8, rng)))
        if sampler.adaptive:
            assert np.count_nonzero(sampler.tree.priorities) == len(buffer)
            sampler.after_update({TD_ERRORS: torch.from_numpy(rng.normal(size=8))})


@pytest.mark.parametrize("slots", [7, 1_025, 40_000])
def test_the_sum_tree_draws_in_proportion(slots):
    rng, tree = np.random.default_rng(0), SumTree(slots)
    tree.set(np.arange(slots), rng.random(slots))
    tree.draw(1, rng)
    tree.set(np.arange(slots), 0.0)
    tree.set(chosen := np.array([0, 1, slots // 2, slots - 1]), np.array([1.0, 2.0, 3.0, 4.0]) * 1e-9)
    drawn, counts = np.unique(tree.draw(20_000, rng), return_counts=True)
    assert (drawn.tolist(), counts.tolist()) == (chosen.tolist(), pytest.approx([2e3, 4e3, 6e3, 8e3], rel=0.07))


def test_priorities_follow_errors_and_weights_make_up_for_them():
    collector, rng = collector_for(1, longest=10**6), np.random.default_rng(0)
    buffer, sampler = replay_for(collector, 3, prioritized=True)
    buffer.start(collector.obs)
    for _ in range(2):
        buffer.add(collector.step(np.zeros(1, int)))
    errors = torch.where(sampler.sample(50, rng).reward == 1, 1.0, -16.0)
    sampler.after_update({TD_ERRORS: errors})  # the priorities become 1 and 4
    buffer.add(collector.step(np.zeros(1, int)))  # and a new one gets the highest
    batch = sampler.sample(9_000, rng)
    assert batch.reward.long().bincount()[1:].tolist() == pytest.approx([1_000, 4_000, 4_000], rel=0.1)
    assert batch.weight.tolist() == pytest.approx(torch.where(batch.reward == 1, 1, 4**-0.5).tolist())
    sampler.clock.env_steps = 100
    assert sampler.sample(100, rng).weight.min() == pytest.approx(1 / 4)


def test_priorities_catch_up_with_any_number_of_new_transitions():
    collector, rng = collector_for(2, frame_stack=2), np.random.default_rng(0)
    buffer, sampler = replay_for(collector, 6, prioritized=True)
    buffer.start(collector.obs)
    for steps in (1, 9, 2, 3, 4, 5):
        for _ in range(steps):
            buffer.add(collector.step(np.zeros(2, int)))
        sampler.sample(200, rng)
        newest_first = np.roll(sampler.tree.priorities, -buffer.cursor)[::-1]
        new = min(2 * steps, 6)
        assert newest_first.tolist() == pytest.approx(
            [1] * new + [0.5] * (len(buffer) - new) + [0] * (10 - len(buffer)), abs=1e-5
        )
        sampler.after_update({TD_ERRORS: torch.full((200,), 0.25)})


def test_large_frames_are_kept_once_and_terminal_ones_not_at_all(monkeypatch):
    monkeypatch.setattr(replay, "LARGE_BYTES", 0)
    collector, expected = collector_for(2, frame_stack=3), []
    buffer, sampler = replay_for(collector, 40)
    buffer.start(collector.obs)
    for _ in range(90):
        buffer.add(step := collector.step(np.zeros(2, int)))
        for obs, action, reward, discount, next_obs in transitions_of(step):
            expected.append((obs, action, reward, discount, next_obs if discount else [*obs[1:], obs[-1]]))
        assert contents(sampler) == expected[-40:]
    assert len(buffer.frames[0]) == 40 + 3 * 2


def test_replay_samples_uniformly_and_its_final_frames_stay_few():
    collector = collector_for(2)
    buffer, sampler = replay_for(collector, 10)
    buffer.start(collector.obs)
    for _ in range(503):
        buffer.add(collector.step(np.zeros(2, int)))
    (obs,), *_ = sampler.sample(20_000, np.random.default_rng(0))
    _, counts = obs.unique(dim=0, return_counts=True)
    assert counts.tolist() == pytest.approx([2_000] * 10, rel=0.1)
    assert obs.dtype == torch.int32
    assert len(buffer.pool[0]) <= 30


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 80),
        ({"train_freq": 4}, 20),
        ({"train_freq": 4, "gradient_steps": -1}, 80),
        ({"train_freq": 8, "gradient_steps": 3}, 33),  # at steps 24, 32, ..., 96, and at the end
        ({"num_envs": 4}, 80),
        ({"num_envs": 4, "gradient_steps": 1}, 20),
    ],
)
def test_the_replay_dataset_alone_yields_the_right_number_of_batches(settings, expected):
    dataset = small(DQN, total_steps=100, learning_starts=20, batch_size=7, **settings).train_dataloader()
    assert isinstance(dataset, IterableDataset)
    batches = list(DataLoader(dataset, batch_size=None))
    assert [batch.obs[0].shape for batch in batches] == [(7, 4)] * expected
    assert dataset.clock.env_steps == 100


@pytest.mark.parametrize(("num_envs", "episodes"), [(1, 1), (1, 3), (4, 2)])
def test_the_episode_dataset_yields_each_episode_whole_and_once(num_envs, episodes):
    model = small(REINFORCE, Counter, gamma=0.5, num_envs=num_envs, episodes_per_update=episodes)
    seen = []
    for batch in model.train_dataloader():
        assert batch.weight.shape[1] == episodes
        for index, length in enumerate((batch.weight > 0).sum(0).tolist()):
            seen.append(batch.obs[0][0, index, 0].item())
            assert batch.obs[0][: length + 1, index].tolist() == [[seen[-1], t] for t in range(length + 1)]
            assert batch.reward[:length, index].tolist() == list(range(1, length + 1))
            assert batch.discount[: length - 1, index].tolist() == [0.5] * (length - 1)
    assert len(set(seen)) == len(seen) == model.reporter.episodes.count // episodes * episodes


def test_the_last_action_travels_with_each_observation_in_training_and_in_the_policy():
    model = fit(small(DQN, Counter, observe_action=True, total_steps=60))
    obs, action, _, _, next_obs, _ = model.dataset.sampler.reader.read(np.arange(60))
    assert torch.equal(next_obs[1][:, 0], action + 1)
    assert obs[1][1:, 0].tolist() == torch.where(obs[0][1:, 1] == 0, 0, action[:-1] + 1).tolist()
    policy = Policy(model)
    first, _ = policy([0, 0]), policy([0, 1])
    assert policy._obs[1].item() == first + 1
    policy.reset()
    policy([0, 0])
    assert policy._obs[1].item() == 0


def test_acting_never_lags_behind_learning():
    seen = []

    class Watched(DQN):
        def behave(self, obs):
            seen.append((self.env_steps, self.updates))
            return super().behave(obs)

    fit(small(Watched, "CartPole-v1", total_steps=200, learning_starts=50))
    assert seen == [(steps, steps - 50) for steps in range(50, 200)]


def test_an_endless_episode_is_refused_where_whole_ones_are_needed(monkeypatch):
    monkeypatch.setattr(rollouts, "MAX_EPISODE_STEPS", 100)
    with pytest.raises(ConfigError, match=r"not ended after 100 steps.*time limit"):
        fit(small(REINFORCE, lambda: Constant(length=10**9)))
