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
from jaxrl.formats.sheets import TEXT, Sheet, column_name

MOST_BYTES = 512 * 2**20
_TITLE_LINES = 50
# With more rows alive at once, Python's garbage collector takes most of the time.
_ROWS_AT_ONCE = 256
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+]?\d[\d.,/]*")
_SETTING = re.compile(r'[\s"]*(discount|gamma|γ|slip|step.?reward|time.?limit|start)[\s"]*[,;:=\t]\s*[^\s,;]', re.I)
_BARE_CELL = re.compile(r"(?:^|(?<=,))[ ]*(\(\d+, ?\d+\))[ ]*(?=,|$)")


class NoHeader(InputError):
    pass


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


def refuse_setting(title: str, place: str) -> None:
    """A title is passed over, so it may not look as if it set a field."""
    if found := _SETTING.match(title):
        raise InputError(
            f"{place} would be ignored. Give {found[1]} as a field, as in discount=0.9, "
            "and remove the line or begin it with #."
        )


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _likeliest_header(lines: Iterable[str], required: Sequence[str]) -> tuple[list[str], list[str], str]:
    """The first line with the most of the required names: the lines up to it, its cells, and their separator."""
    read: list[str] = []
    most, best = 0, (list[str](), list[str](), ",")
    for line in itertools.islice(lines, _TITLE_LINES):
        read.append(line)
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            found = len(set(map(column_name, required)) & set(map(column_name, cells)))
            if found > most:
                most, best = found, (read.copy(), cells, separator)
        if most == len(required):
            break
    return best


def has_header(text: str, required: Sequence[str], least: int) -> bool:
    """Whether a line near the top has `least` of these names."""
    cells = _likeliest_header(text[: csv.field_size_limit()].splitlines(), required)[1]
    return len(set(map(column_name, required)) & set(map(column_name, cells))) >= least


def _header(path: str | Path, lines: Iterable[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of the header's line, the separator, and the names."""
    read, cells, separator = _likeliest_header(lines, required)
    names = list(map(column_name, cells))
    if not read:
        raise NoHeader(f"{path} has no header line with the columns {', '.join(required)}.")
    if missing := [name for name in required if column_name(name) not in names]:
        raise InputError(
            f"{path}, line {len(read)}: the header has no column {', '.join(missing)}. It has: {', '.join(cells)}."
        )
    for number, line in enumerate(read[:-1], 1):
        above = [cell.strip() for cell in _cells(_quoted(line, separator), separator)]
        filled = dict(zip(names, above, strict=False))
        has_every_column = len(above) >= len(names) - 1 and all(filled.get(column_name(name)) for name in required)
        refuse_setting(line, f"{path}, line {number}")
        looks_like_a_row = len(above) == len(names) or any(map(_NUMBER.fullmatch, above))
        if has_every_column and looks_like_a_row and not line.startswith("#"):
            raise InputError(
                f"{path}, line {number} seems to be a row, but the header is below it, on line {len(read)}."
            )
    return len(read), separator, [name or f"unnamed:{place}" for place, name in enumerate(names)]


def _quoted(line: str, separator: str) -> str:
    """A grid's labels hold a comma, and people do not quote them."""
    return _BARE_CELL.sub(r'"\1"', line) if separator == "," and "(" in line else line


def read_sheet(path: str | Path, required: Sequence[str]) -> Sheet:
    """A CSV file whose header, under any title, has the `required` columns."""
    lines = io.StringIO(read_text(path))
    try:
        header_line, separator, names = _header(path, lines, required)
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{path}, line {header_line}: the column {repeated[0]!r} appears twice.")
        quoted = (_quoted(line, separator) if "(" in line else line for line in lines)
        reader = csv.reader(quoted, delimiter=separator, skipinitialspace=True)
        blocks, numbers, width, last_line = [], [], len(names), header_line
        while rows := [(header_line + reader.line_num, row) for row in itertools.islice(reader, _ROWS_AT_ONCE)]:
            for number, row in rows:
                if len(row) > width and "".join(row[width:]).strip():
                    raise InputError(
                        f"{path}, line {number}: {len(row)} cells, but the header has {width}. "
                        f"Quote any cell that holds {separator!r}."
                    )
            kept = [(number, row) for number, row in rows if not _is_comment(row)]
            if rows[-1][0] - last_line > len(rows):
                _refuse_swallowed_rows(path, rows, separator, width)
            last_line = rows[-1][0]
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
    columns = {name: cells[filled, at] for at, name in enumerate(names)}
    return Sheet(
        columns, lambda row: f"{path}, line {line_numbers[row]}", str(path), has_decimal_point=separator != ";"
    )


def _refuse_swallowed_rows(path: str | Path, rows: list[tuple[int, list[str]]], separator: str, width: int) -> None:
    """A quoted note may run over several lines, but so does a cell whose quote was left open."""
    for number, row in rows:
        later_lines = [line for cell in row for line in cell.split("\n")[1:]]
        if any(line.count(separator) >= width - 2 > 0 for line in later_lines):
            raise InputError(
                f"{path}, line {number}: a cell that ends here holds whole rows. Is a quote left open above?"
            )


def _is_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith("#") and not any(row[1:])
