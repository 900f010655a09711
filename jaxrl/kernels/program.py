"""The lane program: one run's step as scalar operations, which a back end executes in a SIMD lane for each run.

Between steps, each entry of a small array is held in a register. A large array, or one indexed by data, is a table in
memory.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import keys
from jaxrl.core.structs import with_leaves
from jaxrl.kernels.graph import INDEX, Graph, Node, Range, Unsupported
from jaxrl.kernels.interpreter import Interpreter, Rules
from jaxrl.kernels.values import Invariant, LazyArray, Memory, Table, Value, flat_positions, map_to_nodes, view_of

# From (params, carry) to the next carry, for one run. Both are pytrees.
Step = Callable[[Any, Any], Any]
MAX_REGISTERS = 200
# An array of the carry with more entries than this is always a table.
_LARGEST_IN_REGISTERS = 64


class Repeat(Protocol):
    def __call__(self, step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
        """Apply `carry = step(params, carry)` `count` times to every run.

        Each leaf of `carry` has a leading run axis. So has each leaf of `params` whose flag in `per_run` is
        set; the others are shared.
        """


class Store(NamedTuple):
    """`table[flat_index] = value`"""

    table: Table
    flat_index: Node
    value: Node


@dataclasses.dataclass(frozen=True)
class Program:
    """One step. Every load sees the tables as they were when the step began.

    Attributes:
        registers: each register's input node, and its value after the step.
        stores: changes to single entries of tables, applied in order.
        rewrites: tables changed as a whole, each with its new entry at `loop_index`.
        loop_index: the flat index in the loop over a rewritten table.
        initial: the first value, [run], of every input node: the registers and the invariants.
        tables: the contents of every table: [run, entry], or [entry] if shared.
        rebuild_carry: the carry, from the registers' last values and the tables' contents.
    """

    runs: int
    registers: dict[Node, Node]
    stores: list[Store]
    rewrites: dict[Table, Node]
    loop_index: Node
    initial: dict[Node, Array]
    tables: dict[Table, Array]
    rebuild_carry: Callable[[Mapping[Node, Array], Mapping[Table, Array]], Any]

    @property
    def written_tables(self) -> list[Table]:
        """Each table that the step changes, once."""
        tables = [store.table for store in self.stores] + list(self.rewrites)
        return list(dict.fromkeys(tables))

    @property
    def roots(self) -> list[Node]:
        """What must be computed before any table changes. That includes what a rewrite uses alike for all entries."""
        per_entry = {self.loop_index}
        same_for_all_entries = []
        for node in topological_order(self.rewrites.values()):
            if per_entry.intersection(node.args):
                per_entry.add(node)
            elif node is not self.loop_index:
                same_for_all_entries.append(node)
        return [*self.registers.values(), *store_operands(self.stores), *same_for_all_entries]


def store_operands(stores: Iterable[Store]) -> list[Node]:
    """The index and the value of each store."""
    return [node for store in stores for node in (store.flat_index, store.value)]


def topological_order(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The roots and what they depend on, each after its arguments, without those `known`."""
    seen = set(known)
    result = []
    # Depth first, with a stack because a graph can be deeper than Python's recursion limit.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, args_are_done = stack.pop()
        if args_are_done:
            result.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return result


def evaluate_with_lax(node: Node, *args: Array) -> Array:
    """An arithmetic node's value, from those of its arguments, which are arrays of equal shape."""
    if node.op in ("convert_element_type", "bitcast_convert_type"):
        return getattr(lax, node.op)(args[0], node.dtype)
    if node.op == "round_to_even":
        return lax.round(args[0], lax.RoundingMethod.TO_NEAREST_EVEN)
    if node.op in ("and", "or", "xor", "not"):
        return getattr(lax, f"bitwise_{node.op}")(*args)
    return getattr(lax, node.op)(*args)


def build(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, rules: Rules | None = None) -> Program:
    """Trace `step`, taking the arguments of `Repeat`. Raises `Unsupported` if it cannot run as lanes."""
    param_leaves = jax.tree.leaves(params)
    carry_leaves = jax.tree.leaves(carry)
    invariants = [Invariant(jnp.asarray(leaf), flag) for leaf, flag in zip(param_leaves, per_run, strict=True)]
    if any(keys.is_key(leaf) for leaf in (*carry_leaves, *param_leaves)):
        raise Unsupported("a random key kept between steps")
    jaxpr = jax.make_jaxpr(step)(
        with_leaves(params, [jax.ShapeDtypeStruct(value.shape, value.array.dtype) for value in invariants]),
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), carry),
    )

    def interpret(in_table: list[bool]) -> tuple[Memory, list[Value], list[Value]]:
        """The memory, and the carry's leaves before and after the step. `in_table` has a flag for each leaf."""
        memory = Memory(Graph())
        inputs: list[Value] = []
        for number, leaf in enumerate(carry_leaves):
            inputs.append(_as_table(leaf) if in_table[number] else _as_registers(memory.graph, leaf, number))
        outputs = Interpreter(memory, rules or {}).run(jaxpr, [*invariants, *inputs])
        return memory, inputs, outputs

    # Where an array belongs depends on how the step uses it. A first pass, with all but scalars in tables, finds out.
    first_placement = [math.prod(leaf.shape[1:]) > 1 for leaf in carry_leaves]
    memory, inputs, outputs = interpret(first_placement)
    placement = [_belongs_in_table(value) for value in inputs]
    if placement != first_placement:
        memory, inputs, outputs = interpret(placement)
    return _assemble(memory, carry, inputs, outputs)


def _as_table(leaf: Array) -> LazyArray:
    """One run's part of a leaf of the carry, as a new table."""
    shape = leaf.shape[1:]
    return view_of(Table(math.prod(shape), np.dtype(leaf.dtype), per_run=True), shape)


def _as_registers(graph: Graph, leaf: Array, leaf_number: int) -> np.ndarray:
    """One run's part of a leaf of the carry, as an input node for each entry."""
    positions = flat_positions(leaf.shape[1:])
    return map_to_nodes(lambda position: graph.node("input", (), leaf.dtype, (leaf_number, position)), positions)


def _table_of(value: Value) -> Table | None:
    return value.base if isinstance(value, LazyArray) and isinstance(value.base, Table) else None


def _belongs_in_table(value: Value) -> bool:
    """Whether an input of the first pass is too large for registers, or is only indexed, and at times by data."""
    table = _table_of(value)
    if table is None:
        return False
    return table.size > _LARGEST_IN_REGISTERS or (table.dynamically_indexed and not table.used_whole)


def _assemble(memory: Memory, carry: Any, inputs: list[Value], outputs: list[Value]) -> Program:
    """The program that takes the carry's leaves from `inputs` to `outputs`."""
    leaves = jax.tree.leaves(carry)
    runs = len(leaves[0])
    loop_index = memory.graph.node("loop_index", (), INDEX, bounds=Range(0, 2**31 - 1))
    registers: dict[Node, Node] = {}
    initial: dict[Node, Array] = {}
    stores: list[Store] = []
    rewrites: dict[Table, Node] = {}
    tables: dict[Table, Array] = {}
    for leaf, before, after in zip(leaves, inputs, outputs, strict=True):
        flat_leaf = leaf.reshape(runs, -1)
        table = _table_of(before)
        if table is None:
            registers |= zip(memory.nodes(before).flat, memory.nodes(after).flat, strict=True)
            initial |= zip(memory.nodes(before).flat, jnp.unstack(flat_leaf, axis=1), strict=True)
            continue
        tables[table] = flat_leaf
        if isinstance(after, LazyArray) and after.base is table:
            stores += [Store(table, write.flat_index, write.value) for write in after.writes]
        else:
            rewrites[table] = memory.read(after, loop_index)
    if len(registers) > MAX_REGISTERS:
        raise Unsupported(f"{len(registers)} values kept between steps outside tables (the limit is {MAX_REGISTERS})")

    # Add the invariants and the read-only tables, but only those that the step's results depend on.
    for node in topological_order([*registers.values(), *rewrites.values(), *store_operands(stores)]):
        if node.op == "input" and node not in initial:
            invariant, position = node.detail
            column = invariant.array.reshape(runs if invariant.per_run else 1, -1)[:, position]
            initial[node] = jnp.broadcast_to(column, (runs,))
        elif node.op == "load" and node.detail not in tables:
            read_only = node.detail
            shape = (runs, -1) if read_only.per_run else (-1,)
            tables[read_only] = jnp.asarray(memory.contents[read_only]).reshape(shape)

    def rebuild_carry(last_values: Mapping[Node, Array], contents: Mapping[Table, Array]) -> Any:
        def rebuild_leaf(leaf: Array, value: Value) -> Array:
            if (table := _table_of(value)) is not None:
                return contents.get(table, leaf).reshape(leaf.shape)
            columns = [last_values[node] for node in memory.nodes(value).flat]
            return jnp.stack(columns, axis=1).reshape(leaf.shape) if columns else leaf

        return with_leaves(carry, map(rebuild_leaf, leaves, inputs))

    return Program(runs, registers, stores, rewrites, loop_index, initial, tables, rebuild_carry)
