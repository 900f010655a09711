"""Arrays that depend only on parameters and constants. Ordinary JAX can compute these, before the program runs."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from jaxrl.kernels.graph import topological_order


@dataclasses.dataclass(frozen=True, eq=False)
class Invariant:
    """How to compute an array, as `function(*operands)`. The result has a leading run axis if `per_run`."""

    function: Callable[..., Any]
    operands: tuple["Invariant", ...] = ()
    per_run: bool = False

    @classmethod
    def given(cls, array: Any, per_run: bool = False) -> "Invariant":
        return cls(lambda: array, per_run=per_run)

    @classmethod
    def results_of(cls, equation: JaxprEqn, operands: Sequence["Invariant"]) -> list["Invariant"]:
        def bind(*arrays: Array) -> Any:
            return equation.primitive.bind(*arrays, **equation.params)

        run_axes = [0 if operand.per_run else None for operand in operands]
        per_run = 0 in run_axes
        result = cls(lambda *arrays: (jax.vmap(bind, run_axes) if per_run else bind)(*arrays), tuple(operands), per_run)
        if not equation.primitive.multiple_results:
            return [result]
        return [cls(operator.itemgetter(number), (result,), per_run) for number in range(len(equation.outvars))]


def evaluate(invariants: Mapping[Any, Invariant]) -> dict[Any, Array]:
    """The array of each, under the same key. What several have in common is computed once."""
    arrays: dict[Invariant, Any] = {}
    for invariant in topological_order(invariants.values(), lambda invariant: invariant.operands):
        arrays[invariant] = invariant.function(*(arrays[operand] for operand in invariant.operands))
    return {key: arrays[invariant] for key, invariant in invariants.items()}
