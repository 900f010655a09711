"""Reading tables as people and spreadsheets save them. Every file reader's text and numbers come through here."""

import csv
import dataclasses
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError, unknown
from jaxrl.core.files import as_plain_text

MOST_BYTES = 512 * 2**20
_TITLE_LINES = 50
# With more rows alive at once, Python's garbage collector takes most of the time.
_ROWS_AT_ONCE = 256
_SEPARATORS = ",;\t|"
_TEXT = np.dtypes.StringDType()
_BARE_CELL = re.compile(r"(?:^|(?<=,))[ ]*(\(\d+, ?\d+\))[ ]*(?=,|$)")
_FLAGS = {
    "": False,
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "f"], False),
}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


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


def column_name(text: Any) -> str:
    """`Next State`, `next-state` and `NextState` are all `nextstate`."""
    return re.sub(r"[\s_-]+", "", str(text)).casefold()


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Columns of text or of numbers, found by name however it is spelt. `place` names a row in an error."""

    columns: Mapping[str, np.ndarray]
    place: Callable[[int], str]

    @classmethod
    def of(cls, columns: Mapping[Any, Any]) -> "Sheet":
        """From a mapping of arrays, or a pandas table."""
        arrays = {column_name(name): np.asarray(columns[name]) for name in columns}
        if len({len(array) for array in arrays.values()}) != 1:
            raise InputError(f"The columns must be equally long, not {[len(array) for array in arrays.values()]}.")
        return cls(
            {name: _as_text(array) if array.dtype.kind in "OU" else array for name, array in arrays.items()},
            "Row {}".format,
        )

    def has(self, name: str) -> bool:
        return column_name(name) in self.columns

    def __getitem__(self, name: str) -> np.ndarray:
        if not self.has(name):
            raise InputError(f"There is no column {name!r}. The columns are: {', '.join(self.columns)}.")
        return self.columns[column_name(name)]

    def is_text(self, name: str) -> bool:
        return self[name].dtype == _TEXT

    def blank(self, name: str) -> np.ndarray:
        column = self[name]
        return (
            column == "" if self.is_text(name) else np.isnan(column.reshape(len(column), -1).astype(float)).all(axis=1)
        )

    def require(self, valid: np.ndarray, complaint: Callable[[int], object]) -> None:
        """Refuse the first row that is not valid."""
        if not np.all(valid):
            row = int(np.argmin(valid))
            raise InputError(f"{self.place(row)}: {complaint(row)}")

    def coded(self, *names: str) -> tuple[list[str], list[np.ndarray]]:
        """The labels of these columns in order of appearance, and each column as numbers into them."""
        numbers: dict[str, int] = {}
        codes = []
        for name in names:
            self.require_filled(name)
            column = self[name].astype(_TEXT)
            codes.append(
                np.fromiter((numbers.setdefault(label, len(numbers)) for label in column), np.int64, len(column))
            )
        return list(numbers), codes

    def looked_up(self, name: str, labels: Sequence[str], kind: str, if_blank: int) -> np.ndarray:
        """A column of known labels as their numbers. Case and spaces matter only where they tell labels apart."""
        blank = self.blank(name)
        if not self.is_text(name):
            numbers = np.where(blank, 0, self[name])
            valid = (numbers % 1 == 0) & (numbers >= 0) & (numbers < len(labels))
            self.require(valid, lambda row: f"{kind}s are numbered from 0 to {len(labels) - 1}, not {numbers[row]}.")
            return np.where(blank, if_blank, numbers).astype(np.int32)
        loose: dict[str, int | None] = {}
        for number, label in enumerate(labels):
            loose[_loosely(label)] = None if _loosely(label) in loose else number
        exact = {text: number for number, label in enumerate(labels) for text in (as_plain_text(label), label)} | {
            "": if_blank
        }
        find = functools.cache(lambda label: exact.get(label, loose.get(_loosely(label))))
        found = list(map(find, self[name]))
        self.require(np.not_equal(found, None), lambda row: unknown(kind, self[name][row], labels))  # type: ignore[call-overload]
        return np.array(found, np.int32)

    def flags(self, name: str) -> np.ndarray:
        texts = np.strings.lower(self[name].astype(_TEXT))
        self.require(np.isin(texts, list(_FLAGS)), lambda row: f"{name} must be true or false, not {texts[row]!r}.")
        return np.isin(texts, [text for text, value in _FLAGS.items() if value])

    def require_filled(self, name: str) -> None:
        self.require(~self.blank(name), lambda _: f"{name} is empty.")

    def numbers(self, *names: str, may_be_blank: bool = False) -> list[np.ndarray]:
        """Finite numbers, with NaN for blanks where allowed. Together the columns show which mark is decimal."""
        texts = [self[name] for name in names if self.is_text(name)]
        has_commas = any(np.any(np.strings.find(column, ",") >= 0) for column in texts)
        marks = _decimal_marks(itertools.chain(*texts)) if has_commas else {"."}

        def of(name: str) -> np.ndarray:
            if not may_be_blank:
                self.require_filled(name)
            values = self._parsed(name, marks) if self.is_text(name) else self[name].astype(float)
            valid = np.isfinite(values).reshape(len(values), -1).all(axis=1) | self.blank(name)
            self.require(valid, lambda row: f"{name} must be a finite number, not {str(self[name][row])!r}.")
            return values

        return list(map(of, names))

    def _parsed(self, name: str, marks: set[str]) -> np.ndarray:
        if marks == {"."}:
            try:
                return self[name].astype(float)
            except ValueError:
                pass  # Some cell needs a closer look.
        number, values = functools.cache(functools.partial(_number, marks=marks)), np.empty(len(self[name]))
        for row, text in enumerate(self[name]):
            try:
                values[row] = number(text)
            except InputError as error:
                raise InputError(f"{self.place(row)}: {name} {error}") from None
            except (ValueError, ZeroDivisionError):
                values[row] = np.nan
        return values


def _as_text(array: np.ndarray) -> np.ndarray:
    return np.array(["" if cell is None or cell != cell else str(cell).strip() for cell in array], _TEXT)


def _loosely(label: str) -> str:
    return "".join(label.split()).casefold()


def _decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some cell uses where they could not be grouping thousands."""
    lasts = ((text, max(".,", key=text.rfind)) for text in texts if "." in text or "," in text)
    return {mark for text, mark in lasts if not _GROUPED[mark].fullmatch(text)}


def _number(text: str, marks: set[str]) -> float:
    text = re.sub(r"[\s'’]", "", text).replace("−", "-").replace("–", "-")
    if text.endswith("%"):
        return _number(text[:-1], marks) / 100
    if text.count("/") == 1:
        return _number(text.split("/")[0], marks) / _number(text.split("/")[1], marks)
    mark, other = sorted(".,", key=text.rfind, reverse=True)
    if _GROUPED[mark].fullmatch(text):
        if marks == {other} or text.count(mark) > 1:
            return float(text.replace(mark, ""))
        if marks != {mark}:
            raise InputError(
                f"is {text}, in which {mark!r} could mark decimals or thousands. Write it without grouping."
            )
    whole, _, fraction = text.rpartition(mark)
    if other in whole and _GROUPED[other].fullmatch(whole):
        text = f"{whole.replace(other, '')}.{fraction}"
    return float(text.replace(",", "."))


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
            cells = np.array([row if len(row) == width else (row + [""] * width)[:width] for _, row in kept], _TEXT)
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
