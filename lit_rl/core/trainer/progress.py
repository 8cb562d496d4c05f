"""A progress bar in environment steps."""

import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities.imports import _RICH_AVAILABLE
from tqdm.auto import tqdm

from lit_rl.core.trainer.reporting import ON_PROGRESS_BAR, format_return

FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]{postfix}"


def replace_default_bar(trainer: Any) -> None:
    """Lightning's own bar would count batches towards no known total."""
    default = RichProgressBar if _RICH_AVAILABLE else TQDMProgressBar
    trainer.callbacks = [
        EnvStepProgressBar() if type(each) is default and vars(each) == vars(default()) else each
        for each in trainer.callbacks
    ]


class EnvStepProgressBar(ProgressBar):
    """Shows steps, time left, speed, the mean of the last 100 training returns, and the latest evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    @property
    def is_enabled(self) -> bool:
        return self._enabled

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = tqdm(
            desc=type(module).__name__,
            initial=module.env_steps,
            total=max(module.total_steps, module.env_steps),
            unit=" steps",
            unit_scale=True,
            bar_format=FORMAT,
            dynamic_ncols=True,
            smoothing=0.05,
            miniters=1,
            mininterval=0.2 if sys.stderr.isatty() else 30,  # A log file keeps every redraw.
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._show(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._close(module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._close(module)

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)

    def _show(self, module: Any) -> None:
        returns = {"return": module.reporter.episodes.return_mean, "eval": module.reporter.latest.get("eval/return")}
        logged = self.trainer.progress_bar_metrics
        returns |= {name: value for name, value in logged.items() if name not in ON_PROGRESS_BAR}
        postfix = ", ".join(f"{name} {format_return(value)}" for name, value in returns.items() if value is not None)
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(min(module.env_steps, self._bar.total) - self._bar.n)

    def _close(self, module: Any) -> None:
        if self._bar is not None:
            self._show(module)
            self._bar.close()
            self._bar = None
