"""The error for bad input, and its wording."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 30


class InputError(ValueError):
    """Something the user gave cannot be used. The command line prints it and exits with status 2."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """An error naming what was given, the nearest valid name and what is allowed."""
    names = list(valid)
    by_lower_case = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Allowed: {listed}.")
