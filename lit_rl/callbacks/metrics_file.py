"""`metrics.csv`."""

import csv
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.files import replacing


class MetricsFile(Logger):
    """One row for each logged value of `env_steps`. Unlike Lightning's CSVLogger, it carries on in an existing file.

    Metrics that come without `env_steps`, as LearningRateMonitor's do, join the next row.

    Args:
        run_dir: The folder of `metrics.csv`.
        resume_at: The `env_steps` of the last row that a resumed run knows of. Later rows are dropped, because the run
            will write them again.
    """

    def __init__(self, run_dir: str | PathLike[str], resume_at: float | None = None) -> None:
        self.path, self.resume_at = Path(run_dir, "metrics.csv"), resume_at
        self._columns: list[str] = []
        self._pending: dict[str, float] = {}

    @property
    def name(self) -> str:
        return "lightning"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" not in metrics:
            self._pending |= metrics
            return
        row, self._pending = {**metrics, **self._pending}, {}
        if not row.keys() <= set(self._columns):
            self._rewrite(row)
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, new_row: Mapping[str, float]) -> None:
        """Write the file anew, under a header that also covers `new_row`."""
        rows = list(csv.DictReader(self.path.read_text("utf-8-sig").splitlines())) if self.path.exists() else []
        if self.resume_at is not None:
            rows, self.resume_at = [row for row in rows if float(row["env_steps"]) <= self.resume_at], None
        names = {*self._columns, *new_row, *(rows[0] if rows else ())}
        self._columns = ["env_steps", *sorted(names - {"env_steps"})]
        with replacing(self.path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
