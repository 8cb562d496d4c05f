"""Copies of an environment that step in a few subprocesses, each of which has a share of them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory

from lit_rl.envs.spaces.nesting import part_at, walk
from lit_rl.envs.vector.arrays import rows_of
from lit_rl.envs.vector.in_process import InProcessEnvs
from lit_rl.envs.vector.worker import Job
from lit_rl.envs.vector.workers import Workers, start_context
from lit_rl.utils.seeds import env_seeds, seed_globals

Build = Callable[[range], InProcessEnvs]


class SubprocessEnvs(VectorEnv):
    """Steps as `InProcessEnvs` does. Observations, rewards and flags come back through shared memory.

    Args:
        build: Makes the copies with some indices, in their subprocess.
        observation_space: That of one copy.
        stream: A different number for each vector, so that their subprocesses' global generators differ.
    """

    def __init__(self, build: Build, count: int, workers: int, observation_space: spaces.Space, stream: int) -> None:
        self.num_envs = count
        self.shares = [slice(*ends) for ends in pairwise(count * index // workers for index in range(workers + 1))]
        box: Any = spaces.Box
        space = spaces.Tuple([observation_space, box(-np.inf, np.inf, (), np.float64), *[box(0, 1, (), np.bool_)] * 2])
        memory = create_shared_memory(space, count, start_context())
        self._results: Any = read_from_shared_memory(space, memory, count)
        entropy = int(torch.randint(2**62, (), generator=torch.default_generator.clone_state()))
        seeds = env_seeds(np.random.SeedSequence([entropy, stream]), workers)
        self.workers = Workers(
            [
                Job(_name(rows), partial(_Share, build, rows, seed, space, count), (memory,))
                for rows, seed in zip(self.shares, seeds, strict=True)
            ]
        )

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        infos = self.workers.ask("reset", [(seed[rows],) for rows in self.shares])
        return self._results[0], self._joined(infos)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        infos = self.workers.ask("step", [(rows_of(actions, rows),) for rows in self.shares])
        obs, reward, terminated, truncated = self._results
        return obs, reward.copy(), terminated, truncated, self._joined(infos)

    def call(self, name: str, *args: Any) -> tuple[Any, ...]:
        return tuple(chain(*self.workers.ask("call", [(name, args)] * len(self.shares))))

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self.workers.ask("set_attr", [(name, values[rows]) for rows in self.shares])

    def close_extras(self, **kwargs: Any) -> None:
        self.workers.close()

    def _joined(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        """One `info` for all copies, from that of each share."""
        joined: dict[str, Any] = {}
        for key, first in {key: part for info in infos for key, part in info.items()}.items():
            if isinstance(first, dict):
                joined[key] = self._joined([info.get(key, {}) for info in infos])
                continue
            joined[key] = np.full((self.num_envs, *first.shape[1:]), None if first.dtype == object else 0, first.dtype)
            for rows, info in zip(self.shares, infos, strict=True):
                if key in info:
                    joined[key][rows] = info[key]
        return joined


class _Share:
    """The copies in one subprocess."""

    def __init__(self, build: Build, rows: slice, seed: int, space: spaces.Tuple, count: int, memory: Any) -> None:
        seed_globals(seed)  # They would be the same in all forks.
        self.envs, results = build(range(rows.start, rows.stop)), read_from_shared_memory(space, memory, count)
        self.places = [(path, part_at(results, path)[rows]) for path, _ in walk(space)]
        self.set_attr, self.close = self.envs.set_attr, self.envs.close

    def reset(self, seeds: list[int]) -> dict[str, Any]:
        # So an evaluation depends on its seed alone, as it does in the trainer's process.
        seed_globals(env_seeds(np.random.SeedSequence(seeds[0], spawn_key=(0,)), 1)[0])
        obs, info = self.envs.reset(seed=seeds)  # type: ignore[arg-type]
        self._write((obs, 0.0, False, False))
        return info

    def step(self, actions: Any) -> dict[str, Any]:
        *results, info = self.envs.step(actions)
        self._write(results)
        return info

    def call(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.envs.call(name, *args)

    def _write(self, results: Sequence[Any]) -> None:
        for path, place in self.places:
            place[...] = part_at(results, path)


def _name(rows: slice) -> str:
    last = rows.stop - 1
    return f"environment {last}" if rows.start == last else f"environments {rows.start} to {last}"
