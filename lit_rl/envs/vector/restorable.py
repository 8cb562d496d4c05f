"""A training environment that can be brought back to where it was, by replaying its episode."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from lit_rl.envs.persistent_state import PersistentState, is_nondeterministic
from lit_rl.envs.vector.access import Assignment, reach_one
from lit_rl.envs.vector.checksums import digests, info_checksum
from lit_rl.envs.vector.sub_env import SubEnv

START = "episode_start"  # the key of an `EpisodeStart` in the `info` of a reset
CHECKSUM = "info_checksum"  # the key of the checksum of the environment's own `info`, unless that is empty


@dataclass
class EpisodeStart:
    """What it takes to start an episode again. A vector environment would split a dict, but passes this on whole."""

    seed: int  # the latest that the environment was given
    first: bool  # whether this episode was the first after that seed
    generators: dict[str, Any]  # their states before the reset
    own: list[Any]  # the `state_dict` of each layer that has one
    checksum: float | None = None  # of the reset's `info`. Format 2 has none.


class Recording(NamedTuple):
    """An episode so far."""

    start: EpisodeStart
    actions: np.ndarray
    # For each action, the digests of the observation before it, and then the sum of its reward and the checksum of its
    # `info`. Format 2 has only actions, and so this is empty.
    results: list[list[Any]]
    assignments: list[Assignment]  # with their steps counted from the episode's start


Replayed = tuple[Any, float, list[list[Any]]]  # the latest observation, the return, and the results


class RestorableSubEnv(SubEnv):
    """Adds to `info` what a checkpoint needs in order to replay the episode, and to check the replay."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.persistent = PersistentState(self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seed = seed
        seeded, persistent = seed is not None, self.persistent
        start = EpisodeStart(self._seed, seeded, persistent.generator_states(seeded), persistent.state_dicts())
        obs, info = super().reset(seed=seed, options=options)
        start.checksum = info.pop(CHECKSUM, 0.0)
        if seeded:
            persistent.find_generators()
        return obs, info | {START: start}

    def _reduce_info(self, info: dict[str, Any]) -> dict[str, Any]:
        reduced = SubEnv._reduce_info(self, info)
        if info:
            reduced[CHECKSUM] = info_checksum(info)
        return reduced

    def load_state_dicts(self, starts: list[EpisodeStart]) -> None:
        """Restore the state that outlasts an episode, without a reset or a step."""
        self.persistent.load_state_dicts(starts[self.index].own)

    def replay(self, recordings: list[Recording]) -> Replayed | None:
        """Play an episode again. Returns None at the first difference.

        The environment may be a live system, so no action is sent unless all before it had the recorded results.
        """
        recording = recordings[self.index]
        if is_nondeterministic(self.env):
            self.persistent.load_state_dicts(recording.start.own)
            return None
        # Without recorded results, the environment must show that it repeats itself, in replays that double in length.
        while len(recording.results) < len(recording.actions):
            if self._play(recording._replace(actions=recording.actions[: 2 * len(recording.results) + 1])) is None:
                return None
        return self._play(recording)

    def _play(self, recording: Recording) -> Replayed | None:
        """Compare the results that the recording has, and add to it those that it lacks."""
        start, actions, results, assignments = recording

        def assign(at: int) -> None:
            for each in assignments:
                if max(each.step, -1) == at:
                    reach_one(self.env, "set", each.name, each.value)

        if not start.first:
            self.reset(seed=start.seed)  # for whatever the environment builds from its seed
        self.persistent.load_state_dicts(start.own)
        self.persistent.set_generators(start.generators)
        assign(-1)
        (obs, info), total = self.reset(seed=start.seed if start.first else None), 0.0
        if start.checksum not in (None, info[START].checksum):
            return None
        start.checksum = info[START].checksum
        assign(0)
        if not len(actions):
            return obs, total, results
        env_actions = iterate(batch_space(self.action_space, len(actions)), self.actions.to_env(actions))
        for at, action in enumerate(env_actions):
            seen = [leaf[0] for leaf in digests(self.layout.stack([obs]))]
            if at < len(results) and not all(map(np.array_equal, seen, results[at])):
                return None
            obs, reward, terminated, truncated, info = self.step(action)
            outcome = reward + info.get(CHECKSUM, 0.0)
            if at == len(results):
                results.append([*seen, outcome])
            if terminated or truncated or outcome != results[at][-1]:
                return None
            total += reward
            assign(at + 1)
        return obs, total, results
