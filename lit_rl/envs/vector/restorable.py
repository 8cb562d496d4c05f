"""A training environment that can be brought back to where it was, by playing its episode again."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from lit_rl.envs.carryover import Carryover
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.envs.vector.access import Assignment, reach_one
from lit_rl.envs.vector.sub_env import SubEnv

START = "episode_start"  # its key in the `info` of a reset
KEPT_BYTES = 64  # of one observation's leaf, above which its checksum stands in for it


@dataclass
class Start:
    """How an episode began. Unlike a dict, a vector environment passes it on whole."""

    seed: int  # the latest that the environment was given
    first: bool  # whether it was given for this very episode
    generators: dict[str, Any]
    own: list[Any]  # the `state_dict` of each layer that has one


class Recording(NamedTuple):
    """An episode so far."""

    start: Start
    actions: np.ndarray
    # For each action in turn, the digests of the observation that it was taken on, and its reward. Format 2 has none.
    steps: list[list[Any]] | None
    assignments: list[Assignment]  # with their steps counted from the episode's start


Replayed = tuple[Any, float, list[list[Any]]]  # the latest observation, the return, and the steps


def digests(frames: Arrays) -> list[np.ndarray]:
    """Enough of a batch of observations to tell whether they come again."""
    return [leaf if leaf.nbytes <= KEPT_BYTES * len(leaf) else _checksums(leaf) for leaf in frames]


def _checksums(rows: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(rows)])


class RestorableSubEnv(SubEnv):
    """Puts a `Start` in the `info` of each reset."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.carryover = Carryover(self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seed = seed
        seeded, carryover = seed is not None, self.carryover
        start = Start(self._seed, seeded, carryover.generator_states(seeded), carryover.own_states())
        obs, info = super().reset(seed=seed, options=options)
        if seeded:
            carryover.find_generators()
        return obs, info | {START: start}

    def load_own_states(self, starts: list[Start]) -> None:
        """Bring back what outlasts an episode, without a reset or a step."""
        self.carryover.set_own(starts[self.index].own)

    def replay(self, recordings: list[Recording]) -> Replayed | None:
        """Play an episode again. Gives None at the first difference.

        The environment may be a live system, so no action is sent unless all before it had the recorded results.
        """
        start, actions, steps, assignments = recordings[self.index]
        if getattr(self.unwrapped.spec, "nondeterministic", False):
            self.carryover.set_own(start.own)
            return None
        if steps is None:  # Then it must show that it repeats itself, over stretches that double in length.
            steps = []
            while len(steps) < len(actions):
                if self._play(start, actions[: 2 * len(steps) + 1], steps, assignments) is None:
                    return None
        return self._play(start, actions, steps, assignments)

    def _play(
        self, start: Start, actions: np.ndarray, steps: list[list[Any]], assignments: list[Assignment]
    ) -> Replayed | None:
        """Compares the steps that are in `steps`, and appends those beyond."""

        def assign(at: int) -> None:
            for each in assignments:
                if max(each.step, -1) == at:
                    reach_one(self.env, "set", each.name, each.value)

        if not start.first:
            self.reset(seed=start.seed)  # for whatever the environment builds from its seed
        self.carryover.set_own(start.own)
        self.carryover.set_generators(start.generators)
        assign(-1)
        obs, total = self.reset(seed=start.seed if start.first else None)[0], 0.0
        assign(0)
        if not len(actions):
            return obs, total, steps
        members = iterate(batch_space(self.action_space, len(actions)), self.actions.to_env(actions))
        for at, action in enumerate(members):
            seen = [leaf[0] for leaf in digests(self.layout.stack([obs]))]
            if at < len(steps) and not all(map(np.array_equal, seen, steps[at])):
                return None
            obs, reward, terminated, truncated, _ = self.step(action)
            if at == len(steps):
                steps.append([*seen, reward])
            if terminated or truncated or reward != steps[at][-1]:
                return None
            total += reward
            assign(at + 1)
        return obs, total, steps
