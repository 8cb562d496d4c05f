"""Playing whole episodes without exploration."""

import logging

import numpy as np

from lit_rl.core.agent import Agent

log = logging.getLogger("lit_rl")


class Evaluator:
    """Plays `episodes` episodes at each call, on environments of its own."""

    def __init__(self, agent: Agent, episodes: int) -> None:
        self.agent, self.episodes = agent, episodes
        self.collector = agent.new_collector(min(agent.eval_num_envs, episodes), max_steps=agent.eval_max_steps)
        self._said_cut = False

    def __call__(self, seed: np.random.SeedSequence) -> dict[str, float]:
        returns, lengths = np.array(self._play(seed)).T
        if lengths.max() == self.agent.eval_max_steps and not self._said_cut:
            self._said_cut = True
            log.warning("Evaluation cut an episode after %d steps. eval_max_steps sets that limit.", lengths.max())
        return {
            "episodes": self.episodes,
            "return_mean": float(returns.mean()),
            "return_std": float(returns.std()),
            "length_mean": float(lengths.mean()),
        }

    def _play(self, seed: np.random.SeedSequence) -> list[tuple[float, int]]:
        """Each environment plays a fixed share. Taking the first episodes to end would favour short ones."""
        collector = self.collector
        collector.reset(seed)
        owed = [len(range(env, self.episodes, collector.num_envs)) for env in range(collector.num_envs)]
        played: list[tuple[float, int]] = []
        while len(played) < self.episodes:
            step = collector.step(self.agent.greedy(collector.obs))
            for env, episode in zip(step.ended.tolist(), step.episodes, strict=True):
                if owed[env]:
                    owed[env] -= 1
                    played.append(episode)
        return played

    def close(self) -> None:
        self.collector.close()
