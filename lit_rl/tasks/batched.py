"""The base of tasks whose rules are vectorised over episodes, and their single and vector environments."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from lit_rl.envs.hooks import SUMMARY


class Task(ABC):
    """The rules and the state of `count` episodes, with one row of each array for each episode."""

    count: int
    observation_space: gym.Space
    action_space: gym.Space
    run_state: ClassVar[tuple[str, ...]]  # the names of the attributes that carry over between episodes
    episode_state: ClassVar[tuple[str, ...]]  # the names of those that describe the episodes under way

    @abstractmethod
    def start(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Begin new episodes in these rows."""

    @abstractmethod
    def play(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """Take a step. Returns each episode's reward, and whether it is over."""

    @abstractmethod
    def observe(self) -> np.ndarray: ...

    @abstractmethod
    def summaries(self, over: np.ndarray) -> dict[str, np.ndarray]:
        """Each episode's metrics. Only the rows that are `over` are read."""

    @abstractmethod
    def render(self, row: int) -> str: ...

    @abstractmethod
    def set_evaluation(self, copy: int, copies: int) -> None:
        """Called if this is number `copy` of the `copies` environments that evaluate."""

    def on_seeded_reset(self) -> None:  # noqa: B027
        """Called at a reset with a seed."""

    def get_state(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: copy.deepcopy(getattr(*self._resolve(name))) for name in names}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(*self._resolve(name), copy.deepcopy(value))

    def _resolve(self, name: str) -> tuple[Any, str]:
        owner, _, attribute = name.rpartition(".")
        return getattr(self, owner) if owner else self, attribute


class TaskEnv(gym.Env):
    """A task as an environment that plays one episode at a time."""

    metadata = {"render_modes": ["ansi"], "render_fps": 2}  # noqa: RUF012
    make_task: Callable[..., Task]

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode, self.task = render_mode, self.make_task(1, **settings)
        self.observation_space, self.action_space = self.task.observation_space, self.task.action_space
        self.set_evaluation, self.load_state_dict = self.task.set_evaluation, self.task.set_state
        self._actions: Any = create_empty_array(self.action_space, 1)

    def state_dict(self) -> dict[str, Any]:
        return self.task.get_state(self.task.run_state)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.task.on_seeded_reset()
        self.task.start(np.arange(1), self.np_random)
        return self.task.observe()[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, over = self.task.play(concatenate(self.action_space, [action], self._actions))
        info = {SUMMARY: {name: column[0] for name, column in self.task.summaries(over).items()}} if over[0] else {}
        return self.task.observe()[0], float(reward[0]), bool(over[0]), False, info

    def render(self) -> Any:
        return self.task.render(0) if self.render_mode == "ansi" else None


class TaskVectorEnv(VectorEnv):
    """A task as a natively vectorised environment. An episode that ends is reset in the same step."""

    metadata = {**TaskEnv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    make_task: Callable[..., Task]

    def __init__(
        self, num_envs: int, render_mode: str | None = None, max_episode_steps: int | None = None, **settings: Any
    ) -> None:
        self.num_envs, self.render_mode, self.task = num_envs, render_mode, self.make_task(num_envs, **settings)
        self.single_observation_space, self.single_action_space = self.task.observation_space, self.task.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.set_evaluation = self.task.set_evaluation
        self.max_episode_steps, self.steps = max_episode_steps, np.zeros(num_envs, np.int64)

    def state_dict(self) -> dict[str, Any]:
        task = self.task.get_state(self.task.run_state + self.task.episode_state)
        return {"task": task, "steps": self.steps.copy(), "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.set_state(state["task"])
        self.steps[:], self.np_random.bit_generator.state = state["steps"], state["rng"]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)  # from one seed, or from one for each episode
            self.task.on_seeded_reset()
        self.task.start(np.arange(self.num_envs), self.np_random)
        self.steps[:] = 0
        return self.task.observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        reward, terminated = self.task.play(actions)
        self.steps += 1
        truncated = self.steps == self.max_episode_steps if self.max_episode_steps else np.zeros_like(terminated)
        obs, over, info = self.task.observe(), terminated | truncated, {}
        if over.any():
            summary = self.task.summaries(terminated)
            final_info = {SUMMARY: summary | {f"_{name}": terminated for name in summary}, f"_{SUMMARY}": terminated}
            info = {"final_obs": obs, "_final_obs": over, "final_info": final_info, "_final_info": over}
            self.task.start(over.nonzero()[0], self.np_random)
            obs, self.steps[over] = self.task.observe(), 0
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return tuple(map(self.task.render, range(self.num_envs))) if self.render_mode == "ansi" else None
