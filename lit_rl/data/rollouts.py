"""Datasets of rollouts: the latest steps of each environment, which are dropped once learned from."""

import copy
from abc import abstractmethod
from statistics import fmean
from typing import Any

import numpy as np
import torch

from lit_rl.data.batches import Minibatch, Rollout, Segment
from lit_rl.data.collector import Collector, Step
from lit_rl.data.datasets import ExperienceDataset
from lit_rl.data.minibatches import MinibatchSampler
from lit_rl.data.restorers import MAX_EPISODE_STEPS
from lit_rl.data.step_log import StepLog
from lit_rl.envs.spaces.observations import Arrays, select
from lit_rl.utils.errors import ConfigError

IDLE = -1.0  # in a log's column of whether each episode continues, for a step that is not learned from


class OnPolicyDataset(ExperienceDataset):
    """Keeps steps until they make a rollout. That is one batch, unless `epochs` is set to split it into minibatches.

    Observations are kept as they were normalised for acting, so the losses see the inputs that the policy saw.
    """

    saved: tuple[str, ...]  # the attributes that a checkpoint holds besides the log
    first_leaf: int  # the log's column at which the observation starts

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm)
        self.log = StepLog()
        self.epochs: MinibatchSampler | None = None
        self.played: torch.Tensor | None = None  # the latest rollout's log-probabilities, if they were recorded

    @abstractmethod
    def has_rollout(self) -> bool: ...

    @abstractmethod
    def take_rollout(self) -> Rollout: ...

    def on_fit_start(self, device: torch.device | None) -> None:
        """Add normalised observations to a checkpoint of format 2, now that the normaliser's statistics are loaded."""
        normalize, columns = self.algorithm.preprocess.with_normalized, self.log.columns
        if columns:
            columns[self.first_leaf :] = normalize(tuple(columns[self.first_leaf :]))
        if self.epochs and (rollout := self.epochs.rollout) is not None:
            obs = normalize(tuple(leaf.numpy(force=True) for leaf in rollout.obs))
            self.epochs.rollout = rollout._replace(obs=tuple(torch.from_numpy(x).to(rollout.value.device) for x in obs))

    def change_discounts(self, gamma: float) -> None:
        """Give the steps that are not yet in a rollout a new gamma."""
        if self.log.columns:
            discount = self.log.columns[2]
            discount[discount > 0] = gamma

    def ready(self) -> bool:
        return bool(self.epochs) or self.has_rollout()

    def take(self) -> Rollout | Minibatch:
        if self.epochs is None:
            return self.take_rollout()
        if not self.epochs:
            rollout = self.take_rollout()
            self.epochs.begin(rollout, lambda count: max(self.algorithm.peers.gather(count)), self.played)
        return self.epochs.take()

    def learned(self, results: dict[str, torch.Tensor]) -> None:
        if not self.epochs or (target := self.epochs.algorithm.target_kl) is None:
            return
        if fmean(self.algorithm.peers.gather(float(results["train/approx_kl"]))) > 1.5 * target:
            self.epochs.clear()

    def scaled(self, reward: np.ndarray, discount: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.algorithm.scale_reward(reward.astype(np.float32), discount.astype(np.float32)))

    def get_state(self) -> dict[str, Any]:
        own = {name: copy.deepcopy(getattr(self, name)) for name in self.saved}
        epochs = {"epochs": self.epochs.get_state()} if self.epochs else {}
        return super().get_state() | own | epochs | {"log": self.log.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.log.set_state(state["log"])
        if self.epochs is not None:
            self.epochs.set_state(state.get("epochs", {}))
        for name in state.keys() & self.saved:  # Format 2 has fewer of them.
            setattr(self, name, copy.deepcopy(state[name]))


class RolloutDataset(OnPolicyDataset):
    """`n_steps` steps of every environment, whatever episodes they belong to."""

    saved = ("first_memory", "last_obs", "last_memory")
    first_leaf = 5

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm)
        self.last_obs: Arrays = ()
        self.first_memory = self.last_memory = np.zeros((algorithm.num_envs, algorithm.memory_size), np.float32)
        self._all, self._none = np.ones(algorithm.num_envs, np.float32), np.zeros(algorithm.num_envs, np.float32)

    def start(self, collector: Collector) -> None:
        self.log.start, self.first_memory = self.log.end, collector.memory.copy()

    def add(self, step: Step) -> None:
        continues, bootstrap = self._all, self._none
        if len(step.ended):
            continues, bootstrap = continues.copy(), bootstrap.copy()
            continues[step.ended], continues[step.idle] = 0.0, IDLE
            for index in step.discount[step.ended].nonzero()[0]:  # episodes that a time limit cut
                row, env = slice(index, index + 1), step.ended[index]
                value = self.algorithm.value_of(select(step.final_obs, row), step.final_memory[row])
                bootstrap[env] = step.discount[env] * value.item()
        obs = self.algorithm.preprocess.with_normalized(step.obs)
        self.log.append(step.action, step.reward, step.discount, continues, bootstrap, *obs)
        assert self.envs.running is not None
        self.last_obs, self.last_memory = step.next_obs, self.envs.running.memory.copy()

    def has_rollout(self) -> bool:
        return len(self.log) >= self.algorithm.n_steps

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        epochs = self.epochs
        return self.algorithm.n_steps * self.algorithm.num_envs if epochs is None else epochs.sequences * epochs.length

    def change_discounts(self, gamma: float) -> None:
        if self.log.columns:
            _, _, discount, _, bootstrap, *_ = self.log.columns
            bootstrap[discount > 0] *= gamma / discount[discount > 0]
        super().change_discounts(gamma)

    def take_rollout(self) -> Rollout:
        action, reward, discount, continues, bootstrap, *obs = self.log.read()
        last_obs = self.algorithm.preprocess.with_normalized(self.last_obs)
        real, continues = continues != IDLE, np.maximum(continues, 0.0)
        rollout = Rollout(
            obs=tuple(_join(leaf, last[None]) for leaf, last in zip(obs, last_obs, strict=True)),
            action=torch.from_numpy(action),
            reward=self.scaled(reward, discount) + torch.from_numpy(bootstrap),
            discount=torch.from_numpy(discount.astype(np.float32) * continues),
            weight=torch.from_numpy(real * np.float32(1 / max(int(real.sum()), 1))),
            memory=torch.from_numpy(self.first_memory),
            continues=_join(self._all[None], continues),
        )
        self.log.start, self.first_memory = self.log.end, self.last_memory
        return rollout


class EpisodeDataset(OnPolicyDataset):
    """Whole episodes in the order in which they end, `episodes_per_batch` at a time, each of them once.

    In a batch, each episode is followed by its final observation and then by padding. The padding repeats the
    episode, so that networks only ever see real observations.

    Among several ranks, one that has its episodes stops acting until all have theirs.
    """

    saved = ("finished", "log_probs", "first_memory", "last_memory")
    first_leaf = 3

    def __init__(self, algorithm: Any, episodes_per_batch: int) -> None:
        super().__init__(algorithm)
        self.episodes_per_batch = episodes_per_batch
        self.finished: list[Arrays] = []  # chunks of each episode's environment, first step, length and final obs
        # For `epochs`: the log-probabilities of the steps up to the latest rollout, and the memory then and now.
        self.log_probs = np.zeros((0, algorithm.num_envs), np.float32)
        self.first_memory = self.last_memory = np.zeros((algorithm.num_envs, algorithm.memory_size), np.float32)
        self._has_episodes, self._acting_ranks = False, 1

    def on_fit_start(self, device: torch.device | None) -> None:
        super().on_fit_start(device)
        self._ask_ranks()

    def _ask_ranks(self) -> None:
        self._has_episodes = sum([len(chunk[0]) for chunk in self.finished]) >= self.episodes_per_batch
        self._acting_ranks = self.algorithm.peers.gather(self._has_episodes).count(False)

    def act(self) -> None:
        if self._has_episodes and self.envs.running is not None:  # This rank waits for the others.
            self.count(0)
            self.algorithm.observe(None)
        else:
            super().act()
        self._ask_ranks()

    def count(self, own_steps: int) -> None:
        self.algorithm.peers.count_steps(own_steps, self._acting_ranks)

    def start(self, collector: Collector) -> None:
        """The steps of earlier episodes that did not end are dropped with the next rollout."""

    def add(self, step: Step) -> None:
        self.log.append(step.action, step.reward, step.discount, *self.algorithm.preprocess.with_normalized(step.obs))
        if self.epochs is not None and self.envs.running is not None:
            self.last_memory = self.envs.running.memory.copy()
        if len(step.ended) > len(step.idle):
            ended = (step.ended, self.log.end - step.lengths, step.lengths, *step.final_obs)
            self.finished.append(select(ended, step.real_endings))
        if len(self.log) > MAX_EPISODE_STEPS and self.envs.lengths.max() > MAX_EPISODE_STEPS:
            raise ConfigError(
                f"An episode has not ended after {MAX_EPISODE_STEPS:,} steps, and this algorithm learns from whole "
                "ones. Set a time limit, with env_kwargs.max_episode_steps or gymnasium.wrappers.TimeLimit."
            )

    def has_rollout(self) -> bool:
        return not self._acting_ranks

    def take_rollout(self) -> Rollout:
        count = self.episodes_per_batch
        finished = tuple(map(np.concatenate, zip(*self.finished, strict=True)))
        (env, first, length, *final_obs), rest = select(finished, slice(count)), select(finished, slice(count, None))
        # A power of two keeps the number of shapes, and so of compiled graphs, small.
        steps = np.arange(max(8, 1 << (int(length.max()) - 1).bit_length()) + 1)[:, None]
        action, reward, discount, *obs = self.log.read(first + steps % length, env)
        for leaf, final in zip(obs, self.algorithm.preprocess.with_normalized(tuple(final_obs)), strict=True):
            leaf[length, np.arange(count)] = final
        self.finished = [rest] if len(rest[0]) else []
        oldest = int(rest[1].min(initial=self.log.end - self.envs.lengths.max()))
        if self.epochs is not None and self.algorithm.num_envs > 1:  # Only then can an episode span an update.
            log_probs = np.concatenate([self.log_probs, self._appraise_new_steps(self.epochs, *finished[:2])])
            self.played = torch.from_numpy(log_probs[first + steps[:-1] % length - self.log.start, env])
            self.log_probs, self.first_memory = log_probs[oldest - self.log.start :], self.last_memory
        self.log.start = oldest
        self._ask_ranks()
        return Rollout(
            obs=tuple(map(torch.from_numpy, obs)),
            action=torch.from_numpy(action[:-1]),
            reward=self.scaled(reward[:-1], discount[:-1]),
            discount=torch.from_numpy(discount[:-1].astype(np.float32)),
            weight=torch.from_numpy((steps[:-1] < length).astype(np.float32) / count),
            memory=torch.zeros(count, self.algorithm.memory_size),
        )

    def _appraise_new_steps(self, epochs: MinibatchSampler, env: np.ndarray, first: np.ndarray) -> np.ndarray:
        """The log-probabilities of all steps since the last rollout, before an update changes the weights.

        `env` and `first` say where the finished episodes began.
        """
        steps = np.arange(self.log.start + len(self.log_probs), self.log.end)
        if not len(steps):
            return self.log_probs[:0]
        continues = steps[:, None] != self.log.end - self.envs.lengths
        continues[first[first >= steps[0]] - steps[0], env[first >= steps[0]]] = False
        action, _, _, *obs = map(torch.from_numpy, self.log.read(steps))
        stretch = Segment(tuple(obs), action, torch.from_numpy(self.first_memory), torch.from_numpy(continues).float())
        return epochs.evaluate_actions(stretch)[0].numpy(force=True)


def _join(*arrays: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays))
