"""The lane program: a one-run step as scalar operations on registers and tables."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import keys
from jaxrl.core.structs import with_leaves
from jaxrl.kernels.graph import INDEX, Graph, Node, Unsupported
from jaxrl.kernels.interpreter import Interpreter, Rules
from jaxrl.kernels.values import Indexed, Invariant, Memory, Table, Value, each, stored

Step = Callable[[Any, Any], Any]
MOST_REGISTERS = 200
_MOST_IN_REGISTERS = 64


class Repeat(Protocol):
    def __call__(self, step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
        """Apply `carry = step(params, carry)` `count` times to every run.

        Each leaf of `carry` has a leading run axis. So has each leaf of `params` whose flag in `per_run` is
        set; the others are shared.
        """


@dataclasses.dataclass(frozen=True)
class Program:
    """One step. Every load sees the tables as they were when the step began.

    Attributes:
        registers: each register's input node, and its value after the step.
        stores: (table, index, value), applied in order.
        rewrites: tables changed as a whole, each with its new value at the node `entry`.
        initial: the first value, [run], of every input node: the registers and the invariants.
        tables: the contents of every table: [run, entry], or [entry] if shared.
        rebuild: the carry, from the registers' last values and the tables' contents.
    """

    runs: int
    registers: dict[Node, Node]
    stores: list[tuple[Table, Node, Node]]
    rewrites: dict[Table, Node]
    entry: Node
    initial: dict[Node, Array]
    tables: dict[Table, Array]
    rebuild: Callable[[Mapping[Node, Array], Mapping[Table, Array]], Any]

    @property
    def written(self) -> list[Table]:
        return list(dict.fromkeys([*(table for table, _, _ in self.stores), *self.rewrites]))

    @property
    def roots(self) -> list[Node]:
        """What must be computed before any table changes."""
        varying = {self.entry}
        shared = []
        for node in ordered(self.rewrites.values()):
            if varying.intersection(node.args):
                varying.add(node)
            elif node is not self.entry:
                shared.append(node)
        return [*self.registers.values(), *(node for _, *nodes in self.stores for node in nodes), *shared]


def ordered(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The roots and what they depend on, each after its arguments, without those `known`."""
    seen, result, stack = set(known), [], [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            result.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return result


def operate(node: Node, *args: Any) -> Array:
    """An arithmetic node on arrays of equal shape."""
    if node.op in ("convert_element_type", "bitcast_convert_type"):
        return getattr(lax, node.op)(args[0], node.dtype)
    if node.op == "round_to_even":
        return lax.round(args[0], lax.RoundingMethod.TO_NEAREST_EVEN)
    return getattr(lax, f"bitwise_{node.op}" if node.op in ("and", "or", "xor", "not") else node.op)(*args)


def build(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, rules: Rules | None = None) -> Program:
    """Trace `step`, taking the arguments of `Repeat`. Raises `Unsupported` if it cannot run as lanes."""
    given = [Invariant(jnp.asarray(leaf), flag) for leaf, flag in zip(jax.tree.leaves(params), per_run, strict=True)]
    leaves = jax.tree.leaves(carry)
    if any(keys.is_key(leaf) for leaf in (*leaves, *jax.tree.leaves(params))):
        raise Unsupported("a random key kept between steps")
    closed = jax.make_jaxpr(step)(
        with_leaves(params, [jax.ShapeDtypeStruct(each.shape, each.array.dtype) for each in given]),
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), carry),
    )
    sizes = [math.prod(leaf.shape[1:]) for leaf in leaves]

    def interpret(in_memory: list[bool]) -> tuple[Memory, list[Value], list[Value]]:
        memory = Memory(Graph())
        inputs: list[Value] = [
            stored(Table(size, np.dtype(leaf.dtype), True), leaf.shape[1:])
            if kept
            else each(
                lambda at, leaf=leaf, number=number: memory.graph.node("input", (), leaf.dtype, (number, at)),
                np.arange(size).reshape(leaf.shape[1:]),
            )
            for number, (leaf, size, kept) in enumerate(zip(leaves, sizes, in_memory, strict=True))
        ]
        return memory, inputs, Interpreter(memory, rules or {}).run(closed, [*given, *inputs])

    def belongs_in_memory(value: Value) -> bool:
        table = _table_of(value)
        return table is not None and (table.size > _MOST_IN_REGISTERS or (table.indexed and not table.expanded))

    # How each array is used shows only once the step has been read, so the first pass has them all in memory.
    trial = [size > 1 for size in sizes]
    memory, inputs, outputs = interpret(trial)
    if (placement := list(map(belongs_in_memory, inputs))) != trial:
        memory, inputs, outputs = interpret(placement)
    return _assemble(memory, carry, inputs, outputs)


def _table_of(value: Value) -> Table | None:
    return value.base if isinstance(value, Indexed) and isinstance(value.base, Table) else None


def _assemble(memory: Memory, carry: Any, inputs: list[Value], outputs: list[Value]) -> Program:
    leaves = jax.tree.leaves(carry)
    runs, entry = len(leaves[0]), memory.graph.node("entry", (), INDEX, within=(0, 2**31 - 1))
    registers: dict[Node, Node] = {}
    initial: dict[Node, Array] = {}
    stores: list[tuple[Table, Node, Node]] = []
    rewrites: dict[Table, Node] = {}
    tables: dict[Table, Array] = {}
    for leaf, before, after in zip(leaves, inputs, outputs, strict=True):
        flat, table = leaf.reshape(runs, -1), _table_of(before)
        if table is None:
            registers |= zip(memory.cells(before).flat, memory.cells(after).flat, strict=True)
            initial |= zip(memory.cells(before).flat, jnp.unstack(flat, axis=1), strict=True)
            continue
        tables[table] = flat
        if isinstance(after, Indexed) and after.base is table:
            stores += [(table, index, value) for index, value in after.writes]
        else:
            rewrites[table] = memory.read(after, entry)
    if len(registers) > MOST_REGISTERS:
        raise Unsupported(f"{len(registers)} values kept between steps outside tables (the limit is {MOST_REGISTERS})")

    for node in ordered([*registers.values(), *rewrites.values(), *(n for _, *nodes in stores for n in nodes)]):
        if node.op == "input" and node not in initial:
            source, position = node.detail
            column = source.array.reshape(runs if source.per_run else 1, -1)[:, position]
            initial[node] = jnp.broadcast_to(column, (runs,))
        elif node.op == "load" and node.detail not in tables:
            tables[node.detail] = jnp.asarray(memory.sources[node.detail]).reshape(
                (runs, -1) if node.detail.per_run else -1
            )

    def rebuild(last: Mapping[Node, Array], contents: Mapping[Table, Array]) -> Any:
        def leaf_of(leaf: Array, value: Value) -> Array:
            if (table := _table_of(value)) is not None:
                return contents.get(table, leaf).reshape(leaf.shape)
            columns = [last[node] for node in memory.cells(value).flat]
            return jnp.stack(columns, axis=1).reshape(leaf.shape) if columns else leaf

        return with_leaves(carry, map(leaf_of, leaves, inputs))

    return Program(runs, registers, stores, rewrites, entry, initial, tables, rebuild)
