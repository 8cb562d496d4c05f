"""The one rule for changing a setting: the change takes effect, or it is refused.

`LIVE` settings can change at any time, `RESUMABLE` ones when a checkpoint is loaded into a new model, and all other
settings of lit_rl's own classes never. Those that a user's subclass adds are the user's to change.
"""

import copy
import inspect
import json
import traceback
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from lit_rl.core.update.optimizers import LearningRates
from lit_rl.functional.schedules import LR_SCHEDULES
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, restore
from lit_rl.utils.specs import UNSAVED, to_plain

Check = Callable[[str, Any], Any]


def _each(check: Check, names: str, optional: str = "") -> dict[str, Check]:
    return dict.fromkeys(names.split(), check) | dict.fromkeys(optional.split(), partial(checks.optional, check))


# Each is kept in the attribute of its name, and is read from there when it is used. The values are their checks.
LIVE: dict[str, Check] = {
    **_each(checks.count, "total_steps eval_interval log_interval target_update_interval"),
    **_each(checks.count, "batch_size buffer_size n_steps n_epochs train_freq gradient_steps n_sampled_goal"),
    **_each(checks.fraction, "gamma gae_lambda noise_decay_fraction demonstration_share"),
    **_each(checks.fraction, "exploration_initial_eps exploration_final_eps exploration_fraction"),
    **_each(checks.rate, "tau"),
    **_each(checks.switch, "normalize_advantage"),
    **_each(checks.finite, "target_entropy", optional="stop_at_return"),
    **_each(checks.positive, "learning_rate", optional="critic_learning_rate baseline_learning_rate"),
    **_each(checks.positive, "clip_range", optional="clip_range_vf target_kl"),
    **_each(checks.positive, "", optional="clip_rewards max_grad_norm max_grad_value"),
    **_each(checks.non_negative, "ent_coef vf_coef barrier_coef", optional="ent_coef_final clip_range_final"),
    **_each(checks.non_negative, "target_policy_noise target_noise_clip alpha"),
    "lr_schedule": partial(checks.one_of, options=LR_SCHEDULES),
}
RESUMABLE = set(
    "env env_kwargs wrappers vectorize subprocesses self_play compile optimizer "
    "eval_env eval_env_kwargs eval_wrappers test_env_kwargs eval_episodes test_episodes eval_num_envs eval_max_steps "
    "learning_starts prioritized_replay priority_alpha priority_beta loss double policy_delay "
    "exploration_persistence cut_returns goal_selection_strategy demonstrations "
    "noise noise_scale noise_final_scale ou_theta ou_dt episodes_per_update bptt_steps sequence_length".split()
)
# These say what task is played, and so what a return means.
TASK = ("env", "env_kwargs", "wrappers")
# These do not change what weights mean, so only a resume needs them to stay.
ONLY_AT_START = {"init_from", "log_std_init", "ent_coef_init", "num_envs", "clone_coef", "offline", "held_out"}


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
        replaced: The values, doubtful ones included, with which the model was built, for settings that have changed.
        pending: Whether the model has yet to apply a change.
        learning_rates: The optimizers' rates, which callbacks may also change directly.
    """

    def __init__(self, module: Any) -> None:
        self.module, self._known, self.pending = module, copy.deepcopy(dict(module.hparams)), False
        self.replaced: dict[str, Any] = {}
        self.learning_rates = LearningRates()

    def record(self, name: str, value: Any) -> Any:
        """Check a new value of the attribute that has a setting's name, and give it in its proper type."""
        module = self.module
        if name in built_in(module.__class__):
            value = _checked_change(module, name, value)
        elif not self._holds_setting(name):
            return value
        self._store(name, value)
        return value

    def assign(self, name: str, value: Any) -> None:
        """Change a setting, and the attribute that holds it, if one does."""
        if name in built_in(self.module.__class__) or self._holds_setting(name):
            setattr(self.module, name, value)
        else:
            self._store(name, value)

    def apply(self) -> None:
        """Have the model apply whatever has changed since the last call."""
        module = self.module
        if (hparams := module.hparams) != self._known:
            for name, value in list(hparams.items()):
                if (known := self._known.setdefault(name, copy.deepcopy(value))) != value:
                    hparams[name] = copy.deepcopy(known)  # in case the change is refused
                    self.assign(name, value)
        if self.pending:
            module.apply_settings()
            self.pending = False

    def _holds_setting(self, name: str) -> bool:
        """Whether a subclass keeps its own setting in the attribute of that name, and not something made from it."""
        plain = to_plain(getattr(self.module, name, self))
        return UNSAVED not in str(plain) and plain == self.module.private_settings.get(name)

    def _store(self, name: str, value: Any) -> None:
        self.replaced.setdefault(name, restore(self._known.get(name), self.module.private_settings.get(name)))
        self.module.store_setting(name, value)
        self._known[name], self.pending = copy.deepcopy(self.module.hparams[name]), True


def require_offline(module: Any, unused: tuple[str, ...]) -> None:
    """Refuse the settings that would have no effect on a model that steps no environment."""
    if module.demonstrations is None:
        raise ConfigError("With no environment steps, a model needs demonstrations to learn from.")
    require_defaults(module, (*unused, "num_envs", "stop_at_return", "self_play"), "where no environment is stepped")


def require_defaults(module: Any, names: tuple[str, ...], where: str) -> None:
    """Refuse those of the settings that the model has, if they were given although they would have no effect."""
    for name, default in built_in(module.__class__).items():
        if name in names and module.hparams.get(name, default) != default:
            raise ConfigError(f"{name} has no effect {where}, so leave it at its default.")


def is_being_built(module: object) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    return any(frame.f_locals.get(name) is module for frame in frames for name in frame.f_code.co_varnames[:1])


def _checked_change(module: object, name: str, value: Any) -> Any:
    if name in LIVE and not (name == "n_steps" and getattr(module, name) is None):  # None stands for `episode`.
        return LIVE[name](name, value)
    fix = "Build a new model with it" + (", and resume that from a checkpoint" if name in RESUMABLE else "")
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
