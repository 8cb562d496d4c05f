"""Playing a policy in one environment that renders: as text, in a window or to a video."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.core.module import RLModule
from lit_rl.deploy.policy import Policy
from lit_rl.envs import hooks
from lit_rl.envs.episode_info import read_ending
from lit_rl.envs.scorekeeper import Scorekeeper
from lit_rl.envs.spaces.masks import MASK
from lit_rl.envs.vector.sub_env import seed_spaces
from lit_rl.utils.errors import ConfigError, import_extra
from lit_rl.utils.files import replacing
from lit_rl.utils.seeds import env_seeds, global_seed, globals_kept, seed_globals


def rendering_env(module: RLModule, modes: Sequence[str]) -> gym.Env:
    """The module's environment in the first of those render modes that it offers, if any."""
    factory = module.eval_envs.factory
    return factory(next((mode for mode in modes if mode in factory.render_modes), None))


class Playback:
    """Plays episodes as evaluation does: whole games, up to its limit.

    Attributes:
        steps: How many steps the latest episode has taken.
        total: Its return, once it is over.
        cut: Whether the limit ended it.
    """

    def __init__(self, policy: Policy, env: gym.Env) -> None:
        self.policy, self.env, self._scorekeeper = policy, env, Scorekeeper(env)
        self.steps, self.total, self.cut = 0, 0.0, False
        self._start: tuple[Any, dict[str, Any]] | None = None

    def play(self, seed: int | None) -> Iterator[tuple[Any, float]]:
        """Yields after each step, with its action and reward, and first after the reset, with None and 0."""
        policy, limit = self.policy, self.policy.module.eval_envs.limit
        allow_all = np.ones(policy.module.layout.mask_size, bool) if policy.takes_mask else None
        if self._start is None or seed is not None:
            self._reset(seed)
        self.steps, self.total, self.cut = 0, 0.0, False
        yield None, 0.0
        while self._start is not None:  # once for each life
            (obs, info), self._start, over = self._start, None, False
            while not over and self.steps != limit:
                action = policy(obs, info.get(MASK, allow_all))
                obs, reward, terminated, truncated, info = self.env.step(action)
                reward, over = float(np.asarray(reward).item()), terminated or truncated
                self.steps, self.total = self.steps + 1, self.total + reward
                yield action, reward
            self.total, _ = read_ending(info, self._scorekeeper.score()).score or (self.total, 0)
            self.cut = not over
            if self.cut or self._scorekeeper.recorder is None or not self._reset(None):
                return
            limit = limit or max(policy.module.eval_envs.last_resort_limit, self.steps)

    def _reset(self, seed: int | None) -> bool:
        """Returns whether the same game goes on, as it does after a lost life."""
        if seed is not None:
            seed_spaces(self.env, seed)
        self._start = self.env.reset(seed=seed)
        self.policy.reset()
        return bool(self._scorekeeper.after_reset())


def filming_env(module: RLModule) -> gym.Env:
    """An environment that renders frames. Raises at once if no video could be made."""
    import_extra("av", "video")
    env = rendering_env(module, ["rgb_array"])
    if env.render_mode != "rgb_array":
        env.close()
        raise ConfigError('A video needs an environment with "rgb_array" among its metadata["render_modes"].')
    return env


def film(policy: Policy, path: Path, seed: np.random.SeedSequence, episodes: int) -> None:
    """Write episodes to an MP4 file, frame by frame. They are those of an evaluation's first environment."""
    av = import_extra("av", "video")
    with globals_kept(), closing(filming_env(policy.module)) as env, replacing(path) as partial:
        seed_globals(global_seed(seed))
        (first,) = env_seeds(seed, 1)
        hooks.set_evaluation(env, 0, 1)
        with av.open(str(partial.absolute()), "w", format="mp4") as video:
            stream = video.add_stream("h264", Fraction(env.metadata.get("render_fps") or 30).limit_denominator(1_000))
            playback = Playback(policy, env)
            for episode in range(episodes):
                for _ in playback.play(None if episode else first):
                    frame = av.VideoFrame.from_ndarray(_picture(env), format="rgb24")
                    if not stream.codec_context.is_open:  # Browsers need an even width and height.
                        stream.width, stream.height = frame.width + frame.width % 2, frame.height + frame.height % 2
                    video.mux(stream.encode(frame))
            video.mux(stream.encode())


def _picture(env: gym.Env) -> np.ndarray:
    try:
        picture = np.ascontiguousarray(env.render())
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"The environment cannot draw itself: {error}") from error
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
        raise ConfigError(f"render must give [height, width, 3] bytes, but gave {picture.shape} of {picture.dtype}.")
    return picture
