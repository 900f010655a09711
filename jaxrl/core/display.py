"""HTML for notebooks and reports. Every text is escaped here."""

import dataclasses
import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

MAX_ROWS = 200
# The most cells of a grid that is drawn.
MAX_DRAWN = 40 * 40


def text(value: object) -> str:
    """A value as a table's cell shows it."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return "-" if math.isnan(value) else f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int | np.integer) else str(value)


def counted(count: int, noun: str) -> str:
    """As in "1 run" and "1,000 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _row(tag: str, cells: Iterable[Any]) -> str:
    content = "".join(f"<{tag}>{html.escape(text(cell))}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def table(columns: Mapping[str, Sequence[Any]], captions: Sequence[str] = ()) -> str:
    """The first `MAX_ROWS` rows, with a paragraph under them for each caption."""
    count = len(next(iter(columns.values())))
    rows = zip(*(values[:MAX_ROWS] for values in columns.values()), strict=True)
    notes = list(captions)
    if count > MAX_ROWS:
        notes.insert(0, f"... and {count - MAX_ROWS:,} more rows.")
    body = _row("th", columns) + "".join(_row("td", row) for row in rows)
    return f"<table>{body}</table>" + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def grid(cells: Mapping[tuple[int, int], str]) -> str:
    """Texts by (column, row), from (1, 1) at the bottom left. The other cells are walls."""
    width, height = np.max(list(cells), axis=0)

    def cell(column: int, row: int) -> str:
        style = "border: 1px solid #bbb; text-align: center; min-width: 2em; height: 2em"
        if (column, row) not in cells:
            style += "; background: #777"
        return f'<td style="{style}">{html.escape(cells.get((column, row), ""))}</td>'

    rows = []
    for row in range(height, 0, -1):
        content = "".join(cell(column, row) for column in range(1, width + 1))
        rows.append(f"<tr>{content}</tr>")
    return f"<table>{''.join(rows)}</table>"


@dataclasses.dataclass(frozen=True, repr=False)
class Picture:
    """A game's position, as text for a terminal and as a table for a notebook. `rows` are of cells, from the top."""

    rows: Sequence[Sequence[str]] = ()
    caption: str = ""

    @property
    def board(self) -> str:
        width = max((len(cell) for row in self.rows for cell in row), default=0)
        return "\n".join(" ".join(cell.rjust(width) for cell in row) for row in self.rows)

    def __repr__(self) -> str:
        return f"{self.board}\n{self.caption}".strip("\n")

    def _repr_html_(self) -> str:
        # A cell with no text, such as a light square in checkers, is drawn as a wall.
        cells = {
            (1 + column, len(self.rows) - row): cell
            for row, cells_of_row in enumerate(self.rows)
            for column, cell in enumerate(cells_of_row)
            if cell
        }
        return f"{grid(cells) if cells else ''}<pre>{html.escape(self.caption)}</pre>"
