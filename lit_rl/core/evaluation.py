"""Playing whole episodes without exploration."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch.utils.data import IterableDataset

from lit_rl.data.collector import Collector
from lit_rl.data.environments import Environments
from lit_rl.data.episode_stats import means
from lit_rl.data.episode_tracker import WAS_CUT, Episode, agent_steps
from lit_rl.envs import probe
from lit_rl.envs.episode_info import NOTHING
from lit_rl.envs.make import EnvFactory
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import global_seed, globals_kept, seed_globals

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

log = logging.getLogger("lit_rl")

# A greedy policy can loop for ever. These are the least limits on an episode in an environment that has no time limit,
# and in one whose own may never apply: a game that goes on after a reset, or a natively vectorised environment.
EVAL_MAX_STEPS, LAST_RESORT_STEPS = 10_000, 100_000

Act = Callable[[Arrays, np.ndarray], np.ndarray]


class Evaluation(list[Episode]):
    """The episodes of one evaluation, which are one batch of Lightning's validation or test loop."""

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """With `eval` as the prefix, `eval/return` and the rest. `return_std` is the spread between episodes."""
        values = means(self) | {"return_std": float(np.std([episode["return"] for episode in self]))}
        return {f"{prefix}/{name}" if prefix else name: value for name, value in values.items()}

    def summary(self) -> dict[str, float]:
        """The statistics of the returns and lengths, and the means of whatever else the environment reports."""
        task = self.metrics()
        return {
            "episodes": len(self),
            "episodes_cut": sum(WAS_CUT in episode for episode in self),
            "return_mean": task.pop("return"),
            "return_std": task.pop("return_std"),
            "length_mean": task.pop("length"),
            **task,
        }


@dataclass
class EvaluationDataset(IterableDataset[Evaluation]):
    """Plays one evaluation at each iteration. Under ddp, rank 0 plays and all ranks get the episodes."""

    evaluator: "Evaluator"
    episodes: int
    seed: Callable[[], np.random.SeedSequence]

    def __len__(self) -> int:
        """With a length, Lightning does not fetch ahead, and so callbacks can still change the weights."""
        return 1

    def __iter__(self) -> Iterator[Evaluation]:
        peers = self.evaluator.module.peers
        yield peers.gather(self.evaluator.play(self.episodes, self.seed()) if peers.rank == 0 else Evaluation())[0]


class Evaluator(Environments):
    """Plays episodes on environments of its own, which stay open until `close`.

    Args:
        role: What messages call the environment.
        factory: Makes the environment, if it is not the one that the module trains on.

    Attributes:
        playing: Whether an evaluation is under way.
        on_start: Called as one starts.
    """

    def __init__(self, module: "RLModule", role: str, factory: EnvFactory | None = None) -> None:
        super().__init__()
        self.module, self.role, self._factory = module, role, factory
        self.playing = self._said_cut = False
        self.on_start: Callable[[], None] | None = None

    @cached_property
    def factory(self) -> EnvFactory:
        """It is first examined here, so that data for testing need not be at hand in training."""
        module, factory = self.module, self._factory
        if factory is None:
            return module.make_env
        factory.in_use, factory.ignores_mask_method = module.make_env.in_use, module.make_env.ignores_mask_method
        found = probe.examine(factory, module.actions_for, module.subprocesses)
        try:
            probe.require_same(module.layout, module.actions, found.layout, found.actions)
        except ConfigError as error:
            raise ConfigError(f"The {self.role} environment does not fit. {error}") from None
        return factory

    @property
    def limit(self) -> int | None:
        """Where an episode is cut, unless that is left to the environment."""
        return self.module.eval_max_steps or (None if self.factory.time_limited else self._at_least(EVAL_MAX_STEPS))

    @property
    def last_resort_limit(self) -> int:
        return self._at_least(LAST_RESORT_STEPS)

    def _at_least(self, least: int) -> int:
        """Twice the longest training episode, since a policy may last longer when it does not explore."""
        reporter = self.module.reporter
        return max(least, 2 * max([reporter.episodes.longest, *map(agent_steps, reporter.outbox)]))

    def connect(self, episodes: int, seed: np.random.SeedSequence) -> None:
        """Open and reset the environments ahead of time. Many simulators connect only at their first reset."""
        with globals_kept():
            self._open(min(self.module.eval_num_envs, episodes)).reset(seed)

    def play(self, episodes: int, seed: np.random.SeedSequence, act: Act | None = None) -> Evaluation:
        """`act` takes the place of the module's `greedy`."""
        self.playing = True
        try:
            if self.on_start is not None:
                self.on_start()
            # Environments may draw from the global generators, and may need autograd, which Lightning turns off.
            with globals_kept(), torch.inference_mode(False):
                played = self._play_games(episodes, seed, act or self.module.greedy)
        finally:
            self.playing = False
        cut = [agent_steps(episode) for episode in played if WAS_CUT in episode]
        if cut and not self._said_cut:
            self._said_cut = True
            log.warning("Evaluation cut an episode after %d steps. eval_max_steps sets that limit.", cut[0])
        return played

    def _open(self, count: int) -> Collector:
        return self.open(lambda: self.module.new_collector(count, self.factory, True, self.limit))

    def _play_games(self, episodes: int, seed: np.random.SeedSequence, act: Act) -> Evaluation:
        tracker, training = self._open(min(self.module.eval_num_envs, episodes)).tracker, self.module.envs.collector
        known = tracker.infers_lives = tracker.infers_lives or (training is not None and training.tracker.infers_lives)
        played = self._play_shares(episodes, seed, act)
        if tracker.infers_lives and not known:  # It has counted lost lives as episodes.
            played = self._play_shares(episodes, seed, act)
        return played

    def _play_shares(self, episodes: int, seed: np.random.SeedSequence, act: Act) -> Evaluation:
        """Each environment plays a fixed share. Taking the first episodes to end would favour short ones."""
        seed_globals(global_seed(seed))
        count = self._opened().num_envs
        owed = [len(range(env, episodes, count)) for env in range(count)]
        played = Evaluation()
        while any(owed):
            self._start_games(seed)
            played += self._play_round(owed, act)
            seed = np.random.SeedSequence(seed.generate_state(4))
        return played

    def _start_games(self, seed: np.random.SeedSequence) -> None:
        """A life-loss wrapper may not let a reset end the game under way, and then only new environments will do."""
        (old := self._opened()).reset(seed)
        if old.mid_game:
            self.close()
            new = self._open(old.num_envs)
            new.tracker = old.tracker
            new.reset(seed)

    def _play_round(self, owed: list[int], act: Act) -> list[Episode]:
        """Pays off `owed`, apart from the shares of environments in which a game was cut but has not ended."""
        collector = self._opened()
        tracker = collector.tracker
        playing = {env for env, count in enumerate(owed) if count}
        played: list[Episode] = []
        members, last_resort = self._set_limits(), self.last_resort_limit
        while playing:
            step = collector.step(act(collector.obs, collector.memory))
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
        envs, tracker = self._opened().envs, self._opened().tracker
        if not isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
            return False
        limits = [limit := self.limit] * envs.num_envs
        for env, (_, steps) in tracker.lives.items():
            limits[env] = max(1, (limit or self.last_resort_limit) - steps)
        envs.set_attr("evaluation_limit", limits)
        return True

    def _cut(self, limit: int) -> dict[int, Episode]:
        collector, tracker, cut = self._opened(), self._opened().tracker, replace(NOTHING, cut=True)
        return {
            env: tracker.describe(env, float(collector.returns[env]), steps, cut)
            for env, steps in enumerate(collector.lengths.tolist())
            if steps + tracker.lives.get(env, (0.0, 0))[1] >= limit
        }

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"on_start": None}
