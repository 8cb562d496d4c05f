"""Building copies of an environment as a vector."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lit_rl.envs import failures, hooks
from lit_rl.envs.actions import Actions
from lit_rl.envs.episode_info import CUT
from lit_rl.envs.make import EnvFactory
from lit_rl.envs.spaces.observations import ObservationLayout
from lit_rl.envs.vector.batched import BatchedEnvs
from lit_rl.envs.vector.in_process import InProcessEnvs
from lit_rl.envs.vector.restorable import RestorableSubEnv
from lit_rl.envs.vector.sub_env import SubEnv
from lit_rl.envs.vector.subprocesses import SubprocessEnvs
from lit_rl.envs.vector.workers import Subprocesses, worker_count
from lit_rl.utils.errors import ConfigError


def make_vector(
    factory: EnvFactory,
    layout: ObservationLayout,
    actions: Actions,
    num_envs: int,
    subprocesses: Subprocesses,
    evaluation: bool,
    max_steps: int | None,
    prepare: Callable[[gym.Env], None] | None = None,
) -> VectorEnv:
    """Copies that report as if they reset within the step that ends an episode.

    Args:
        max_steps: Where evaluation cuts the episodes of single copies.
        prepare: Called on each single copy before it is first reset.
    """

    def require_spaces(*own_spaces: gym.Space) -> None:
        for name, own, first in zip(("observation", "action"), own_spaces, (layout.space, actions.space), strict=True):
            if own != first:
                raise ConfigError(f"All copies of the environment need one {name}_space, but have {first} and {own}.")

    def make_copy(index: int) -> gym.Env:
        with failures.blamed_on_copies():
            env = factory(training=not evaluation, index=index)
        with ExitStack() as on_failure, failures.exits_as_errors():
            on_failure.callback(failures.close, env)
            require_spaces(env.observation_space, env.action_space)
            if prepare is not None:
                prepare(env)
            if evaluation:
                hooks.set_evaluation(env, index, num_envs)
            wrap = SubEnv if evaluation else RestorableSubEnv
            wrapped = wrap(StepLimit(env, max_steps) if evaluation else env, index, layout, actions)
            on_failure.pop_all()
        return wrapped

    def make_copies(indices: range) -> InProcessEnvs:
        return InProcessEnvs([partial(make_copy, index) for index in indices], factory.in_use)

    if factory.is_batched(num_envs, evaluation):
        with failures.blamed_on_copies():
            envs = factory.vector(num_envs, training=not evaluation)
        require_spaces(envs.single_observation_space, envs.single_action_space)
        if evaluation:
            hooks.set_evaluation(envs, 0, 1)
        return BatchedEnvs(envs, layout, actions)
    if not subprocesses:
        return make_copies(range(num_envs))
    workers = num_envs if factory.one_per_process else worker_count(subprocesses, num_envs)
    return SubprocessEnvs(make_copies, num_envs, workers, layout.space, stream=int(evaluation))


class StepLimit(gym.Wrapper):
    """Like TimeLimit, but `evaluation_limit` may change, and an episode that ends by itself at the limit is not cut."""

    def __init__(self, env: gym.Env, limit: int | None) -> None:
        super().__init__(env)
        self.evaluation_limit, self._steps = limit, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps == self.evaluation_limit and not (terminated or truncated):
            return obs, reward, False, True, {**info, CUT: True}
        return obs, reward, terminated, truncated, info
