"""Environments that change the working folder."""

import os
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any

import gymnasium as gym


class Folder:
    """Runs calls in a working folder of their own. If one changes the folder, the next starts there."""

    def __init__(self, path: str | None = None) -> None:
        self.path = path  # None while it is the process's own

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        home = os.getcwd()
        with chdir(self.path or home):
            result = function(*args, **kwargs)
            if self.path or os.getcwd() != home:
                self.path = os.getcwd()
            return result


class InFolder(gym.Wrapper):
    """Keeps an environment in the folder that it chose, and the rest of the process where it was."""

    def __init__(self, env: gym.Env, folder: Folder) -> None:
        super().__init__(env)
        self.folder = folder

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.folder.run(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.folder.run(self.env.step, action)

    def render(self) -> Any:
        return self.folder.run(self.env.render)

    def close(self) -> None:
        self.folder.run(self.env.close)


class VectorInFolder(gym.vector.VectorWrapper):
    """The same for a vector environment."""

    def __init__(self, envs: gym.vector.VectorEnv, folder: Folder) -> None:
        super().__init__(envs)
        for name in ("reset", "step", "render", "close"):
            setattr(self, name, partial(folder.run, getattr(envs, name)))
