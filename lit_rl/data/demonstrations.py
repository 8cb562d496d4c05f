"""Reading a Minari dataset, and checking it against a model's spaces."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from lit_rl.envs.actions import Actions
from lit_rl.envs.spaces.compound_actions import CompoundActions
from lit_rl.envs.spaces.masks import MASK, has_legal_action
from lit_rl.envs.spaces.nesting import nest, part_at, show, walk
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout, all_finite
from lit_rl.envs.spaces.saved import SpacesOnly, save_space
from lit_rl.utils.errors import ConfigError, blamed_on_settings, import_extra
from lit_rl.utils.redaction import reveal

Source = str | os.PathLike[str]
# A Gaussian policy's actions are often recorded before they are clipped. One that is further outside its Box than this
# many widths is in other units.
SLACK = 3


class RecordedEpisode(NamedTuple):
    frames: Arrays  # [T + 1, ...], as the collector has them: with any last action and any mask
    action: np.ndarray  # [T, ...], as a network gives them
    reward: np.ndarray
    terminated: bool


def folder_of(source: Source) -> Path | None:
    """The folder of the files that Minari reads, unless `source` is the id of a dataset."""
    path = Path(reveal(os.fspath(source))).expanduser().absolute()
    return next((each for each in (path / "data", path) if (each / "metadata.json").is_file()), None)


def open_dataset(source: Source) -> Any:
    minari, name = import_extra("minari", "demos"), reveal(os.fspath(source))
    with blamed_on_settings(f"The dataset {name} is damaged"):
        try:
            dataset = minari.MinariDataset(folder) if (folder := folder_of(source)) else minari.load_dataset(name)
        except FileNotFoundError:
            raise ConfigError(f"{name} is neither the folder of a Minari dataset nor the id of a local one.") from None
        if not len(dataset):
            raise ConfigError(f"The dataset {name} has no episodes.")
    return dataset


def stand_in_env(source: Source | None) -> Callable[[], SpacesOnly]:
    """An environment that has only the dataset's spaces, for a model that learns without one."""
    if source is None:
        raise ConfigError("Give an env to learn from, or demonstrations.")
    dataset = open_dataset(source)
    with blamed_on_settings(f"The dataset {source} is damaged in episode 0"):
        masks = _masks(dataset[0].infos)  # as with an environment, whose masks are those in `info`
    found = {name: save_space(getattr(dataset, name)) for name in ("observation_space", "action_space")}
    return partial(SpacesOnly, found | {"mask_size": 0 if masks is None else masks.shape[1]})


class Demonstrations:
    """A dataset that is read when it is first needed. A checkpoint holds its checksum, and not its steps."""

    def __init__(self, source: Source, layout: ObservationLayout, actions: Actions) -> None:
        self.source, self.layout, self.actions = source, layout, actions
        self.checksum: str | None = None

    def read(self) -> list[RecordedEpisode]:
        dataset, digest = open_dataset(self.source), hashlib.sha256()
        _require_space("observation", dataset.observation_space, self.layout.space)
        _require_space("action", dataset.action_space, self.actions.space)
        episodes = list(self._episodes(dataset))
        for episode in episodes:
            for array in (*episode.frames, episode.action, episode.reward, np.array(episode.terminated)):
                digest.update(np.ascontiguousarray(array).data)
        self.checksum = digest.hexdigest()
        return episodes

    def _episodes(self, dataset: Any) -> Iterator[RecordedEpisode]:
        for number in range(len(dataset)):
            try:
                episode = self._convert(dataset[number])
            except Exception as error:
                cause = error if isinstance(error, ConfigError) else f"it is damaged ({type(error).__name__}: {error})."
                raise ConfigError(f"Episode {number} of the dataset {self.source} cannot be used: {cause}") from error
            yield episode

    def _convert(self, episode: Any) -> RecordedEpisode:
        layout, actions, reward = self.layout, self.actions, np.asarray(episode.rewards, np.float64).ravel()
        if not (steps := len(reward)):
            raise ConfigError("it has no steps.")
        _require_finite("reward", reward)
        if np.logical_or(episode.terminations, episode.truncations)[:-1].any():
            raise ConfigError("it goes on after a step that ends it. Split it there.")
        terminated = bool(episode.terminations[-1])
        frames = _leaves("observation", episode.observations, layout.space, steps + 1, steps + (not terminated))
        played = nest(actions.space, _leaves("action", episode.actions, actions.space, steps, steps))
        action = actions.from_env(played)
        if layout.sees_action:
            frames += tuple(map(np.concatenate, zip(layout.no_action(1), actions.as_input(action), strict=True)))
        if layout.mask_size:
            frames += (self._legal(_masks(episode.infos, episode.observations), actions.played(action), steps),)
        return RecordedEpisode(frames, action, reward, terminated)

    def _legal(self, masks: np.ndarray | None, played: np.ndarray, steps: int) -> np.ndarray:
        if masks is None or masks.shape != (steps + 1, self.layout.mask_size):
            raise ConfigError(f"the environment gives action masks, so its infos need an {MASK} for each observation.")
        chosen = played[:, : len(self.actions.choices)].astype(int) + np.cumsum((0, *self.actions.choices[:-1]))
        if len(illegal := np.flatnonzero(~np.take_along_axis(masks[:-1], chosen, 1).all(1))):
            raise ConfigError(f"the action of step {illegal[0]} is not allowed by its mask.")
        masks[~has_legal_action(masks, self.actions)] = True  # as is common once an episode is over
        return masks

    def get_state(self) -> str | None:
        return self.checksum

    def set_state(self, checksum: str | None) -> None:
        if checksum != self.checksum:
            raise ConfigError(
                f"The dataset {self.source} has changed since this run was saved. Put the old one back, or start a new "
                "run with init_from."
            )


def _masks(*places: Any) -> np.ndarray | None:
    holders = (each for each in places if isinstance(each, dict) and MASK in each)
    masks = next(holders, {}).get(MASK)
    return None if masks is None else np.array(masks, bool).reshape(len(masks), -1)


def _require_space(role: str, recorded: spaces.Space, present: spaces.Space) -> None:
    """The order of a Dict's keys is left out, since Minari does not keep it."""
    was, now = dict(walk(recorded)), dict(walk(present))
    for path in (*was, *now):
        if was.get(path) != now.get(path):
            raise ConfigError(
                f"The dataset's {role}{show(path)} is {was.get(path, 'absent')}, but the environment's is "
                f"{now.get(path, 'absent')}. Use the environment and the wrappers that it was recorded with."
            )


def _leaves(role: str, batch: Any, space: spaces.Space, count: int, checked: int) -> Arrays:
    """`count` rows of each leaf. Categories are checked in the first `checked`, since a terminal one may be made up."""
    leaves = []
    for path, leaf in walk(space):
        name, given = role + show(path), np.asarray(part_at(batch, path))
        if len(given) != count or given[0].size != np.prod(leaf.shape):
            raise ConfigError(f"it needs {count} of {name}, each of shape {leaf.shape}, but has {list(given.shape)}.")
        _require_finite(name, given := given.reshape(count, *leaf.shape))
        if isinstance(leaf, spaces.Box):
            slack = SLACK * (leaf.high.astype(float) - leaf.low) if role == "action" else np.inf
            outside = (given < leaf.low - slack) | (given > leaf.high + slack)
        else:
            options = np.reshape(CompoundActions(leaf).choices, leaf.shape)
            index = (given - getattr(leaf, "start", 0))[:checked]
            outside = (index < 0) | (index >= options) | (index % 1 != 0)
        if len(wrong := np.nonzero(outside)[0]):
            raise ConfigError(f"{name} is {given[wrong[0]]} at step {wrong[0]}, which is not in {leaf}.")
        leaves.append(given.astype(leaf.dtype))
    return tuple(leaves)


def _require_finite(name: str, rows: np.ndarray) -> None:
    if not all_finite(rows):
        step = next((step for step, row in enumerate(rows) if not all_finite(np.asarray(row))), 0)
        raise ConfigError(f"{name} is NaN or infinite at step {step}.")
