"""The lane program: one run's whole loop as statements on scalars and tables. Each run takes it in its own lane."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core import keys
from jaxrl.core.structs import with_leaves
from jaxrl.kernels import invariants, live_entries, schedule, tables, values
from jaxrl.kernels.graph import INDEX, Node, Table, Unsupported
from jaxrl.kernels.indices import Position
from jaxrl.kernels.interpreter import Interpreter, Rules
from jaxrl.kernels.invariants import Invariant
from jaxrl.kernels.schedule import Load, Statement, Store
from jaxrl.kernels.values import Memory, Stored, Target, Value


class Repetition(NamedTuple):
    """`carry = step(params, carry)`, `steps` times for every run. Both are pytrees.

    Each leaf of `carry` has a leading run axis. So has each leaf of `params` whose flag in `per_run` is set; the
    others are shared.

    Attributes:
        is_done: of (params, carry), for a run that may stop early. `step` is not applied to it from then on.
    """

    step: Callable[[Any, Any], Any]
    params: Any
    per_run: tuple[bool, ...]
    carry: Any
    steps: ArrayLike
    is_done: Callable[[Any, Any], Array] | None = None

    @property
    def runs(self) -> int:
        return len(jax.tree.leaves(self.carry)[0])


class Repeat(Protocol):
    def __call__(self, repetition: Repetition, /) -> Any:
        """The last carry. Raises `Unsupported` if the step does not suit this way of repeating it."""


@dataclasses.dataclass(frozen=True)
class Program:
    """The statements for one run, and the arrays of all the runs.

    Attributes:
        contents: the first contents of every table but the scratch ones: [run, ...], or [...] if shared.
        rebuild_carry: the last carry, from the last contents of the tables that are `written`, in any shape.
    """

    runs: int
    statements: list[Statement]
    contents: dict[Table, Array]
    rebuild_carry: Callable[[Mapping[Table, Array]], Any]

    @functools.cached_property
    def accesses(self) -> list[tuple[Load | Store, int]]:
        """Each with the number of loops that it is in."""
        return [(each, depth) for each, depth in schedule.walk(self.statements) if isinstance(each, Load | Store)]

    @functools.cached_property
    def written(self) -> list[Table]:
        """The tables of `contents` that change."""
        changed = {access.table for access, _ in self.accesses if isinstance(access, Store)}
        return [table for table in self.contents if table in changed]

    @functools.cached_property
    def scratch(self) -> list[Table]:
        return list(dict.fromkeys(access.table for access, _ in self.accesses if access.table.is_scratch))

    def working_on_copies(self, originals: Iterable[Table]) -> "Program":
        """The program that copies these tables to scratch ones, which a target keeps where or how it is fastest."""
        copies = {table: schedule.scratch_like(table) for table in originals}
        statements = [statement for pair in copies.items() for statement in schedule.copy(*pair)]
        statements += schedule.with_tables(self.statements, copies)
        for table, copy in copies.items():
            if table in self.written:
                statements += schedule.copy(copy, table)
        return dataclasses.replace(self, statements=statements)


def build(repetition: Repetition, target: Target, rules: Rules | None = None) -> Program:
    """Raises `Unsupported` if the step cannot run as lanes."""
    step, params, per_run, carry, steps, is_done = repetition
    param_leaves = jax.tree.leaves(params)
    carry_leaves = jax.tree.leaves(carry)
    if any(keys.is_key(leaf) for leaf in (*carry_leaves, *param_leaves)):
        raise Unsupported("a random key kept between steps")
    memory = Memory(target)
    interpreter = Interpreter(memory, rules or {})
    parameters = [
        values.from_invariant(memory, Invariant.given(leaf, flag), leaf.shape[flag:], leaf.dtype)
        for leaf, flag in zip(param_leaves, per_run, strict=True)
    ]
    first = [
        Stored(memory, leaf.shape[1:], memory.table(Table(math.prod(leaf.shape[1:]), leaf.dtype)))
        for leaf in carry_leaves
    ]
    shapes = [with_leaves(tree, map(_shape_of, leaves)) for tree, leaves in ((params, parameters), (carry, first))]
    step_jaxpr = jax.make_jaxpr(step)(*shapes)

    def advance(_: Position, carry: list[Value]) -> list[Value]:
        return interpreter.run(step_jaxpr, [*parameters, *carry])

    def goes_on(carry: list[Value]) -> Node:
        assert is_done is not None
        (flag,) = interpreter.run(jax.make_jaxpr(is_done)(*shapes), [*parameters, *carry])
        return memory.logical_not(flag.item())

    count = values.from_invariant(memory, Invariant.given(jnp.asarray(steps, INDEX)), (), INDEX).item()
    last = live_entries.repeat(interpreter.control, advance, first, count, None if is_done is None else goes_on)

    versions = [value.version for value in first]
    statements = schedule.schedule(dict(zip(versions, tables.store(last, versions), strict=True)))
    carry_tables = {version.detail: leaf for version, leaf in zip(versions, carry_leaves, strict=True)}
    used = {each.table: None for each, _ in schedule.walk(statements) if isinstance(each, Load | Store)}
    for table in used:
        if table.dtype not in target.dtypes:
            raise Unsupported(f"an array of {table.dtype}")
        if table.size > np.iinfo(INDEX).max:
            raise Unsupported(f"an array of {table.size:,} entries")
    contents = {table: leaf for table, leaf in carry_tables.items() if table in used}
    contents |= invariants.evaluate({table: memory.contents[table] for table in used if table in memory.contents})

    def rebuild_carry(last_contents: Mapping[Table, Array]) -> Any:
        leaves = [last_contents.get(table, leaf).reshape(leaf.shape) for table, leaf in carry_tables.items()]
        return with_leaves(carry, leaves)

    return Program(repetition.runs, statements, contents, rebuild_carry)


def _shape_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)
