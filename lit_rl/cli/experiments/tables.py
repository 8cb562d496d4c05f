"""Writes rows of values as a table, in which text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from lit_rl.utils.files import spreadsheet_text


def as_text(rows: Sequence[Sequence[str]], left: int) -> str:
    """Aligned columns, of which the first `left` are flush left."""
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [[f"{cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row)] for row in rows]
    return "\n".join("  ".join(row).rstrip() for row in cells)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def as_markdown(rows: Sequence[Sequence[str]], left: int) -> str:
    head, *body = [list(map(markdown_text, row)) for row in rows]
    rule = ["---" if at < left else "---:" for at in range(len(head))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def as_csv(rows: Sequence[Sequence[Any]]) -> str:
    stream = io.StringIO()
    cells = [[spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    csv.writer(stream, lineterminator="\n").writerows(cells)
    return stream.getvalue().removesuffix("\n")
