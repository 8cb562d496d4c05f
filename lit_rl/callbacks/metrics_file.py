"""`metrics.csv`."""

import csv
import io
import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.utils.errors import ConfigError
from lit_rl.utils.files import replacing, spreadsheet_text, writing

METRICS = "metrics.csv"


def read_metrics(path: Path) -> list[dict[str, Any]]:
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        rows = [row for row in csv.DictReader(io.StringIO(text)) if any(row.values())]
        if rows and not text.endswith("\n") and None in rows[-1].values():
            rows.pop()  # cut off by a crash or a full disk
        if all(None not in row and float(row["env_steps"]) >= 0 for row in rows):
            return rows
    except KeyError, TypeError, ValueError, csv.Error:
        pass
    raise ConfigError(
        f"{path} must be comma-separated UTF-8, with a header and a number under env_steps in each row. "
        "Save it so, or move it away."
    )


class MetricsFile(Logger):
    """One row for each logged value of `env_steps`. Unlike Lightning's CSVLogger, it carries on in an existing file.

    Metrics that come without `env_steps`, as LearningRateMonitor's do, join the next row, or else the last.
    """

    name, version = "lightning", ""

    def __init__(self, run_dir: str | PathLike[str]) -> None:
        self.path = Path(run_dir, METRICS).absolute()
        self._last_row: dict[str, Any] = {}  # if this object appended it
        self._last_offset, self._last_steps = 0, math.inf  # Of a file that it has not read, any row may be there.
        self._columns: list[str] = []
        self._pending: dict[str, float] = {}

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        metrics = {spreadsheet_text(name): value for name, value in metrics.items()}
        if "env_steps" not in metrics:
            self._pending |= metrics
            return
        row, self._pending = {**self._pending, **metrics}, {}
        steps, same_line = row["env_steps"], row["env_steps"] == self._last_row.get("env_steps")
        if row.keys() <= set(self._columns) and (steps > self._last_steps or same_line) and self.path.exists():
            with writing(self.path), self.path.open("r+", newline="", encoding="utf-8") as file:
                self._last_offset = file.seek(self._last_offset) if same_line else file.seek(0, io.SEEK_END)
                self._last_row, self._last_steps = self._last_row | row if same_line else row, steps
                csv.DictWriter(file, self._columns).writerow(self._last_row)
                file.truncate()
        else:
            rows = read_metrics(self.path)
            if same := [each for each in rows if float(each["env_steps"]) == steps]:
                same[-1].update(row)
            self._rewrite(rows if same else sorted([*rows, row], key=lambda each: float(each["env_steps"])))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if status == "success" and self._pending and (rows := read_metrics(self.path)):
            self._rewrite([*rows[:-1], rows[-1] | self._pending])
            self._pending = {}

    @rank_zero_only
    def forget_after(self, env_steps: float) -> None:
        """Drop the rows that a resumed run does not know of, because it will write them again."""
        rows = read_metrics(self.path)
        if len(kept := [row for row in rows if float(row["env_steps"]) <= env_steps]) < len(rows):
            self._rewrite(kept)

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        names = {*self._columns, *(name for row in rows for name in row)}
        self._columns = ["env_steps", *sorted(names - {"env_steps"})]
        self._last_row, self._last_steps = {}, float(rows[-1]["env_steps"]) if rows else -1.0
        with replacing(self.path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
