"""Building copies of an environment as a vector."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lit_rl.envs import failures, hooks
from lit_rl.envs.episode_info import CUT
from lit_rl.envs.make import EnvFactory
from lit_rl.envs.vector.in_process import InProcessEnvs
from lit_rl.envs.vector.subprocesses import SubprocessEnvs
from lit_rl.envs.vector.worker import TemplateEnv
from lit_rl.utils.errors import ConfigError


def make_vector(
    factory: EnvFactory,
    template: TemplateEnv,
    num_envs: int,
    wrap: Callable[[gym.Env, int], gym.Env],
    subprocesses: bool,
    evaluation: bool,
    max_steps: int | None,
) -> VectorEnv:
    """Copies that reset within the step that ends an episode, so that every step is a real transition.

    Each single copy must have the spaces of `template`. `wrap` makes it a `SubEnv`, given its index.
    """
    if not subprocesses and max_steps is None and (make := factory.native_vector_class()):
        with failures.blamed_on_copies():
            envs = make(num_envs=num_envs)
        if not type(envs).__module__.startswith("lit_rl."):  # Our own never exit, and this would slow them down.
            for name in ("reset", "step"):
                setattr(envs, name, failures.exits_as_errors()(getattr(envs, name)))
        if evaluation:
            hooks.set_evaluation(envs, 0, 1)
        return envs

    def make_copy(index: int) -> gym.Env:
        with failures.blamed_on_copies():
            env = factory(training=not evaluation, index=index)
        with ExitStack() as on_failure, failures.exits_as_errors():
            on_failure.callback(failures.close, env)
            for name in ("observation_space", "action_space"):
                if (own := getattr(env, name)) != (first := getattr(template, name)):
                    raise ConfigError(f"All copies of the environment need one {name}, but have {first} and {own}.")
            if evaluation:
                hooks.set_evaluation(env, index, num_envs)
            wrapped = wrap(StepLimit(env, max_steps) if evaluation else env, index)
            on_failure.pop_all()
        return wrapped

    if subprocesses:
        return SubprocessEnvs(make_copy, num_envs, template, stream=int(evaluation))
    return InProcessEnvs([partial(make_copy, index) for index in range(num_envs)], factory.in_use)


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
