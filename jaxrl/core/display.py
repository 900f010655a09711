"""HTML for notebooks and reports. Every text is escaped here."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

MOST_ROWS = 200
MOST_DRAWN = 40 * 40


def text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return "-" if math.isnan(value) else f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int | np.integer) else str(value)


def _row(tag: str, cells: Iterable[Any]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(text(cell))}</{tag}>' for cell in cells)}</tr>"


def table(columns: Mapping[str, Sequence[Any]], captions: Sequence[str] = ()) -> str:
    count = len(next(iter(columns.values())))
    rows = zip(*(values[:MOST_ROWS] for values in columns.values()), strict=True)
    notes = [f"... and {count - MOST_ROWS:,} more rows."] * (count > MOST_ROWS) + list(captions)
    body = _row("th", columns) + "".join(_row("td", row) for row in rows)
    return f"<table>{body}</table>" + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def grid(cells: Mapping[tuple[int, int], str]) -> str:
    """Texts by (column, row), from (1, 1) at the bottom left. The other cells are walls."""
    width, height = np.max(list(cells), axis=0)

    def cell(at: tuple[int, int]) -> str:
        style = "border: 1px solid #bbb; text-align: center; min-width: 2em; height: 2em" + (
            "" if at in cells else "; background: #777"
        )
        return f'<td style="{style}">{html.escape(cells.get(at, ""))}</td>'

    rows = ("".join(cell((column, row)) for column in range(1, width + 1)) for row in range(height, 0, -1))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
