"""The LightningModule under every algorithm. It keeps the library's work out of the hooks, which are the user's."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer

from lit_rl.core.trainer.adapting import adapt
from lit_rl.graph.moving import Movable
from lit_rl.utils.redaction import hide, hide_secrets
from lit_rl.utils.specs import to_plain

if TYPE_CHECKING:
    from lit_rl.core.trainer.stage import StageCallback


class TrainerModule(Movable, LightningModule, ABC):
    """Adds a callback to the Trainer for as long as a stage runs, and adds its state to checkpoints."""

    _stage: "StageCallback | None" = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Callbacks miss weights-only checkpoints and `load_from_checkpoint`, so these two hooks are wrapped."""
        super().__init_subclass__(**kwargs)
        for hook, first in (("on_save_checkpoint", "_save_state"), ("on_load_checkpoint", "_load_state")):
            setattr(cls, hook, _preceded(getattr(cls, hook), hook, first))

    @abstractmethod
    def _save_state(self, checkpoint: dict[str, Any]) -> None: ...

    @abstractmethod
    def _load_state(self, checkpoint: dict[str, Any]) -> None: ...

    @abstractmethod
    def _stage_callback(self, trainer: Trainer) -> "StageCallback": ...

    @property
    def has_trainer(self) -> bool:
        return self._trainer is not None

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """Lightning reads its limits, and starts its loggers, before it calls any hook."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            adapt(trainer)
            if trainer.state.status == "running" and trainer.lightning_module is self:
                if self._stage is not None:  # left by a stage whose failure never reached it
                    self._stage.release()
                self._stage_callback(trainer).install()

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning's, on the `env_steps` axis. In `on_episode_end`, values are averaged into the next row."""
        if self._stage is not None and self._stage.episode_metrics is not None:
            self._stage.episode_metrics[name] = float(value)
        else:  # Lightning cannot tell the size of a batch that it does not hand over itself, so each counts the same.
            kwargs["batch_size"] = kwargs.get("batch_size") or 1
            super().log(name, value, *args, **kwargs)

    def store_setting(self, name: str, value: Any) -> None:
        """Record a setting as if the constructor had been given it."""
        self._set_hparams({name: value})
        vars(self)["_hparams_initial"][name] = self.hparams[name]

    def is_setting(self, name: str) -> bool:
        return name in vars(self).get("_hparams", ())

    def _set_hparams(self, hp: Any) -> None:
        """Store plain values, which `weights_only` loading accepts, before Lightning tries to copy a live object."""
        private = hide_secrets(to_plain(self._to_hparams_dict(hp)))
        self.private_settings = getattr(self, "private_settings", {}) | private  # for the run folder's config alone
        super()._set_hparams(hide(private))


def _preceded(method: Callable[..., None], hook: str, first: str) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapper(self: TrainerModule, checkpoint: dict[str, Any]) -> None:
        if getattr(type(self), hook) is wrapper:  # and not when an override calls `super()`
            getattr(self, first)(checkpoint)
        method(self, checkpoint)

    return wrapper
