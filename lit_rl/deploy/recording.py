"""Recording episodes as a Minari dataset."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.core.evaluation import Evaluator
from lit_rl.data.collector import Step
from lit_rl.deploy.evaluation import evaluator_for
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.masks import MASK
from lit_rl.envs.spaces.nesting import nest, part_at, walk
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, import_extra
from lit_rl.utils.files import writing
from lit_rl.utils.seeds import Stream, seed_for
from lit_rl.utils.specs import ClassSpec


def record(
    policy: Callable[..., Any],
    env: EnvSpec | gym.Env,
    episodes: int = 50,
    output: str | PathLike[str] = "demos",
    *,
    seed: int = 0,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[ClassSpec] = (),
    eval_max_steps: int | None = None,
) -> dict[str, float]:
    """Play as `evaluate` does, though other episodes, and write them to a new folder. Returns their statistics."""
    return write_episodes(evaluator_for(policy, env, 1, env_kwargs, wrappers, eval_max_steps), episodes, output, seed)


def write_episodes(evaluator: Evaluator, episodes: int, output: str | PathLike[str], seed: int) -> dict[str, float]:
    """The folder appears only once the dataset is whole."""
    episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, minimum=0)
    folder = Path(output).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{output} exists already. Record into a new folder.")
    if evaluator.factory.agents > 1:
        raise ConfigError("An environment of several agents cannot be recorded.")
    _require_plain_keys(gym.spaces.Tuple([evaluator.module.observation_space, evaluator.module.action_space]))
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-")
    with scratch, closing(evaluator):
        with writing(folder):
            recorder = _Recorder(evaluator, Path(scratch.name, folder.name), folder)
        evaluator.on_step = recorder.add
        played = evaluator.play(episodes, seed_for(seed, Stream.RECORDED_ENVS))
        with writing(folder):
            recorder.flush()
            Path(scratch.name, folder.name).replace(folder)
    return played.summary()


def _require_plain_keys(space: gym.Space) -> None:
    parts = getattr(space, "spaces", ())
    for key in parts if isinstance(parts, dict) else ():
        if not isinstance(key, str) or "/" in key:
            raise ConfigError(f"Minari cannot store the Dict key {key!r}. Rename it to text without a slash.")
    for part in parts.values() if isinstance(parts, dict) else parts:
        _require_plain_keys(part)


def _dataset_id(folder: Path, minaris_root: Path) -> str:
    """Minari lists a dataset in its own folder only if its id is its path there."""
    parts = folder.relative_to(minaris_root).parts if folder.is_relative_to(minaris_root) else [folder.name]
    name = "/".join(re.sub(r"[^-\w]", "_", part) for part in parts)
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


class _Recorder:
    """Writes the episodes of an evaluator's one environment as they end."""

    def __init__(self, evaluator: Evaluator, folder: Path, destination: Path) -> None:
        minari, module = import_extra("minari", "demos"), evaluator.module
        self.evaluator, self.steps, self.episode = evaluator, list[Step](), minari.data_collector.EpisodeBuffer
        self.layout, self.action_space = module.layout, module.action_space
        folder.mkdir()
        new = minari.dataset.minari_storage.MinariStorage.new
        self.storage = new(folder / "data", module.observation_space, module.action_space, jpeg_encoding=False)
        root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().absolute()
        self.storage.update_metadata(
            {"dataset_id": _dataset_id(destination, root), "minari_version": minari.__version__}
        )

    def add(self, step: Step) -> None:
        assert self.evaluator.collector is not None
        if self.evaluator.collector.steps == 1:  # A vector environment's episode that was cut ends with a reset.
            self.flush()
        if not len(step.idle):
            self.steps.append(step)
            if len(step.ended):
                self.flush()

    def flush(self) -> None:
        steps, self.steps = self.steps, []
        if not steps:
            return
        frames = [step.obs for step in steps] + [steps[-1].final_obs or steps[-1].next_obs]
        leaves = [np.concatenate(column) for column in zip(*frames, strict=True)]
        paths = [path for path, _ in walk(self.action_space)]
        actions = [np.concatenate([part_at(step.action, path) for step in steps]) for path in paths]
        last, terminated = np.arange(len(steps)) == len(steps) - 1, steps[-1].discount[0] == 0
        episode = self.episode(
            observations=nest(self.layout.space, leaves),
            actions=nest(self.action_space, actions),
            rewards=np.array([step.reward[0] for step in steps]),
            terminations=last & terminated,
            truncations=last & ~terminated,
            infos={MASK: leaves[-1].astype(np.int8)} if self.layout.mask_size else {},
        )
        self.storage.update_episodes([episode])
