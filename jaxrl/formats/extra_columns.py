"""Columns that a file has beyond the expected ones. They are ignored, unless one may be an expected one misnamed."""

import difflib
import re
from collections.abc import Iterable, Sequence

from jaxrl.core.errors import InputError
from jaxrl.formats.sheets import Sheet, normalised_name

# What people call the column `terminated`.
_TERMINATED_SYNONYMS = (
    "terminated", "terminal", "termination", "term", "done", "isdone", "end", "ends", "ended", "final", "isfinal",
    "finished", "absorbing",
)  # fmt: skip


def select(sheet: Sheet, expected: Iterable[str]) -> Sheet:
    """The sheet without its expected columns."""
    expected_names = set(map(normalised_name, expected))
    for name in sheet.columns:
        # This is how pandas writes the second of two columns with one name.
        duplicate = re.fullmatch(r"(.+)\.\d+", name)
        if duplicate and duplicate[1] in expected_names and duplicate[1] in sheet.columns:
            raise InputError(f"{sheet.source} has the column {duplicate[1]!r} twice, once as {name!r}.")
    return sheet.with_columns({name: column for name, column in sheet.columns.items() if name not in expected_names})


def first_matching(sheet: Sheet, pattern: str) -> str | None:
    """The name of the first column that matches a regular expression."""
    return next((name for name in sheet.columns if re.fullmatch(pattern, name)), None)


def first_named_like(sheet: Sheet, names: Sequence[str]) -> str | None:
    """The name of the first column that has one of these names, or nearly."""
    return next((name for name in sheet.columns if difflib.get_close_matches(name, names, cutoff=0.85)), None)


def refuse_misnamed_terminated(extra: Sheet) -> None:
    """For a sheet with no `terminated`: refuse an extra column that may stand for it, by its name or by its values."""
    flag_columns = (name for name in extra.columns if extra.holds_flags(name))
    if name := first_named_like(extra, _TERMINATED_SYNONYMS) or next(flag_columns, None):
        raise InputError(
            f"{extra.source} has a column {name!r}. If it says which steps end the task, and not those that a time "
            "limit cut short, call it terminated. If not, remove it, or add a column terminated."
        )
