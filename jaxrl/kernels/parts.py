"""Parts of a step for which a kernel may stand in, where the step as a whole cannot be one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxrl.kernels.graph import Unsupported

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    stand_ins: Mapping[Function, Function]
    used: set[Function]


# `jit`'s cache sees this context. So a trace made with stand-ins never serves without them, nor the other way round.
_in_force = jax.make_user_context()


def replaceable(plain: Function) -> Function:
    """`plain`, unless a stand-in for it is in force and does not raise `Unsupported`."""

    @functools.wraps(plain)
    def part(*arguments: Any) -> Any:
        choice = _in_force.value
        if choice is not None and part in choice.stand_ins:
            with contextlib.suppress(Unsupported):
                result = choice.stand_ins[part](*arguments)
                choice.used.add(part)
                return result
        return plain(*arguments)

    return part


@contextlib.contextmanager
def replacing(stand_ins: Mapping[Function, Function]) -> Iterator[set[Function]]:
    """Put these stand-ins in force, and no others. The set gains each part that one is used for."""
    choice = _Choice(stand_ins, set())
    with _in_force(choice if stand_ins else None):
        yield choice.used
