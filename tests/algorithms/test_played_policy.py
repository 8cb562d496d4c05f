"""On-policy losses see the policy that played, whatever has changed since."""

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import fit, saved, small
from torch import nn

from lit_rl import A2C, PPO, REINFORCE

SETTINGS = {"normalize_observations": True, "num_envs": 3, "total_steps": 90, "compile": False, "learning_rate": 0.05}


class Drifting(gym.Env):
    """Observations in raw units whose statistics never settle. No two are the same."""

    observation_space = spaces.Dict({"kind": spaces.Discrete(2), "x": spaces.Box(-np.inf, np.inf, (2,), np.float64)})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.step(0)[::4]

    def step(self, action):
        self.age += 1
        obs = {"kind": self.age % 2, "x": 5_000 + 100 * self.age**2 + 300 * self.np_random.normal(size=2)}
        mask = np.array([1, 1, self.age % 2], np.int8)
        return obs, float(action), self.age > 1 and self.np_random.random() < 0.2, False, {"action_mask": mask}


class Noisy(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, obs):
        return self.layers(obs["x"])


class Watched:
    """Notes what acting saw, and each batch. A step is known by its raw observation."""

    def on_fit_start(self):
        self.played, self.batches = {}, []

    def explore(self, obs, memory):
        seen = self.preprocess(tuple(map(torch.from_numpy, obs)), self.dtype)
        notes = [seen[1]]
        if isinstance(self, PPO):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                features, value, _ = self.net(seen, torch.from_numpy(memory.copy()))
                notes += [self.net.policy(features, self.legal(seen)).log_probs, value]
        self.played |= {key: row for key, *row in zip(keys(torch.from_numpy(obs[1])), *notes, strict=True)}
        return super().explore(obs, memory)

    def prepare(self, batch):
        prepared = super().prepare(batch)
        if hasattr(batch, "weight"):
            self.batches.append((batch, prepared))
        return prepared

    def as_played(self, batch):
        """The notes on a batch's real steps."""
        rows = [self.played[key] for key in keys(batch.obs[1][: len(batch.weight)][batch.weight > 0])]
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def keys(raw):
    return [tuple(row) for row in raw.float().flatten(1).tolist()]


def watched(algorithm, trainer=None, **settings):
    model = small(type("Watched", (Watched, algorithm), {}), Drifting, **SETTINGS | settings)
    assert len(fit(model, **trainer or {}).batches) > 2
    return model


@pytest.mark.parametrize(
    ("settings", "trainer"),
    [
        ({}, {}),
        ({"recurrent": True, "sequence_length": 3}, {}),
        ({"n_steps": "episode"}, {}),
        ({"n_steps": "episode", "recurrent": True, "frame_stack": 2}, {}),
        ({"encoder": Noisy}, {}),
        ({}, {"precision": "bf16-mixed"}),
        ({"encoder": Noisy}, {"strategy": "hogwild", "devices": 1}),
    ],
)
def test_ppo_starts_from_the_log_probabilities_that_were_played(settings, trainer):
    model = watched(PPO, trainer, **{"n_steps": 6, "batch_size": 9, "n_epochs": 2} | settings)
    for batch, prepared in model.batches:
        real, (obs, log_probs, value) = batch.weight > 0, model.as_played(batch)
        assert torch.equal(prepared.obs[1][real], obs)
        torch.testing.assert_close(batch.log_prob[real], log_probs.gather(1, batch.action[real][:, None])[:, 0])
        if model.n_steps:  # An episode that spans an update is valued by the newer critic.
            torch.testing.assert_close(batch.value[real], value)


@pytest.mark.parametrize("settings", [{"compile": "auto"}, {"recurrent": True}])
def test_the_ratio_is_one_at_the_first_minibatch_of_a_rollout(settings):
    model, divergences = small(PPO, Drifting, n_steps=6, batch_size=18, n_epochs=2, **SETTINGS | settings), []
    model.dataset.learned = lambda results: divergences.append(results["train/approx_kl"].item())
    fit(model)
    assert len(divergences) == 10
    assert max(divergences[::2]) < 1e-7 < 1e-5 < max(divergences[1::2])


@pytest.mark.parametrize(("algorithm", "settings"), [(A2C, {"n_steps": 5}), (REINFORCE, {})])
def test_the_other_policy_gradients_see_observations_as_acting_did(algorithm, settings):
    model = watched(algorithm, **settings)
    for batch, prepared in model.batches:
        assert torch.equal(prepared.acted_on[1][batch.weight > 0], model.as_played(batch)[0])


def test_the_first_rollout_is_normalized_too():
    model = small(PPO, Drifting, n_steps=30, batch_size=90, **SETTINGS)
    batch = next(iter(model.train_dataloader()))
    assert batch.obs[1].min() > 1_000
    assert model.prepare(batch).obs[1].abs().median() < 1.5


@pytest.mark.parametrize("max_steps", [3, 4])
def test_episodes_that_span_an_update_resume_exactly(max_steps):
    def make():
        L.seed_everything(1)
        return small(PPO, Drifting, n_steps="episode", recurrent=True, batch_size=64, **SETTINGS)

    resumed = fit(make(), saved(fit(make(), max_steps=max_steps)))
    torch.testing.assert_close(resumed.state_dict(), fit(make()).state_dict(), rtol=0, atol=0)
