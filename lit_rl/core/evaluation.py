"""Playing whole episodes without exploration."""

import logging
from collections.abc import Callable

import numpy as np

from lit_rl.core.agent import Agent
from lit_rl.data.collector import Episode
from lit_rl.data.episode_stats import means
from lit_rl.seeds import global_seed, globals_kept, seed_globals

log = logging.getLogger("lit_rl")

# Where evaluation cuts the episodes of an environment that declares no time limit. A greedy policy can loop for ever.
EVAL_MAX_STEPS = 10_000


def episode_limit(agent: Agent) -> int | None:
    return agent.eval_max_steps or (None if agent.time_limited else EVAL_MAX_STEPS)


class Evaluator:
    """Plays `episodes` episodes at each call, on environments of its own."""

    def __init__(self, agent: Agent, episodes: int) -> None:
        self.agent, self.episodes = agent, episodes
        self.collector = agent.new_collector(min(agent.eval_num_envs, episodes), True, episode_limit(agent))
        self.played: list[Episode] = []  # in the latest call
        self._said_cut = False

    def __call__(self, seed: np.random.SeedSequence, poll: Callable[[], None] = lambda: None) -> dict[str, float]:
        """The statistics of the returns and lengths, and the means of whatever else the environment reports.

        `poll` is called at each step, and may raise to cut the evaluation short.
        """
        with globals_kept():  # for environments that draw from them
            seed_globals(global_seed(seed))
            self.played = self._play(seed, poll)
        limit = episode_limit(self.agent)
        if not self._said_cut and any(episode["length"] == limit for episode in self.played):
            self._said_cut = True
            log.warning("Evaluation cut an episode after %d steps. eval_max_steps sets that limit.", limit)
        task = means(self.played)
        return {
            "episodes": self.episodes,
            "return_mean": task.pop("return"),
            "return_std": float(np.std([episode["return"] for episode in self.played])),
            "length_mean": task.pop("length"),
            **task,
        }

    def _play(self, seed: np.random.SeedSequence, poll: Callable[[], None]) -> list[Episode]:
        """Each environment plays a fixed share. Taking the first episodes to end would favour short ones."""
        collector = self.collector
        collector.reset(seed)
        owed = [len(range(env, self.episodes, collector.num_envs)) for env in range(collector.num_envs)]
        played: list[Episode] = []
        while len(played) < self.episodes:
            poll()
            step = collector.step(self.agent.greedy(collector.obs, collector.memory))
            for env, episode in zip(step.ended.tolist(), step.episodes, strict=True):
                if owed[env]:
                    owed[env] -= 1
                    played.append(episode)
        return played

    def close(self) -> None:
        self.collector.close()
