"""Evaluating a policy, or any function of an observation, from Python."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.core.evaluation import Evaluator
from lit_rl.core.module import RLModule
from lit_rl.deploy.policy import Policy
from lit_rl.envs import probe
from lit_rl.envs.actions import first_of_batch
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.compound_actions import CompoundActions
from lit_rl.envs.spaces.nesting import nest
from lit_rl.envs.spaces.observations import Arrays, ObservationLayout
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import Stream, globals_kept, seed_for
from lit_rl.utils.specs import ClassSpec


def evaluate(
    policy: Callable[..., Any],
    env: EnvSpec | gym.Env,
    episodes: int = 100,
    *,
    seed: int = 0,
    num_envs: int = 1,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[ClassSpec] = (),
    eval_max_steps: int | None = None,
) -> dict[str, float]:
    """Play episodes, and return the statistics that `lit-rl evaluate --json` prints.

    Args:
        policy: A `Policy`, a model, or any function from an observation to an action. A second argument gets the action
            mask, if there is one. A `reset` method is called before each episode.
        env: An id, a function that returns an environment, or an environment, which is left open.
        seed: Picks the episodes, together with `num_envs`. They are the same for every policy.
        num_envs: How many copies share the episodes. The command and `trainer.test` use the run's `eval_num_envs`.
        eval_max_steps: Where an episode is cut. By default as in the run's evaluations.
    """
    episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, minimum=0)
    with closing(evaluator_for(policy, env, num_envs, env_kwargs, wrappers, eval_max_steps)) as envs:
        return envs.play(episodes, seed_for(seed, Stream.TEST_ENVS)).summary()


def evaluator_for(
    policy: Callable[..., Any],
    env: EnvSpec | gym.Env,
    num_envs: int,
    env_kwargs: dict[str, Any] | None,
    wrappers: Sequence[ClassSpec],
    eval_max_steps: int | None,
) -> Evaluator:
    """What plays a policy or a function in an environment. Its steps hold actions in the environment's own form."""
    policy = Policy(policy) if isinstance(policy, RLModule) else policy
    if not callable(policy):
        raise ConfigError(f"policy must be a Policy or a function, not {policy!r:.80}. For a run, use load_policy.")
    if isinstance(env, gym.Env) and (env_kwargs or num_envs != 1):
        raise ConfigError("env_kwargs and num_envs need an id or a function as env, not an existing environment.")
    spec = (lambda: _LeftOpen(env)) if isinstance(env, gym.Env) else env
    if eval_max_steps is None and isinstance(policy, Policy):
        eval_max_steps = policy._module.eval_max_steps
    with globals_kept():
        settings: dict[str, Any] = {"env_kwargs": env_kwargs, "wrappers": wrappers, "eval_max_steps": eval_max_steps}
        if isinstance(policy, Policy) and isinstance(env, str):  # An id's two forms may differ.
            settings["vectorize"] = policy._module.hparams["vectorize"]
        player = _Player(spec, eval_num_envs=checks.count("num_envs", num_envs), **settings)
    player.set_policy(policy)
    return player.test_envs


class _LeftOpen(gym.Wrapper):
    def close(self) -> None:
        pass


class _EnvActions(CompoundActions):
    """Actions that are already in the environment's own form."""

    def valid(self, actions: np.ndarray) -> bool:
        return True

    def to_env(self, actions: np.ndarray) -> Any:
        return actions


class _Player(RLModule):
    """A module without networks, through which a function gets the environments, checks and seeds of a test."""

    action_kinds = (_EnvActions,)
    memory_size = 1  # The collector zeroes it when an episode ends, which tells `greedy` to reset the policy.
    act = explore = update_steps = make_dataset = None  # type: ignore[assignment]

    def set_policy(self, policy: Any) -> None:
        if isinstance(policy, Policy):
            trained = policy._module
            if trained.make_env.ignores_mask_method and self.make_env.asks_for_masks:
                self.make_env.ignores_mask_method, self.layout.mask_size = True, 0
            probe.require_same(trained.layout, trained.actions, self.layout, self.actions)
            self.reporter.episodes.longest = trained.reporter.episodes.longest
        duplicate: Any = copy.copy if isinstance(policy, Policy) else copy.deepcopy
        self.policies = [policy, *[duplicate(policy) for _ in range(self.eval_num_envs - 1)]]
        self.mask_parameter = _mask_parameter(policy) if self.layout.mask_size else None
        self.to_reset = [[each] if hasattr(each, "reset") else _policies_in(each) for each in self.policies]
        if len(self.policies) > 1 and not hasattr(policy, "reset") and self.to_reset[0]:
            raise ConfigError("A function that calls a Policy plays one episode at a time, so leave num_envs at 1.")
        self.action_layout = ObservationLayout(self.action_space)

    def greedy(self, obs: Arrays, memory: Any = None) -> Any:
        actions, leaves = [], obs[: len(self.layout.parts)]
        for index, policy in enumerate(self.policies[: len(memory)]):
            for each in () if memory[index, 0] else self.to_reset[index]:
                each.reset()
            observation = nest(
                self.observation_space, [first_of_batch(leaf[index : index + 1].copy()) for leaf in leaves]
            )
            action = policy(observation, **{self.mask_parameter: obs[-1][index].copy()} if self.mask_parameter else {})
            try:
                actions.append(self.action_layout.conform(action))
            except ConfigError:
                raise ConfigError(f"The policy gave {action!r:.200}, which is not in {self.action_space}.") from None
        memory[:] = 1.0
        return nest(self.action_space, self.action_layout.stack(actions))


def _mask_parameter(function: Any) -> str | None:
    """An optional second argument may be something else, such as a threshold, so its name decides."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return next((each.name for each in named[1:2] if each.default is each.empty or "mask" in each.name), None)


def _policies_in(function: Any) -> list[Policy]:
    """The policies that a partial or a function refers to, which must be reset as episodes start."""
    used = [getattr(function, "func", None)]
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        used += [*variables.nonlocals.values(), *variables.globals.values()]
    return [each for each in used if isinstance(each, Policy)]
