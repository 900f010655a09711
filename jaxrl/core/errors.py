"""The error for bad input, and its wording."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_MAX_LISTED = 30


class InputError(ValueError):
    """Something the user gave cannot be used. The command line prints it and exits with status 2."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """An error naming what was given, the nearest valid name and what is allowed."""
    names = list(valid)
    by_lower_case = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Allowed: {listed}.")


@contextlib.contextmanager
def missing_extra(name: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f'This needs {error.name}. In your clone of jaxrl, run: pip install ".[{name}]"') from None
