"""Parts of a step that a kernel may replace, where the step as a whole cannot be one kernel."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxrl.kernels.graph import Unsupported

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Replacements:
    """The function to call in place of each part, and the parts for which that has succeeded so far."""

    by_part: Mapping[Function, Function]
    used: set[Function]


# This context is part of `jit`'s cache key. So a trace made with replacements is never reused without them, nor the
# other way round.
_active_replacements = jax.make_user_context()


def replaceable(default: Function) -> Function:
    """A part: it calls `default`, unless it has an active replacement that does not raise `Unsupported`."""

    @functools.wraps(default)
    def part(*arguments: Any) -> Any:
        replacements = _active_replacements.value
        if replacements is not None and part in replacements.by_part:
            with contextlib.suppress(Unsupported):
                result = replacements.by_part[part](*arguments)
                replacements.used.add(part)
                return result
        return default(*arguments)

    return part


@contextlib.contextmanager
def replacing(by_part: Mapping[Function, Function]) -> Iterator[set[Function]]:
    """Make these replacements active, and no others. Yields a set that gains each part that is in fact replaced."""
    replacements = _Replacements(by_part, used=set())
    with _active_replacements(replacements if by_part else None):
        yield replacements.used
