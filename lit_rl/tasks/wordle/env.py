"""Wordle as a Gymnasium environment, single and vector. Both take the arguments of `Games`."""

from typing import Any

import numpy as np

from lit_rl.tasks.batched import TaskEnv, TaskVectorEnv
from lit_rl.tasks.wordle.games import Games


class WordleEnv(TaskEnv):
    """One game. `reset(options={"answer": word})` sets the answer."""

    make_task = Games
    task: Games

    @property
    def saved_kwargs(self) -> dict[str, Any]:
        return self.task.saved_lists

    @property
    def action_features(self) -> np.ndarray:
        return self.task.action_features()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed=seed)
        if options and "answer" in options:
            self.task.answer[0] = self.task.answers.index(options["answer"].lower())
        return result


class WordleVectorEnv(TaskVectorEnv):
    make_task = Games
