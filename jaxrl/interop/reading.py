"""Reading text and CSV files as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.interop.sheets import TEXT, Sheet, column_name

MOST_BYTES = 512 * 2**20
_TITLE_LINES = 50
# With more rows alive at once, Python's garbage collector takes most of the time.
_ROWS_AT_ONCE = 256
_SEPARATORS = ",;\t|"
_BARE_CELL = re.compile(r"(?:^|(?<=,))[ ]*(\(\d+, ?\d+\))[ ]*(?=,|$)")


def read_text(path: str | Path) -> str:
    try:
        if Path(path).stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is larger than the limit of {MOST_BYTES // 2**20} MB.")
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).") from None
    return unicodedata.normalize("NFC", text)


def _header(path: str | Path, lines: Iterable[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of the header's line, the separator, and the names."""
    nearest: tuple[int, int, list[str]] = (0, 0, [])
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = list(map(column_name, cells))
            found = sum(column_name(name) in names for name in required)
            if found == len(required):
                return number, separator, names
            nearest = max(nearest, (found, -number, cells))
    if not nearest[0]:
        raise InputError(f"{path} has no header line with the columns {', '.join(required)}.")
    missing = [name for name in required if column_name(name) not in map(column_name, nearest[2])]
    raise InputError(
        f"{path}, line {-nearest[1]}: the header has no column {', '.join(missing)}. It has: {', '.join(nearest[2])}."
    )


def read_sheet(path: str | Path, required: Sequence[str]) -> Sheet:
    """A CSV file whose header, under any title, has the `required` columns."""
    lines = io.StringIO(read_text(path))
    try:
        header_line, separator, names = _header(path, lines, required)
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path}, line {header_line}: the column {repeated[0]!r} appears twice.")
        # A grid's labels hold a comma, and people do not quote them.
        quoted = (_BARE_CELL.sub(r'"\1"', line) if separator == "," and "(" in line else line for line in lines)
        reader = csv.reader(quoted, delimiter=separator, skipinitialspace=True)
        blocks, numbers, width = [], [], len(names)
        while rows := [(header_line + reader.line_num, row) for row in itertools.islice(reader, _ROWS_AT_ONCE)]:
            for number, row in rows:
                if len(row) > width and "".join(row[width:]).strip():
                    raise InputError(
                        f"{path}, line {number}: {len(row)} cells, but the header has {width}. "
                        f"Quote any cell that holds {separator!r}."
                    )
            kept = [(number, row) for number, row in rows if not _is_comment(row)]
            cells = np.array([row if len(row) == width else (row + [""] * width)[:width] for _, row in kept], TEXT)
            blocks.append(np.strings.strip(cells.reshape(-1, width)))
            numbers.append(np.array([number for number, _ in kept], int))
    except csv.Error as error:
        raise InputError(f"{path} is not a readable table: {error}. Is a quote left open?") from None
    if not any(np.any(block != "") for block in blocks):
        raise InputError(f"{path} has a header but no rows.")
    cells = np.concatenate(blocks)
    filled = np.any(cells != "", axis=1)
    line_numbers = np.concatenate(numbers)[filled]
    columns = {name: cells[filled, at] for at, name in enumerate(names) if name}
    return Sheet(columns, lambda row: f"{path}, line {line_numbers[row]}")


def _is_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith("#") and not any(row[1:])
