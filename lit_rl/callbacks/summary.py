"""`summary.json`."""

import json
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_rl.core.module import RLModule
from lit_rl.utils.errors import SaveError
from lit_rl.utils.files import replacing

SUMMARY = "summary.json"


def summarize(module: RLModule) -> dict[str, Any]:
    reporter = module.reporter
    return {
        "env_steps": module.env_steps,
        "episodes": reporter.episodes.count,
        "updates": module.updates,
        "seconds": round(reporter.seconds, 3),
        "return_mean": reporter.episodes.return_mean,
        "best_eval_return": reporter.best and reporter.best.score,
        "last_eval_return": reporter.latest.get("eval/return"),
    }


def read_summary(run: Path) -> dict[str, Any]:
    """A run folder's totals, which are empty until it has ended once."""
    return json.loads((run / SUMMARY).read_text()) if (run / SUMMARY).is_file() else {}


class RunSummary(Callback):
    """Writes a run's totals when it ends, however it ends."""

    worker_zero_only = True

    def __init__(self, run_dir: str | PathLike[str]) -> None:
        self.path = Path(run_dir, SUMMARY).absolute()  # An environment may change the working folder.
        self._training = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._training = trainer.is_global_zero

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        training, self._training = self._training, False
        if training:
            with replacing(self.path) as path:
                path.write_text(json.dumps(summarize(module), indent=2) + "\n")

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        with suppress(SaveError):  # or it would hide the first error
            self.on_train_end(trainer, module)
