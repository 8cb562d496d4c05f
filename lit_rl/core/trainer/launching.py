"""The launcher through which a strategy starts its own processes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.strategies.launchers.launcher import _Launcher


class FitLauncher(_Launcher):
    """Hands a fit to the strategy's `launch_fit`. The other stages run in the calling process alone."""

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
