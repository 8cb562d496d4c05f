"""Wordle as a Gymnasium environment, single and vector. Both take the arguments of `Games`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lit_rl.envs.hooks import SUMMARY
from lit_rl.envs.wordle.games import Games


class WordleEnv(gym.Env):
    """One game. `reset(options={"answer": word})` sets the answer."""

    metadata = {"render_modes": ["ansi"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode, self.games = render_mode, Games(1, **settings)
        self.observation_space, self.action_space = self.games.observation_space, self.games.action_space
        self.saved_kwargs = self.games.saved_lists
        self.set_evaluation = self.games.evaluate

    @property
    def action_features(self) -> np.ndarray:
        return self.games.action_features()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.games.rewind()
        self.games.start(np.arange(1), self.np_random)
        if options and "answer" in options:
            self.games.answer[0] = self.games.answers.index(options["answer"].lower())
        return self.games.knowledge.observation()[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, over = self.games.play(np.reshape(action, 1))
        info = {SUMMARY: {name: column[0] for name, column in self.games.summaries(over).items()}} if over[0] else {}
        return self.games.knowledge.observation()[0], float(reward[0]), bool(over[0]), False, info

    def render(self) -> Any:
        return self.games.render(0) if self.render_mode == "ansi" else None


class WordleVectorEnv(VectorEnv):
    """Many games in one set of arrays. A game that ends starts again in the same step."""

    metadata = {**WordleEnv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, render_mode: str | None = None, **settings: Any) -> None:
        self.num_envs, self.render_mode, self.games = num_envs, render_mode, Games(num_envs, **settings)
        self.single_observation_space, self.single_action_space = self.games.observation_space, self.games.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.set_evaluation = self.games.evaluate

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)  # from one seed, or from one for each game
            self.games.rewind()
        self.games.start(np.arange(self.num_envs), self.np_random)
        return self.games.knowledge.observation(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        reward, over = self.games.play(np.asarray(actions))
        obs, info = self.games.knowledge.observation(), {}
        if over.any():
            summary = self.games.summaries(over)
            final_info = {SUMMARY: summary | {f"_{name}": over for name in summary}, f"_{SUMMARY}": over}
            info = {"final_obs": obs, "_final_obs": over, "final_info": final_info, "_final_info": over}
            self.games.start(over.nonzero()[0], self.np_random)
            obs = self.games.knowledge.observation()
        return obs, reward, over, np.zeros_like(over), info

    def render(self) -> Any:
        return tuple(map(self.games.render, range(self.num_envs))) if self.render_mode == "ansi" else None
