"""Parts of a step for which a kernel may stand in, where the step as a whole cannot be one."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl.kernels.graph import Unsupported

Function = Callable[..., Any]
_stand_ins: contextvars.ContextVar[tuple[Mapping[Function, Function], set[Function]]] = contextvars.ContextVar(
    "stand_ins"
)


def replaceable(plain: Function) -> Function:
    """`plain`, unless a stand-in for it is in force and does not raise `Unsupported`."""

    @functools.wraps(plain)
    def part(*arguments: Any) -> Any:
        stand_ins, used = _stand_ins.get(({}, set()))
        if part in stand_ins:
            with contextlib.suppress(Unsupported):
                result = stand_ins[part](*arguments)
                used.add(part)
                return result
        return plain(*arguments)

    return part


@contextlib.contextmanager
def replacing(stand_ins: Mapping[Function, Function]) -> Iterator[set[Function]]:
    """Put these stand-ins in force, and no others. The set gains each part that one is used for."""
    used: set[Function] = set()
    token = _stand_ins.set((stand_ins, used))
    try:
        yield used
    finally:
        _stand_ins.reset(token)
