"""Public names for the private ones through which a strategy starts its own processes."""

from abc import abstractmethod
from typing import Any

from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher

Launcher = _Launcher


class LaunchedStrategy(ParallelStrategy):
    @abstractmethod
    def make_launcher(self) -> Launcher: ...

    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()


def checkpoint_to_fit_from(trainer: Any, ckpt_path: Any) -> Any:
    """The file that a name such as "last" or "best" stands for."""
    return trainer._checkpoint_connector._select_ckpt_path(trainer.state.fn, ckpt_path, True, True)
