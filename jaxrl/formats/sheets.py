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
from jaxrl.formats import numerals, spellings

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
    """Columns of text or of numbers, found by name however it is spelt.

    Attributes:
        place: names a row in an error, as `source` names the whole.
        has_decimal_point: whether 1.000 is known to mean one, where no number has a comma.
    """

    columns: Mapping[str, np.ndarray]
    place: Callable[[int], str]
    source: str = "The table"
    has_decimal_point: bool = True

    @classmethod
    def of(cls, columns: Mapping[Any, Any]) -> "Sheet":
        """From a mapping of arrays, or a pandas table."""
        if any(getattr(getattr(columns, "index", None), "names", ())):
            columns = columns.reset_index(drop=False, allow_duplicates=True)  # type: ignore[attr-defined]
        arrays = {column_name(name): _as_column(name, columns[name]) for name in columns}
        if len(arrays) < len(list(columns)):
            raise InputError(f"A column appears twice, in some spelling, among: {', '.join(map(str, columns))}.")
        if len({len(array) for array in arrays.values()}) != 1:
            raise InputError(f"The columns must be equally long, not {[len(array) for array in arrays.values()]}.")
        return cls(arrays, "Row {}".format)

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> "Sheet":
        return dataclasses.replace(self, columns=columns)

    def rows(self, chosen: np.ndarray) -> "Sheet":
        columns = {name: column[chosen] for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, place=lambda row: self.place(chosen[row]))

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
        if self.is_text(name):
            return column == ""
        return np.isnan(column.reshape(len(column), -1).astype(float)).all(axis=1)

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

    def looked_up(
        self, name: str, labels: Sequence[str], kind: str, if_blank: int, or_numbers: bool = False
    ) -> np.ndarray:
        """A column of known labels as their numbers. Spelling matters only where it tells labels apart.

        Unless some label is a number, a column of numbers counts the labels from 0. `or_numbers` lets text do so too.
        """
        column = (
            self[name] if self.is_text(name) else np.where(self.blank(name), "", self[name].astype(TEXT))
        ).tolist()
        texts = list(dict.fromkeys(column))
        exact = {text: number for number, label in enumerate(labels) for text in (as_plain_text(label), label)}
        found: dict[str, int | None] = {text: exact.get(text) if text else if_blank for text in texts}
        if strangers := [text for text, number in found.items() if number is None]:
            loose: dict[str, int | None] = {}
            for number, label in enumerate(spellings.plain(labels)):
                loose[label] = None if label in loose else number
            if (or_numbers or not self.is_text(name)) and not any(label.lstrip("-").isdigit() for label in loose):
                loose |= {str(number): number for number in range(len(labels))}
            found |= zip(strangers, map(loose.get, spellings.plain(strangers)), strict=True)
        for text in (text for text, number in found.items() if number is None):
            raise InputError(f"{self.place(column.index(text))}: {unknown(kind, text, labels)}")
        return np.fromiter(map(found.get, column), np.int32, len(column))

    def flags(self, name: str) -> np.ndarray:
        texts = np.strings.lower(self[name].astype(TEXT))
        self.require(np.isin(texts, list(_FLAGS)), lambda row: f"{name} must be true or false, not {texts[row]!r}.")
        return np.isin(texts, [text for text, value in _FLAGS.items() if value])

    def holds_flags(self, name: str) -> bool:
        """Whether every cell is true, a tick, false or empty, and some are true or ticked."""
        if self[name].ndim > 1:
            return False
        texts = {text.lower() for text in set(self[name].astype(TEXT).tolist())} - {"nan"}
        return texts <= {*_FLAGS, *"x*✓✔"} and any(_FLAGS.get(text, True) for text in texts)

    def holds_numbers(self, name: str) -> bool:
        try:
            return self.numbers(name)[0].ndim == 1
        except InputError:
            return False

    def require_filled(self, name: str) -> None:
        self.require(~self.blank(name), lambda _: f"{name} is empty.")

    def numbers(self, *names: str, may_be_blank: bool = False) -> list[np.ndarray]:
        """Finite numbers, with NaN for blanks where allowed. Together the columns show which mark is decimal."""
        texts = [self[name] for name in names if self.is_text(name)]
        has_commas = any(np.any(np.strings.find(column, ",") >= 0) for column in texts)
        is_plain = self.has_decimal_point and not has_commas
        marks = {"."} if is_plain else numerals.decimal_marks(itertools.chain(*texts))

        def of(name: str) -> np.ndarray:
            if not may_be_blank:
                self.require_filled(name)
            values = self._parsed(name, marks) if self.is_text(name) else self[name].astype(float)
            valid = np.isfinite(values).reshape(len(values), -1).all(axis=1) | self.blank(name)
            self.require(valid, lambda row: f"{name} must be a finite number, not {str(self[name][row])!r}.")
            return values

        return list(map(of, names))

    def _parsed(self, name: str, marks: set[str]) -> np.ndarray:
        if marks == {"."} and not np.any(np.strings.find(self[name], "_") >= 0):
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


def _as_column(name: Any, values: Any) -> np.ndarray:
    """Numbers, or text in which whatever is missing is empty."""
    array = np.asarray(values)
    if not array.ndim:
        raise InputError(f"The column {name!r} must be a list or an array, with a value for each row.")
    if array.dtype.kind not in "OU":
        return array
    if array.ndim > 1:
        raise InputError(f"The column {name!r} must hold one label, or numbers, in each row.")
    import pandas as pd

    cells = np.asarray(values, object)
    return np.array(
        ["" if missing else str(cell).strip() for cell, missing in zip(cells, pd.isna(cells), strict=True)], TEXT
    )
