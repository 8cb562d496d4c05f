import copy

import numpy as np
import pytest
import torch
from helpers import Rows, fit, small
from probes import Constant, Counter
from torch.utils.data import DataLoader, IterableDataset

from lit_rl import DQN, REINFORCE
from lit_rl.data import datasets
from lit_rl.data.replay import ReplayBuffer
from lit_rl.errors import ConfigError


def collector_for(num_envs, frame_stack=1, subprocesses=False, seed=0, longest=5):
    model = DQN(Counter, env_kwargs={"longest": longest}, frame_stack=frame_stack, gamma=0.5, subprocesses=subprocesses)
    collector = model.new_collector(num_envs)
    collector.reset(np.random.SeedSequence(seed))
    return collector


def buffer_for(collector, capacity):
    return ReplayBuffer(capacity, collector.num_envs, collector.layout, collector.actions, collector.frames)


def transitions_of(step):
    """The naive way: whole stacks, twice."""
    next_obs = step.next_obs[0].copy()
    if len(step.ended):
        next_obs[step.ended] = step.final_obs[0]
    return list(
        zip(*(x.tolist() for x in (step.obs[0], step.action, step.reward, step.discount, next_obs)), strict=True)
    )


def contents(buffer):
    (obs,), action, reward, discount, (next_obs,) = buffer.gather(np.arange(len(buffer)))
    return list(zip(*(x.tolist() for x in (obs, action, reward, discount, next_obs)), strict=True))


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


@pytest.mark.parametrize("seed", range(25))
def test_replay_holds_what_a_list_would(seed):
    """Through wrap-around, restarts of the environments, and restores into other capacities."""
    rng = np.random.default_rng(seed)
    num_envs, frame_stack, longest = (int(rng.integers(1, high)) for high in (4, 5, 9))
    collector = collector_for(num_envs, frame_stack, seed=seed, longest=longest)
    buffer, expected = buffer_for(collector, rng.integers(1, 30)), []
    buffer.start(collector.obs)
    for t in range(120):
        if rng.random() < 0.05:
            state = copy.deepcopy(buffer.state_dict())
            buffer = buffer_for(collector, rng.integers(1, 30))
            buffer.load_state_dict(state)
        if rng.random() < 0.05:
            collector.reset(np.random.SeedSequence([seed, t]))
            buffer.start(collector.obs)
        step = collector.step(rng.integers(2, size=num_envs))
        buffer.add(step)
        expected = [*expected, *transitions_of(step)][-buffer.capacity :]
        assert contents(buffer) == expected


def test_replay_samples_uniformly_and_its_final_frames_stay_few():
    collector = collector_for(2)
    buffer = buffer_for(collector, 10)
    buffer.start(collector.obs)
    for _ in range(503):
        buffer.add(collector.step(np.zeros(2, int)))
    (obs,), *_ = buffer.sample(20_000, np.random.default_rng(0))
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
    assert dataset.env_steps == 100


@pytest.mark.parametrize(("num_envs", "episodes"), [(1, 1), (1, 3), (4, 2)])
def test_the_episode_dataset_yields_each_episode_whole_and_once(num_envs, episodes):
    model = small(REINFORCE, Counter, gamma=0.5, num_envs=num_envs, episodes_per_update=episodes)
    seen = []
    for batch in model.train_dataloader():
        assert len(batch.mask) == episodes
        for index, length in enumerate(batch.mask.sum(1).tolist()):
            seen.append(batch.obs[0][index, 0, 0].item())
            assert batch.obs[0][index, :length].tolist() == [[seen[-1], t] for t in range(length)]
            assert batch.final_obs[0][index].tolist() == [seen[-1], length]
            assert batch.reward_to_go[index, 0] == sum((t + 1) * 0.5**t for t in range(length))
            assert batch.discount_to_go[index, 0].item() in (0, 0.5**length)
    assert len(set(seen)) == len(seen) == model.reporter.episodes.count // episodes * episodes


def test_acting_never_lags_behind_learning():
    seen = []

    class Watched(DQN):
        def behave(self, obs):
            seen.append((self.env_steps, self.updates))
            return super().behave(obs)

    fit(small(Watched, "CartPole-v1", total_steps=200, learning_starts=50))
    assert seen == [(steps, steps - 50) for steps in range(50, 200)]


def test_an_endless_episode_is_refused_where_whole_ones_are_needed(monkeypatch):
    monkeypatch.setattr(datasets, "MAX_EPISODE_STEPS", 100)
    with pytest.raises(ConfigError, match=r"not ended after 100 steps.*time limit"):
        fit(small(REINFORCE, lambda: Constant(length=10**9)))


def test_no_return_is_logged_before_an_episode_ends():
    logger = Rows()
    fit(small(DQN, lambda: Constant(length=300), log_interval=10), logger=logger)
    assert [(row["env_steps"], row["episode/return"]) for row in logger.rows if "episode/return" in row] == [(300, 300)]
    assert logger.column("env_steps") == list(range(10, 401, 10))
