"""Playing whole episodes without exploration."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lit_rl.core.run import Run
from lit_rl.core.trainer.loop import is_fitting
from lit_rl.data.collector import Collector
from lit_rl.data.episode_stats import means
from lit_rl.data.episode_tracker import WAS_CUT, Episode, agent_steps
from lit_rl.envs.episode_info import NOTHING
from lit_rl.utils.seeds import global_seed, globals_kept, seed_globals

log = logging.getLogger("lit_rl")

# A greedy policy can loop for ever. These are the least limits on an episode in an environment that has no time limit,
# and in one whose own may never apply: a game that goes on after a reset, or a vector environment of its own making.
EVAL_MAX_STEPS, LAST_RESORT_STEPS = 10_000, 100_000


def episode_limit(run: Run) -> int | None:
    """Where evaluation cuts an episode, unless that is left to the environment."""
    return run.eval_max_steps or (None if run.time_limited else _beyond_training(run, EVAL_MAX_STEPS))


def last_resort_limit(run: Run) -> int:
    return _beyond_training(run, LAST_RESORT_STEPS)


def _beyond_training(run: Run, least: int) -> int:
    """Twice the longest training episode, since a policy may last longer when it does not explore."""
    return max(least, 2 * max([run.reporter.episodes.longest, *map(agent_steps, run.reporter.outbox)]))


class Evaluator:
    """Plays `episodes` episodes at each call, on environments of its own.

    They stay open, unless one is left in a game that a life-loss wrapper would not let a reset end.
    """

    def __init__(self, agent: Run, episodes: int) -> None:
        self.agent, self.episodes, self.act = agent, episodes, agent.greedy
        self.collector = self._open()
        self.played: list[Episode] = []  # in the latest call
        self._said_cut = False

    def __call__(self, seed: np.random.SeedSequence, poll: Callable[[], None] = lambda: None) -> dict[str, float]:
        """The statistics of the returns and lengths, and the means of whatever else the environment reports.

        `poll` is called at each step, and may raise to cut the evaluation short.
        """
        tracker, training = self.collector.tracker, self.agent.dataset.collector if is_fitting(self.agent) else None
        known = tracker.infers_lives = tracker.infers_lives or (training is not None and training.tracker.infers_lives)
        with globals_kept():  # for environments that draw from them
            self.played = self._play(seed, poll)
            if tracker.infers_lives and not known:  # It has counted lost lives as episodes.
                self.played = self._play(seed, poll)
        cut = [agent_steps(episode) for episode in self.played if WAS_CUT in episode]
        if cut and not self._said_cut:
            self._said_cut = True
            log.warning("Evaluation cut an episode after %d steps. eval_max_steps sets that limit.", cut[0])
        task = self.metrics("")
        return {
            "episodes": self.episodes,
            "episodes_cut": len(cut),
            "return_mean": task.pop("return"),
            "return_std": task.pop("return_std"),
            "length_mean": task.pop("length"),
            **task,
        }

    def metrics(self, prefix: str) -> dict[str, float]:
        """The latest evaluation as a row of metrics. With `eval` or `eval/` as the prefix, one is `eval/return`."""
        values = means(self.played) | {"return_std": float(np.std([episode["return"] for episode in self.played]))}
        group = prefix and prefix.removesuffix("/") + "/"
        return {group + name: value for name, value in values.items()}

    def _open(self) -> Collector:
        return self.agent.new_collector(min(self.agent.eval_num_envs, self.episodes), True, episode_limit(self.agent))

    def _play(self, seed: np.random.SeedSequence, poll: Callable[[], None]) -> list[Episode]:
        """Each environment plays a fixed share. Taking the first episodes to end would favour short ones."""
        seed_globals(global_seed(seed))
        count = self.collector.num_envs
        owed = [len(range(env, self.episodes, count)) for env in range(count)]
        played: list[Episode] = []
        while any(owed):
            self._start_games(seed)
            played += self._play_round(owed, poll)
            seed = np.random.SeedSequence(seed.generate_state(4))
        return played

    def _start_games(self, seed: np.random.SeedSequence) -> None:
        self.collector.reset(seed)
        if self.collector.mid_game:
            tracker = self.collector.tracker
            self.collector.close()
            self.collector = self._open()
            self.collector.tracker = tracker
            self.collector.reset(seed)

    def _play_round(self, owed: list[int], poll: Callable[[], None]) -> list[Episode]:
        """Pays off `owed`, apart from the shares of environments in which a game was cut but has not ended."""
        collector, tracker = self.collector, self.collector.tracker
        playing = {env for env, count in enumerate(owed) if count}
        played: list[Episode] = []
        members, last_resort = self._set_limits(), last_resort_limit(self.agent)
        while playing:
            poll()
            step = collector.step(self.act(collector.obs, collector.memory))
            finished = dict(zip(step.finished, step.episodes, strict=True))
            if not members and collector.steps >= last_resort:
                finished |= self._cut(last_resort)
            for env, episode in finished.items():
                if env in playing:
                    owed[env] -= 1
                    played.append(episode)
                    if not owed[env] or (WAS_CUT in episode and (tracker.has_lives or not members)):
                        playing.remove(env)
            if tracker.has_lives and len(step.ended):
                self._set_limits()
        return played

    def _set_limits(self) -> bool:
        """Tell each environment how many steps its game has left. False for a vector that has no single members."""
        envs, tracker = self.collector.envs, self.collector.tracker
        if not isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
            return False
        limits = [limit := episode_limit(self.agent)] * envs.num_envs
        for env, (_, steps) in tracker.lives.items():
            limits[env] = max(1, (limit or last_resort_limit(self.agent)) - steps)
        envs.set_attr("evaluation_limit", limits)
        return True

    def _cut(self, limit: int) -> dict[int, Episode]:
        collector, tracker, cut = self.collector, self.collector.tracker, replace(NOTHING, cut=True)
        return {
            env: tracker.describe(env, float(collector.returns[env]), steps, cut)
            for env, steps in enumerate(collector.lengths.tolist())
            if steps + tracker.lives.get(env, (0.0, 0))[1] >= limit
        }

    def close(self) -> None:
        self.collector.close()
