"""Playing whole episodes without exploration."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lit_rl.data.collector import Collector, Step
from lit_rl.data.environments import Environments
from lit_rl.data.episode_stats import means
from lit_rl.data.episode_tracker import WAS_CUT, Episode, agent_steps
from lit_rl.envs import probe
from lit_rl.envs.episode_info import NOTHING
from lit_rl.envs.make import EnvFactory
from lit_rl.envs.multi_agent.parallel import ParallelAgents
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.envs.vector.batched import BatchedEnvs
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.seeds import global_seed, globals_kept, seed_globals

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

# A greedy policy can loop for ever, so episodes are cut, but never before these many steps. The first is for an
# environment with no time limit. The second is for one whose limit may never apply: a game that goes on after a reset,
# or a vector environment.
EVAL_MAX_STEPS, LAST_RESORT_STEPS = 10_000, 100_000

Act = Callable[[Arrays, np.ndarray], np.ndarray]


class Evaluation(list[Episode]):
    """The episodes of one evaluation, which are one batch of Lightning's validation or test loop."""

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """With `eval` as the prefix, `eval/return` and the rest. `return_std` is the returns' standard deviation."""
        spread = {"return_std": float(np.std([episode["return"] for episode in self]))} if self else {}
        values = means(self) | spread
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

    evaluator: Evaluator
    episodes: int
    seed: Callable[[], np.random.SeedSequence]

    def __len__(self) -> int:
        """With a length, Lightning does not fetch ahead, and so callbacks can still change the weights."""
        return 1

    def __iter__(self) -> Iterator[Evaluation]:
        peers = self.evaluator.module.peers
        result = self.evaluator.play(self.episodes, self.seed()) if peers.rank == 0 and self.episodes else Evaluation()
        yield peers.gather(result)[0]


def env_settings(settings: Mapping[str, Any], role: str) -> dict[str, Any]:
    """The `env`, `env_kwargs` and `wrappers` that a module's settings give its "evaluation" or its "test"."""
    changes, wrappers = settings.get("test_env_kwargs") if role == "test" else None, settings.get("eval_wrappers")
    changes = settings.get("eval_env_kwargs") if changes is None else changes
    if not isinstance(changes, Mapping | None):
        raise ConfigError("eval_env_kwargs and test_env_kwargs must be mappings of names to values, as env_kwargs is.")
    return {
        "env": settings.get("eval_env") or settings["env"],
        "env_kwargs": {**(settings["env_kwargs"] or {}), **changes} if changes else settings["env_kwargs"],
        "wrappers": settings["wrappers"] if wrappers is None else wrappers,
    }


class Evaluator(Environments):
    """Plays episodes on environments of its own, which stay open until `close`.

    Args:
        role: "evaluation" or "test".
        settings: The module's settings that choose its environments.

    Attributes:
        playing: Whether an evaluation is under way.
        on_start: Called as one starts.
        on_step: Called after each step of its environments.
    """

    def __init__(self, module: RLModule, role: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self.role, own = module, role, env_settings(settings, role)
        vectorize: Any = settings["vectorize"] if own["env"] is settings["env"] else "auto"
        as_in_training = all(value is settings[name] for name, value in own.items())
        self._factory = None if as_in_training else EnvFactory(**own, vectorize=vectorize)
        self.playing = self._warned_of_cut = False
        self.on_start: Callable[[], None] | None = None
        self.on_step: Callable[[Step], None] | None = None

    @cached_property
    def factory(self) -> EnvFactory:
        """The environment is first opened here, so that training does not need the test data."""
        module, factory = self.module, self._factory
        if factory is None:
            return module.make_env
        factory.in_use, factory.ignores_mask_method = module.make_env.in_use, module.make_env.ignores_mask_method
        found = module.examine(factory)
        try:
            probe.require_same(module.layout, module.actions, found.layout, found.actions)
        except ConfigError as error:
            raise ConfigError(f"The {self.role} environment does not fit. {error}") from None
        return factory

    @property
    def limit(self) -> int | None:
        """The step at which an episode is cut, or None if the environment's own time limit applies."""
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
            self.open_for(episodes).reset(seed)

    def play(self, episodes: int, seed: np.random.SeedSequence, act: Act | None = None) -> Evaluation:
        """Play that many episodes with `act`, which is the module's `greedy` by default."""
        self.playing = True
        try:
            episodes += -episodes % self.factory.agents  # so that all agents count alike
            if self.on_start is not None:
                self.on_start()
            # Environments may draw from the global generators, and may need autograd, which Lightning turns off.
            with globals_kept(), torch.inference_mode(False):
                played = self._play_games(episodes, seed, act or self.module.greedy)
        finally:
            self.playing = False
        cut = [agent_steps(episode) for episode in played if WAS_CUT in episode]
        if cut and not self._warned_of_cut:
            self._warned_of_cut = True
            log.warning("Evaluation cut an episode after %d steps. eval_max_steps sets that limit.", cut[0])
        return played

    def open_for(self, episodes: int) -> Collector:
        return self._open(min(self.module.eval_num_envs, episodes))

    def _open(self, count: int) -> Collector:
        return self.open(lambda: self.module.new_collector(count, self.factory, True, self.limit))

    def _play_games(self, episodes: int, seed: np.random.SeedSequence, act: Act) -> Evaluation:
        tracker, training = self.open_for(episodes).tracker, self.module.envs.collector
        known = tracker.infers_lives = tracker.infers_lives or (training is not None and training.tracker.infers_lives)
        played = self._play_shares(episodes, seed, act)
        if tracker.infers_lives and not known:  # The first attempt counted lost lives as episodes.
            played = self._play_shares(episodes, seed, act)
        return played

    def _play_shares(self, episodes: int, seed: np.random.SeedSequence, act: Act) -> Evaluation:
        """Each environment plays a fixed share. Taking the first episodes to end would favour short ones."""
        seed_globals(global_seed(seed))
        count = self._opened().num_envs
        remaining = [len(range(env, episodes, count)) for env in range(count)]
        played = Evaluation()
        while any(remaining):
            self._start_games(seed)
            played += self._play_round(remaining, act)
            seed = np.random.SeedSequence(seed.generate_state(4))
        return played

    def _start_games(self, seed: np.random.SeedSequence) -> None:
        """Reset the environments. If a life-loss wrapper kept a game going through that, open new ones."""
        (old := self._opened()).reset(seed)
        if old.mid_game:
            self.close()
            new = self._open(old.num_envs)
            new.tracker = old.tracker
            new.reset(seed)

    def _play_round(self, remaining: list[int], act: Act) -> list[Episode]:
        """Play each environment's remaining episodes. One whose game was cut but not reset waits for the next round."""
        collector = self._opened()
        tracker = collector.tracker
        playing = {env for env, count in enumerate(remaining) if count}
        played: list[Episode] = []
        limited, last_resort = self._set_limits(), self.limit or self.last_resort_limit
        shares, agents = remaining.copy(), collector.envs.unwrapped
        while playing:
            step = collector.step(act(collector.obs, collector.memory))
            if self.on_step is not None:
                self.on_step(step)
            finished = dict(zip(step.finished, step.episodes, strict=True))
            if not limited and collector.steps >= last_resort:
                finished |= self._cut(last_resort)
            for env, episode in finished.items():
                if env in playing:
                    remaining[env] -= 1
                    played.append(episode)
                    if not remaining[env] or (WAS_CUT in episode and (tracker.has_lives or not limited)):
                        playing.remove(env)
            if tracker.has_lives and len(step.ended):
                self._set_limits()
            if isinstance(agents, ParallelAgents):  # An agent may sit out whole games, which count towards its share.
                for env in playing.intersection(step.idle.tolist()):
                    if agents.games[env] >= shares[env] or collector.steps >= last_resort * shares[env]:
                        remaining[env] = 0
                        playing.remove(env)
        return played

    def _set_limits(self) -> bool:
        """Tell each environment how many steps its game has left. Returns False for a batched one."""
        envs, tracker = self._opened().envs, self._opened().tracker
        if isinstance(envs, BatchedEnvs):
            return False
        limits = [limit := self.limit] * envs.num_envs
        for env, (_, steps) in tracker.lives.items():
            limits[env] = max(1, (limit or self.last_resort_limit) - steps)
        envs.set_attr("evaluation_limit", limits)  # type: ignore[attr-defined]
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
