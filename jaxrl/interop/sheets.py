"""Columns of text or numbers, from a file or from the user, and their checked conversion."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError, unknown
from jaxrl.core.files import as_plain_text
from jaxrl.interop import numerals

TEXT = np.dtypes.StringDType()
_FLAGS = {
    "": False,
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "f"], False),
}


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
        return self[name].dtype == TEXT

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
            column = self[name].astype(TEXT)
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
        texts = np.strings.lower(self[name].astype(TEXT))
        self.require(np.isin(texts, list(_FLAGS)), lambda row: f"{name} must be true or false, not {texts[row]!r}.")
        return np.isin(texts, [text for text, value in _FLAGS.items() if value])

    def require_filled(self, name: str) -> None:
        self.require(~self.blank(name), lambda _: f"{name} is empty.")

    def numbers(self, *names: str, may_be_blank: bool = False) -> list[np.ndarray]:
        """Finite numbers, with NaN for blanks where allowed. Together the columns show which mark is decimal."""
        texts = [self[name] for name in names if self.is_text(name)]
        has_commas = any(np.any(np.strings.find(column, ",") >= 0) for column in texts)
        marks = numerals.decimal_marks(itertools.chain(*texts)) if has_commas else {"."}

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
        number, values = functools.cache(functools.partial(numerals.parse, marks=marks)), np.empty(len(self[name]))
        for row, text in enumerate(self[name]):
            try:
                values[row] = number(text)
            except InputError as error:
                raise InputError(f"{self.place(row)}: {name} {error}") from None
            except (ValueError, ZeroDivisionError):
                values[row] = np.nan
        return values


def _as_text(array: np.ndarray) -> np.ndarray:
    return np.array(["" if cell is None or cell != cell else str(cell).strip() for cell in array], TEXT)


def _loosely(label: str) -> str:
    return "".join(label.split()).casefold()
