"""The LightningModule under every algorithm. A subclass can override any hook without calling `super()`."""

import functools
from abc import ABC
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule

from lit_rl.core import settings
from lit_rl.core.saving import compatibility, private_config, state
from lit_rl.core.saving.checkpoint import KEY, read
from lit_rl.core.trainer.adapting import adapt
from lit_rl.core.trainer.fit import FitCallback
from lit_rl.core.trainer.loop import is_fitting
from lit_rl.core.trainer.stage import StageCallback
from lit_rl.graph.moving import Movable
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, hide_secrets, reveal
from lit_rl.utils.specs import to_plain


class TrainerModule(Movable, LightningModule, ABC):
    """Adds a callback to the Trainer for as long as a stage runs, and adds its state to checkpoints.

    Attributes:
        private_settings: The settings with their doubtful values, for which `hparams` has placeholders.
    """

    _stage: StageCallback | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Callbacks miss weights-only checkpoints and `load_from_checkpoint`, so these two hooks are wrapped."""
        super().__init_subclass__(**kwargs)
        for hook, first in (("on_save_checkpoint", state.save), ("on_load_checkpoint", state.load)):
            setattr(cls, hook, _preceded(getattr(cls, hook), hook, first))

    @property
    def has_trainer(self) -> bool:
        return self._trainer is not None

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self: Any, trainer: Any) -> None:
        """Adapt the Trainer here, because Lightning reads its limits and starts its loggers before any hook runs."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            adapt(trainer)
            if trainer.state.status == "running" and trainer.lightning_module is self:
                if self._stage is not None:  # An earlier stage failed without calling its callback.
                    self._stage.release()
                (FitCallback if is_fitting(self) else StageCallback)(trainer, self).install()

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Log a value against `env_steps`. In `on_episode_end`, values are averaged into the next row."""
        if self._stage is not None and self._stage.episode_metrics is not None:
            if (
                args
                or kwargs.get("prog_bar")
                or kwargs.get("logger") is False
                or kwargs.get("reduce_fx", "mean") != "mean"
            ):
                raise ConfigError("In on_episode_end, log takes only a name and a value, of which it logs the mean.")
            self._stage.episode_metrics[name] = float(value)
        else:  # Lightning cannot infer the size of batches that it does not fetch, so all weigh the same.
            kwargs["batch_size"] = kwargs.get("batch_size") or 1
            super().log(name, value, *args, **kwargs)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Also checks the file for damage, and fills in withheld settings, so a subclass never gets a placeholder."""
        is_file = isinstance(checkpoint_path, str | PathLike) and Path(checkpoint_path).is_file()
        saved = read(Path(checkpoint_path)) if is_file else {"hyper_parameters": {}}
        hidden = saved["hyper_parameters"]
        found = {name: value for name, value in private_config.complete(hidden, saved).items() if value != hidden[name]}
        found |= saved.get(KEY, {}).get("migrated_settings", {})  # Lightning reads the file unmigrated.
        kwargs = found | kwargs | cls.expand_own_settings(hidden | found | kwargs)
        module: Any = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        if is_file:  # The hook was not told where the file is, so it could not find the doubtful values.
            compatibility.require_same_settings(module, saved)
        for name in module.private_settings.keys() - settings.built_in(cls).keys() - kwargs.keys():
            if not is_file and "${LIT_RL_" in str(module.private_settings[name]):
                raise ConfigError(
                    f"The checkpoint withholds {name}, which may be a secret. Pass {name} when you load it."
                )
        return module

    @classmethod
    def expand_own_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A subclass's own settings that hold a `${LIT_RL_...}`, expanded. Built-in ones are expanded on use."""
        own = {name: value for name, value in given.items() if name not in settings.built_in(cls)}
        return {name: value for name, value in reveal(own).items() if value is not own[name]}

    def store_setting(self, name: str, value: Any) -> None:
        """Record a changed setting, for checkpoints and loggers."""
        self._set_hparams({name: value})
        vars(self)["_hparams_initial"][name] = self.hparams[name]

    def is_setting(self, name: str) -> bool:
        return name in vars(self).get("_hparams", ())

    def _set_hparams(self, hp: Any) -> None:
        """Store plain values, which `weights_only` loading accepts, before Lightning tries to copy a live object."""
        given = to_plain(self._to_hparams_dict(hp))
        self.private_settings: dict[str, Any] = getattr(self, "private_settings", {}) | given
        if hide(given) is not given:  # All settings are hidden together, so that no two values share a placeholder.
            self.private_settings = hide_secrets(self.private_settings)
            given = {name: value for name, value in hide(self.private_settings).items() if name in given}
        super()._set_hparams(given)

    def remove_ignored_hparams(self, ignore_list: list[str]) -> None:
        super().remove_ignored_hparams(ignore_list)
        for name in ignore_list:
            self.private_settings.pop(name, None)


def _preceded(method: Callable[..., None], hook: str, first: Callable[..., None]) -> Callable[..., None]:
    """Wrap a checkpoint hook so that `first` runs before it."""

    @functools.wraps(method)
    def wrapper(self: TrainerModule, checkpoint: dict[str, Any]) -> None:
        if getattr(type(self), hook) is wrapper:  # Only once, even if an override calls `super()`.
            first(self, checkpoint)
        method(self, checkpoint)

    return wrapper
