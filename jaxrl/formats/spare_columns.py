"""Columns that a reader does not know. They are passed over only if they could not be one that it lacks."""

import difflib
import re
from collections.abc import Iterable, Sequence

from jaxrl.core.errors import InputError
from jaxrl.formats.sheets import Sheet, column_name

_ENDINGS = "terminated terminal termination term done isdone end ends ended final isfinal finished absorbing".split()  # noqa: SIM905


def of(sheet: Sheet, known: Iterable[str]) -> Sheet:
    names = set(map(column_name, known))
    for name in sheet.columns:
        # This is how pandas writes the second of two columns with one name.
        if (copy := re.fullmatch(r"(.+)\.\d+", name)) and copy[1] in names & sheet.columns.keys():
            raise InputError(f"{sheet.source} has the column {copy[1]!r} twice, once as {name!r}.")
    return sheet.with_columns({name: column for name, column in sheet.columns.items() if name not in names})


def matching(spare: Sheet, pattern: str) -> str | None:
    return next((name for name in spare.columns if re.fullmatch(pattern, name)), None)


def named_like(spare: Sheet, names: Sequence[str]) -> str | None:
    """The first column that has one of these names, or nearly."""
    return next((name for name in spare.columns if difflib.get_close_matches(name, names, cutoff=0.85)), None)


def refuse_endings(spare: Sheet) -> None:
    """For a sheet with no `terminated`: refuse a column that may stand for it, by its name or by its values."""
    flags = (name for name in spare.columns if spare.holds_flags(name))
    if name := named_like(spare, _ENDINGS) or next(flags, None):
        raise InputError(
            f"{spare.source} has a column {name!r}. If it says which steps end the task, and not those that a time "
            "limit cut short, call it terminated. If not, remove it, or add a column terminated."
        )
