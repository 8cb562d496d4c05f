"""Any Gymnasium `VectorEnv`, in the one form that the collector steps."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from lit_rl.envs import failures
from lit_rl.envs.actions import Actions
from lit_rl.envs.persistent_state import layers
from lit_rl.envs.spaces.masks import MASK, read_mask
from lit_rl.envs.spaces.nesting import nest, part_at, show
from lit_rl.envs.spaces.observations import ObservationLayout, assign, select
from lit_rl.envs.vector.arrays import device_of, on_device, rows_of, to_numpy
from lit_rl.utils.errors import ConfigError, log

# The key in `info` of the indices of the environments that ignored their actions. Such a step is shown as a whole
# episode of one step, with no reward, so that whatever starts afresh with an episode does so after it.
IDLE = "idle_envs"

Results = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


def declared_mode(envs: VectorEnv) -> AutoresetMode | None:
    """The attribute comes first, because some environments write their mode into metadata that all classes share."""
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


def with_method_masks(envs: VectorEnv, info: dict[str, Any]) -> dict[str, Any]:
    """`info`, with the result of the outermost `action_masks()` method if it has no mask of its own."""
    if not isinstance(info, dict):
        raise ConfigError(f"A vector environment's info must be one dict of batches, not a {type(info).__name__}.")
    methods = (each.action_masks for each in layers(envs) if callable(getattr(each, "action_masks", None)))
    return info if MASK in info or (ask := next(methods, None)) is None else info | {MASK: ask()}


class BatchedEnvs(VectorWrapper):
    """Gives NumPy arrays, and reports as if episodes were reset within the step that ends them.

    Attributes:
        idle: The environments whose next step will only reset them.
        may_idle: Whether a step can have idle environments.
    """

    def __init__(self, envs: VectorEnv, layout: ObservationLayout, actions: Actions) -> None:
        super().__init__(envs)
        self.layout, self.actions, self.count = layout, actions, envs.num_envs
        self._declared = declared_mode(envs)
        self.mode = self._declared or AutoresetMode.NEXT_STEP  # which is Gymnasium's default
        self.may_idle = self.mode is AutoresetMode.NEXT_STEP or getattr(envs.unwrapped, "may_idle", False)
        self.idle = np.zeros(0, np.int64)
        self._device: Any = None
        self._warned = False

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Of a list of seeds, the first is passed on, with room for the environment to add each copy's index."""
        with failures.exits_as_errors():
            obs, info = self.env.reset(seed=seed[0] % (2**31 - self.count), options=options)
        self._device, self.idle = device_of(obs), self.idle[:0]
        self._check_shapes(obs := to_numpy(obs))
        return obs, self._masks(with_method_masks(self.env, info))

    def step(self, actions: Any) -> Results:
        try:
            obs, reward, terminated, truncated, info = self.env.step(on_device(actions, self._device))
            results = self._column(reward, np.float64), self._column(terminated, bool), self._column(truncated, bool)
            info = with_method_masks(self.env, info) if self.layout.mask_size else info
            if self.mode is AutoresetMode.NEXT_STEP:
                return self._with_idle_steps(to_numpy(obs), *results, info)
            over = results[1] | results[2]
            if not over.any():
                return to_numpy(obs), *results, self._masks(info)
            if self.mode is AutoresetMode.DISABLED:
                obs, info = self._reset_ended(to_numpy(obs), over, to_numpy(info))
                return obs, *results, info
            return (obs := to_numpy(obs)), *results, self._same_step_info(obs, over, results[1], to_numpy(info))
        except SystemExit as stop:
            raise failures.exit_error(stop) from None

    def close(self, **kwargs: Any) -> None:
        failures.close(self.env)

    def _with_idle_steps(
        self, obs: Any, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: dict[str, Any]
    ) -> Results:
        idle, over, new = self.idle, terminated | truncated, self._masks(info)
        if self._declared is None and (reward[idle].any() or over[idle].any() or "final_obs" in info):
            raise ConfigError(
                "The vector environment does not say when it resets, and it is not at the next step, which is "
                'Gymnasium\'s default. Set its metadata["autoreset_mode"] to AutoresetMode.SAME_STEP or DISABLED.'
            )
        over[idle] = False
        self.idle = over.nonzero()[0]
        if len(idle) or len(self.idle):
            reward[idle], terminated[idle] = 0.0, True
            final_info = (to_numpy(info) if info and len(self.idle) else {}) | copy.deepcopy(new)
            if MASK in new:  # A finished episode may allow no action, but the step that resets it needs one.
                new[MASK][self.idle] = True
            new |= {IDLE: idle, "final_obs": obs, "_final_obs": over, "final_info": final_info}
        return obs, reward, terminated, truncated, new

    def _reset_ended(self, obs: Any, over: np.ndarray, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        layout, masks = self.layout, self._masks(info)
        final, final_info = layout.split(obs), copy.deepcopy(info | masks)  # The reset may overwrite their arrays.
        keeps_statistics = any(isinstance(each, RecordEpisodeStatistics) for each in layers(self.env))
        options = (_KeptOptions if keeps_statistics else dict)(reset_mask=over.copy())
        first, new_info = self.env.reset(options=options)
        first = layout.split(to_numpy(first))
        if not self._warned and not all(map(np.array_equal, select(first, ~over), select(final, ~over), strict=True)):
            self._warned = True
            log.warning('A reset changed the observations of copies outside options["reset_mask"]. Was it ignored?')
        assign(leaves := copy.deepcopy(final), over, select(first, over))
        if masks:
            masks[MASK][over] = self._masks(with_method_masks(self.env, new_info))[MASK][over]
        ending = {"final_obs": nest(layout.space, final), "_final_obs": over, "final_info": final_info}
        return nest(layout.space, leaves), masks | ending

    def _same_step_info(
        self, obs: Any, over: np.ndarray, terminated: np.ndarray, info: dict[str, Any]
    ) -> dict[str, Any]:
        final_obs: Any = info.get("final_obs", info.get("final_observation"))
        if final_obs is None and (over & ~terminated).any():
            raise ConfigError(
                "The vector environment cut an episode short and reset it in the same step, but gave no "
                'info["final_obs"]. Give it there, since the value of what was cut off is estimated from it.'
            )
        if isinstance(final_obs, list) or getattr(final_obs, "dtype", None) == np.dtype(object):
            final_obs = np.fromiter(map(to_numpy, final_obs), object, self.count)
        # Without a `final_info`, the step's own describes the episodes that ended.
        final = info["final_info"] if "final_info" in info else {k: v for k, v in info.items() if k != MASK}
        final = final | self._masks(final) if isinstance(final, dict) and MASK in final else final
        ending = {"final_obs": obs if final_obs is None else final_obs, "_final_obs": over, "final_info": final}
        return info | self._masks(info) | ending

    def _column(self, values: Any, dtype: type) -> np.ndarray:
        column: np.ndarray = np.array(to_numpy(values), dtype).ravel()
        if len(column) != self.count:
            raise ConfigError(
                f"A vector environment must give one reward, termination and truncation for each of its {self.count} "
                f"copies, but gave {values!r:.200}."
            )
        return column

    def _masks(self, info: dict[str, Any]) -> dict[str, Any]:
        """An `info` of just the masks, as a new [N, options] array. A copy that gives none allows everything."""
        size, given = self.layout.mask_size, to_numpy(info.get(MASK))
        if not size:
            if given is not None and self.actions.choices:
                raise ConfigError("The environment gives an action_mask only at times. Give one at every reset.")
            return {}
        masks = np.ones((self.count, size), bool)
        if given is not None:
            rows = np.flatnonzero(to_numpy(info.get(f"_{MASK}", masks[:, 0])))
            if type(given) is np.ndarray and given.shape == masks.shape:
                masks[rows] = given[rows]
            elif len(rows):
                masks[rows] = [read_mask(rows_of(given, row), self.actions) for row in rows]
        return {MASK: masks}

    def _check_shapes(self, obs: Any) -> None:
        for path, leaf in self.layout.parts:
            if (shape := np.shape(part_at(obs, path))) != (wanted := (self.count, *leaf.shape)):
                raise ConfigError(f"The batch of observations{show(path)} must have the shape {wanted}, not {shape}.")


class _KeptOptions(dict[str, Any]):
    """Gymnasium's vectors remove `reset_mask` as they read it. RecordEpisodeStatistics would then restart them all."""

    pop = dict.get
