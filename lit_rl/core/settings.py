"""The one rule for changing a setting: the change takes effect, or it is refused.

`LIVE` settings can change at any time, `RESUMABLE` ones when a checkpoint is loaded into a new model, and all other
settings of lit_rl's own classes never. Those that a user's subclass adds are the user's to change.
"""

import inspect
import json
import traceback
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide
from lit_rl.utils.specs import UNSAVED

Check = Callable[[str, Any], Any]


def _each(check: Check, names: str, optional: str = "") -> dict[str, Check]:
    return dict.fromkeys(names.split(), check) | dict.fromkeys(optional.split(), partial(checks.optional, check))


# Each is kept in the attribute of its name, and is read from there when it is used. The values are their checks.
LIVE: dict[str, Check] = {
    **_each(checks.count, "total_steps eval_interval log_interval target_update_interval"),
    **_each(checks.count, "batch_size buffer_size n_steps n_epochs train_freq gradient_steps"),
    **_each(checks.fraction, "gamma gae_lambda noise_decay_fraction"),
    **_each(checks.fraction, "exploration_initial_eps exploration_final_eps exploration_fraction"),
    **_each(checks.rate, "tau"),
    **_each(checks.switch, "normalize_advantage"),
    **_each(checks.finite, "target_entropy", optional="stop_at_return"),
    **_each(checks.positive, "learning_rate", optional="critic_learning_rate baseline_learning_rate"),
    **_each(checks.positive, "clip_range", optional="clip_range_vf target_kl"),
    **_each(checks.positive, "", optional="clip_rewards max_grad_norm max_grad_value"),
    **_each(checks.non_negative, "ent_coef vf_coef barrier_coef", optional="ent_coef_final clip_range_final"),
    **_each(checks.non_negative, "target_policy_noise target_noise_clip"),
    "lr_schedule": partial(checks.one_of, options=LR_SCHEDULES),
}
RESUMABLE = set(
    "env env_kwargs wrappers subprocesses compile optimizer normalize_rewards "
    "eval_env eval_env_kwargs eval_wrappers test_env_kwargs eval_episodes test_episodes eval_num_envs eval_max_steps "
    "learning_starts prioritized_replay priority_alpha priority_beta loss double policy_delay "
    "noise noise_scale noise_final_scale ou_theta ou_dt episodes_per_update bptt_steps sequence_length".split()
)
# These do not change what weights mean, so only a resume needs them to stay.
ONLY_AT_START = {"init_from", "log_std_init", "ent_coef_init", "num_envs"}


@cache
def built_in(algorithm: type) -> dict[str, Any]:
    """The defaults of the settings that lit_rl's own classes give an algorithm."""
    classes = [cls for cls in reversed(algorithm.__mro__) if cls.__module__.startswith("lit_rl.")]
    return {name: each.default for cls in classes for name, each in inspect.signature(cls).parameters.items()}


def fixed(algorithm: type) -> set[str]:
    return built_in(algorithm).keys() - LIVE.keys() - RESUMABLE


class Changes:
    """Tracks changes to a model's settings, made through its attributes or its `hparams`.

    Attributes:
        replaced: The settings that have changed since the model was built, as they were then.
        pending: Whether the model has yet to take up a change.
    """

    def __init__(self, module: Any) -> None:
        self.module, self._known, self.pending = module, dict(module.hparams), False
        self.replaced: dict[str, Any] = {}

    def record(self, name: str, value: Any) -> Any:
        """Check a new value, and give it in its proper type."""
        value = _checked_change(self.module, name, value)
        self.replaced.setdefault(name, self._known[name])
        self.module.store_setting(name, value)
        self._known[name], self.pending = self.module.hparams[name], True
        return value

    def heed(self) -> None:
        """Have the model take up whatever has changed since the last call."""
        hparams = self.module.hparams
        if hparams != self._known:
            for name, value in list(hparams.items()):
                if self._known.setdefault(name, value) != value:
                    hparams[name] = self._known[name]  # in case it is refused
                    setattr(self.module, name, value)
        if self.pending:
            self.module.take_up_settings()
            self.pending = False


def is_being_built(module: object) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    return any(frame.f_locals.get("self") is module for frame in frames)


def _checked_change(module: object, name: str, value: Any) -> Any:
    own = name not in built_in(type(module))  # type: ignore[arg-type]
    if own and hasattr(module, name):
        return value
    if not own and name in LIVE and not (name == "n_steps" and getattr(module, name) is None):  # None is `episode`.
        return LIVE[name](name, value)
    fix = "Build a new model with it" + (", and resume that from a checkpoint" if own or name in RESUMABLE else "")
    raise ConfigError(f"{name} cannot be changed on an existing model. {fix}.")


def require_same(algorithm: type, saved: Mapping[str, Any], present: Mapping[str, Any], resuming: bool) -> None:
    """Refuse to load weights under settings that give them another meaning, or that would come too late to count."""
    compared = fixed(algorithm) - (set() if resuming else ONLY_AT_START)
    for name in sorted(compared & saved.keys() & present.keys()):
        was, now = (_comparable(name, each[name]) for each in (saved, present))
        if was != now and UNSAVED not in f"{was}{now}" and not (name == "init_from" and present[name] is None):
            why = "counts only when a run starts" if name in ONLY_AT_START else "gives the weights their meaning"
            raise ConfigError(
                f"The checkpoint has {name} {saved[name]}, not {present[name]}. That setting {why}, so keep it."
            )


def _comparable(name: str, value: Any) -> Any:
    """One spelling for all. An encoder goes by its name and arguments, wherever it is imported from."""
    if name == "encoder" and value is not None:
        spec: Any = {"class_path": value} if isinstance(value, str) else dict(value)
        kind = str(spec.pop("class_path", "")).rpartition(".")[2]
        value = kind.lower().removesuffix("encoder"), (spec.pop("init_args", None) or {}) | spec
    return json.loads(json.dumps(hide({name: value}), default=str, skipkeys=True))
