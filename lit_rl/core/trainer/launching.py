"""The private names of Lightning through which a strategy starts its own processes."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher


class LaunchedStrategy(ParallelStrategy):
    """A strategy that starts other processes for a fit. The other stages run in the calling process alone."""

    @abstractmethod
    def check_devices(self) -> None:
        """Called as the Trainer is built."""

    @abstractmethod
    def launch_fit(self, trainer: Any, fit: Callable[[], None]) -> None:
        """Call `fit` in every process."""

    def _configure_launcher(self) -> None:
        self.check_devices()
        self._launcher = _FitLauncher()


class _FitLauncher(_Launcher):
    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit":
            return function(*args, **kwargs)
        *model_and_data, ckpt_path, weights_only = args
        # The other processes may lack the callbacks that know which files "last" and "best" stand for.
        ckpt_path = trainer._checkpoint_connector._select_ckpt_path(trainer.state.fn, ckpt_path, True, True)
        return trainer.strategy.launch_fit(trainer, partial(function, *model_and_data, ckpt_path, weights_only))

    def kill(self, signum: Any) -> None:
        """Lightning calls this on SIGTERM. The strategy stops its processes as the fit unwinds."""
