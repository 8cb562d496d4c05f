"""IterableDatasets that act in the environments and stream what there is to learn from."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_rl.data.batches import Batch, Episodes, Transitions
from lit_rl.data.collector import Collector, Step
from lit_rl.data.replay import ReplayBuffer
from lit_rl.envs.observations import Arrays, select
from lit_rl.errors import ConfigError
from lit_rl.functional.returns import discount_to_go, reward_to_go

MAX_EPISODE_STEPS = 100_000


class Agent(Protocol):
    """What a dataset needs from the module that learns from it."""

    rng: np.random.Generator
    total_steps: int

    def make_collector(self) -> Collector: ...
    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray: ...
    def observe(self, step: Step) -> None: ...
    def scale_reward(self, reward: Tensor) -> Tensor: ...


class ExperienceDataset(IterableDataset[Batch | None], ABC):
    """Acts until a batch is ready, yields it, and so on. Nothing is fetched ahead, so acting uses the latest weights.

    Attributes:
        env_steps: Steps taken so far, over all environments and workers.
        count_steps: Where there are other workers, takes this one's new steps and gives `env_steps`.
        stop_at: Iteration ends at this many `env_steps`, and goes on from there when it is raised.
        patience: After this many seconds without a batch, `None` is yielded, so that the consumer can attend to other
            things in a long warm-up or episode.
    """

    def __init__(self, agent: Agent) -> None:
        self.agent, self.stop_at = agent, agent.total_steps
        self.env_steps = self.own_steps = 0
        self.count_steps: Callable[[int], int] | None = None
        self._passed = (0, 0)  # `env_steps` after this worker's last two steps
        self.patience = math.inf
        self.collector: Collector | None = None

    def __iter__(self) -> Iterator[Batch | None]:
        while True:
            deadline = time.monotonic() + self.patience
            while not self.ready():
                if self.env_steps >= self.stop_at:
                    return
                self._act()
                if time.monotonic() > deadline and not self.ready():
                    break
            yield self.take() if self.ready() else None

    def _act(self) -> None:
        if self.collector is None:
            self.collector = self.agent.make_collector()
            self.start(self.collector.obs)
        step = self.collector.step(self.agent.explore(self.collector.obs, self.collector.memory))
        steps = self.collector.num_envs
        self.own_steps += steps
        self.env_steps = self.env_steps + steps if self.count_steps is None else self.count_steps(steps)
        self._passed = (self._passed[1], self.env_steps)
        self.add(step)
        self.agent.observe(step)

    def just_passed(self, interval: int) -> bool:
        """Whether the latest step of the environments took `env_steps` to or past a multiple of `interval`."""
        return self._passed[0] // interval < self._passed[1] // interval

    def workload(self) -> tuple[int, int]:
        """Roughly how many batches of one shape a whole run takes, and their size, where that can be known."""
        return 0, 1

    @abstractmethod
    def start(self, obs: Arrays) -> None:
        """Every environment begins a new episode, at `obs`."""

    @abstractmethod
    def add(self, step: Step) -> None: ...

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def take(self) -> Batch: ...

    # Not named `state_dict`, or Lightning would put the replay into weights-only checkpoints too.
    def get_state(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        self.env_steps = self.own_steps = state["env_steps"]
        self._passed = (self.env_steps, self.env_steps)


class ReplayDataset(ExperienceDataset):
    """After the warm-up, `gradient_steps` minibatches from replay for every `train_freq` steps of the environments."""

    def __init__(
        self,
        agent: Agent,
        buffer: ReplayBuffer,
        *,
        batch_size: int,
        learning_starts: int,
        train_freq: int,
        gradient_steps: int,
    ) -> None:
        super().__init__(agent)
        self.buffer, self.batch_size, self.learning_starts = buffer, batch_size, learning_starts
        self.period, self.gradient_steps = train_freq * buffer.num_envs, gradient_steps
        self.batches_due = 0

    def start(self, obs: Arrays) -> None:
        self.buffer.start(obs)

    def add(self, step: Step) -> None:
        self.buffer.add(step)
        round_over = self.own_steps % self.period == 0 or self.env_steps >= self.agent.total_steps
        if round_over and self.env_steps > self.learning_starts:
            self.batches_due = self.gradient_steps

    def ready(self) -> bool:
        return self.batches_due > 0

    def workload(self) -> tuple[int, int]:
        return (self.agent.total_steps - self.learning_starts) // self.period * self.gradient_steps, self.batch_size

    def take(self) -> Transitions:
        self.batches_due -= 1
        obs, action, reward, discount, next_obs = self.buffer.sample(self.batch_size, self.agent.rng)
        return Transitions(obs, action, self.agent.scale_reward(reward), discount, next_obs)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "batches_due": self.batches_due,
            "learning_starts": self.learning_starts,
            "replay": self.buffer.state_dict(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.batches_due = state["batches_due"]
        self.buffer.load_state_dict(state["replay"])
        if self.env_steps > state["learning_starts"]:  # A longer run's longer warm-up must not start it again.
            self.learning_starts = min(self.learning_starts, state["learning_starts"])


class EpisodeDataset(ExperienceDataset):
    """Whole episodes in the order in which they end, `episodes_per_batch` at a time, each of them once."""

    def __init__(self, agent: Agent, episodes_per_batch: int) -> None:
        super().__init__(agent)
        self.episodes_per_batch = episodes_per_batch
        self.finished: list[dict[str, Any]] = []

    def start(self, obs: Arrays) -> None:
        self._steps: list[Step] = []  # back to the start of the longest episode under way
        self._starts = np.zeros(len(obs[0]), np.int64)  # each episode's first step in that list

    def add(self, step: Step) -> None:
        self._steps.append(step)
        if len(step.ended):
            for index, env in enumerate(step.ended):
                self.finished.append(_episode(self._steps[self._starts[env] :], env, select(step.final_obs, index)))
            self._starts[step.ended] = len(self._steps)
            del self._steps[: self._starts.min()]
            self._starts -= self._starts.min()
        if len(self._steps) > MAX_EPISODE_STEPS:
            raise ConfigError(
                f"An episode has not ended after {MAX_EPISODE_STEPS:,} steps, and this algorithm learns from whole "
                "ones. Set a time limit, with env_kwargs.max_episode_steps or gymnasium.wrappers.TimeLimit."
            )

    def ready(self) -> bool:
        return len(self.finished) >= self.episodes_per_batch

    def next_episodes(self) -> tuple[list[dict[str, Any]], Tensor, Tensor]:
        """One batch's episodes, the T steps to pad them to, and the mask of real steps, [E, T]."""
        episodes = self.finished[: self.episodes_per_batch]
        del self.finished[: self.episodes_per_batch]
        lengths = [len(episode["reward"]) for episode in episodes]
        # A power of two keeps the number of shapes, and so of compiled graphs, small.
        steps = torch.arange(max(16, 1 << (max(lengths) - 1).bit_length()))
        return episodes, steps, steps < torch.tensor(lengths)[:, None]

    def take(self) -> Batch:
        episodes, steps, mask = self.next_episodes()
        pad = partial(padded, steps=steps)
        return Episodes(
            obs=tuple(map(pad, zip(*(e["obs"] for e in episodes), strict=True))),
            action=pad(e["action"] for e in episodes),
            reward_to_go=pad(reward_to_go(self.agent.scale_reward(e["reward"]), e["discount"]) for e in episodes),
            discount_to_go=pad(discount_to_go(e["discount"]) for e in episodes),
            final_obs=tuple(map(torch.stack, zip(*(e["final_obs"] for e in episodes), strict=True))),
            mask=mask,
        )

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"finished": list(self.finished)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.finished = list(state["finished"])


def padded(series: Iterable[Tensor], steps: Tensor) -> Tensor:
    """[E, T, ...]. Padding repeats each episode, so that networks only ever see real observations."""
    return torch.stack([values[steps % len(values)] for values in series])


def _episode(steps: list[Step], env: int, final_obs: Arrays) -> dict[str, Any]:
    def column(arrays: Any) -> Tensor:
        return torch.from_numpy(np.array([array[env] for array in arrays]))

    return {
        "obs": tuple(map(column, zip(*(step.obs for step in steps), strict=True))),
        "action": column(step.action for step in steps),
        "reward": column(step.reward for step in steps),
        "discount": column(step.discount for step in steps),
        "final_obs": tuple(torch.from_numpy(np.array(leaf)) for leaf in final_obs),
    }
