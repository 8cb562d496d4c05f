"""The one place that steps environments, for training and for evaluation."""

import copy
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from lit_rl.data.episode_tracker import Episode, EpisodeTracker
from lit_rl.data.restorers import Position, Restorer
from lit_rl.envs.actions import Actions
from lit_rl.envs.scorekeeper import GOES_ON
from lit_rl.envs.spaces.masks import MASK, has_legal_action
from lit_rl.envs.spaces.observations import Arrays, FrameStack, ObservationLayout, all_finite, assign, select
from lit_rl.envs.vector.access import Assignment
from lit_rl.envs.vector.batched import IDLE
from lit_rl.utils.errors import ConfigError, NotFiniteError
from lit_rl.utils.seeds import env_seeds

_STATE = ("obs", "memory", "returns", "steps", "_started")
NO_ENVS = np.zeros(0, np.int64)


class Step(NamedTuple):
    """One step of N environments, of which K ended an episode."""

    obs: Arrays
    action: np.ndarray  # as the network gave it
    reward: np.ndarray
    discount: np.ndarray  # 0 where the episode terminated, and otherwise gamma
    next_obs: Arrays  # the next observation to act on, which starts a new episode where one ended
    ended: np.ndarray  # [K], the indices of those environments
    final_obs: Arrays  # [K, ...], the last observations of those episodes; an empty tuple if K is 0
    final_memory: np.ndarray  # [K, M], the policy's memory as those episodes ended
    lengths: np.ndarray  # [K], the steps that those episodes took
    episodes: list[Episode]  # the episodes to report. A lost life in a game that goes on is not one.
    finished: list[int]  # the index of the environment of each of those episodes
    # The indices of those among `ended` that ignored their action, as one does that only resets. Nothing may be learned
    # from them. Each looks like an episode of one step, with a reward and a discount of 0.
    idle: np.ndarray = NO_ENVS

    def real(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the environments that were not idle."""
        return np.delete(rows, self.idle, 0) if len(self.idle) else rows

    @property
    def real_endings(self) -> np.ndarray | slice:
        """An index into `ended` that leaves out the idle environments."""
        return _not_idle(self.ended, self.idle, len(self.reward))


class Collector:
    """Steps a vector environment that resets in the same step, and hides how Gymnasium reports that.

    Attributes:
        obs: The observations to act on next.
        memory: [N, M], a recurrent policy's state, which it updates in place. It is zeroed when an episode ends.
        steps: The steps of the vector since `reset`.
        may_idle: Whether a `Step` can have idle environments.
        mid_game: Whether a life-loss wrapper may have kept the latest `reset` from starting a new game.
    """

    def __init__(
        self,
        envs: VectorEnv,
        layout: ObservationLayout,
        actions: Actions,
        frames: FrameStack,
        gamma: float,
        memory_size: int,
        restorer: Restorer,
    ) -> None:
        self.envs, self.layout, self.actions, self.frames = envs, layout, actions, frames
        self.num_envs, self.restorer, self.may_idle = envs.num_envs, restorer, getattr(envs, "may_idle", False)
        self.tracker, self.mid_game = EpisodeTracker(), False
        self.set_gamma(gamma)
        self.memory = np.zeros((self.num_envs, memory_size), np.float32)
        self._no_memory = self.memory[:0]

    def set_gamma(self, gamma: float) -> None:
        """Set the discount of future steps."""
        self._discount = np.full(self.num_envs, gamma)

    def reset(self, seed: np.random.SeedSequence) -> None:
        """Start a new episode in each environment, each on a random stream of its own."""
        obs, info = self.envs.reset(seed=(seeds := env_seeds(seed, self.num_envs)))  # type: ignore[arg-type]
        self.restorer.begin(seeds, info)
        self.mid_game = GOES_ON in info
        self.tracker.lives.clear()
        self.returns = np.zeros(self.num_envs)
        self.steps, self.memory[:] = 0, 0.0
        self._started = np.zeros(self.num_envs, dtype=np.int64)  # the step at which each episode began
        self.obs = self.frames.start(self._frames(obs, self.layout.no_action(self.num_envs), info, 0))

    def step(self, action: np.ndarray) -> Step:
        """Step all environments. If they raise or return something invalid, the collector is left unchanged."""
        if not self.actions.valid(action):
            raise NotFiniteError(
                f"The policy's output is not finite at the environment's step {self.steps + 1:,}. "
                "Try a lower learning_rate."
            )
        raw_obs, reward, terminated, truncated, info = self.envs.step(self.actions.to_env(action))
        ended, idle = (terminated | truncated).nonzero()[0], info.get(IDLE, NO_ENVS)
        seen = final_seen = self.actions.as_input(action) if self.layout.sees_action else ()
        if seen:
            final_seen = select(seen, ended)
            assign(seen, ended, self.layout.no_action(1))
        final_frames = self._final_frames(ended, final_seen, info) if len(ended) else ()
        frames = self._frames(raw_obs, seen, info, self.steps + 1)
        if not all_finite(reward):
            raise _not_finite("a reward", self.steps + 1)

        self.steps += 1
        self.returns += reward
        obs, next_obs = self.obs, self.frames.push(self.obs, frames)
        discount, final_memory, lengths = self._discount, self._no_memory, ended
        finished: list[int] = []
        episodes: list[Episode] = []
        final_obs: Arrays = ()
        if len(ended):
            discount = np.where(terminated, 0.0, discount)
            final_obs = self.frames.push(select(obs, ended), final_frames)
            assign(next_obs, ended, self.frames.start(select(frames, ended)))
            final_memory, lengths = self.memory[ended], self.steps - self._started[ended]
            if len(real := ended[kept := _not_idle(ended, idle, self.num_envs)]):
                finished, episodes = self.tracker.finish(real, self.returns[real], lengths[kept], info)
            self.returns[ended], self._started[ended], self.memory[ended] = 0.0, self.steps, 0.0
        self.obs = next_obs
        step = Step(
            obs, action, reward, discount, next_obs, ended, final_obs, final_memory, lengths, episodes, finished, idle
        )
        self.restorer.add(self.frames.newest(obs)[: len(self.layout.parts)], step, info, self._started)
        return step

    @property
    def lengths(self) -> np.ndarray:
        """The steps that each environment has taken since its last reset."""
        return self.steps - self._started

    def _frames(self, obs: Any, last_action: Arrays, info: dict[str, Any], step: int) -> Arrays:
        """The newest frame of each environment: its observation, any last action, and any action mask."""
        frames = _finite(self.layout.split(obs), step) + last_action
        if not self.layout.mask_size:
            return frames
        masks = np.array(info[MASK], bool)
        if not has_legal_action(masks, self.actions).all():
            raise ConfigError(
                f"The environment's action_mask allows no action at its step {step:,}. End the episode there."
            )
        return (*frames, masks)

    def _final_frames(self, ended: np.ndarray, last_action: Arrays, info: dict[str, Any]) -> Arrays:
        final = info["final_obs"]  # an array of single observations, or a batch that is nested as they are
        frames = (
            self.layout.stack(final[ended])
            if isinstance(final, np.ndarray)
            else select(self.layout.split(final), ended)
        )
        frames = _finite(frames, self.steps + 1) + last_action
        if not self.layout.mask_size:
            return frames
        given = final_info.get(MASK) if isinstance(final_info := info.get("final_info"), dict) else None
        masks = np.ones((len(ended), self.layout.mask_size), bool) if given is None else np.array(given[ended], bool)
        masks[~has_legal_action(masks, self.actions)] = True  # as is common once an episode is over
        return (*frames, masks)

    def get_state(self) -> dict[str, Any]:
        own = {name: copy.deepcopy(getattr(self, name)) for name in _STATE}
        return own | {"history": self.restorer.get_state()}

    def restore(self, state: dict[str, Any], assignments: list[Assignment], mid_step: bool, replay: bool) -> bool:
        """Returns whether the episodes continue exactly. If not, call `reset`, which keeps any persistent state."""
        frames = self.frames.newest(state["obs"])
        position = Position(frames, state["returns"], state["_started"], assignments, mid_step, replay)
        if not self.restorer.restore(state["history"], self.layout, position):
            return False
        for name in _STATE:
            setattr(self, name, state[name])
        return True

    def close(self) -> None:
        self.envs.close()


def _not_idle(ended: np.ndarray, idle: np.ndarray, num_envs: int) -> np.ndarray | slice:
    if not len(idle):
        return slice(None)
    real = np.ones(num_envs, bool)
    real[idle] = False
    return real[ended]


def _finite(frames: Arrays, step: int) -> Arrays:
    for frame in frames:
        if not all_finite(frame):
            raise _not_finite("an observation", step)
    return frames


def _not_finite(what: str, step: int) -> NotFiniteError:
    return NotFiniteError(f"The environment gave {what} that is NaN or infinite at its step {step:,}.")
