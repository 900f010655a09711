"""Repeating a step under plain XLA, on any device. Both functions are a `program.Repeat`."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.structs import with_leaves
from jaxrl.kernels.graph import Node, Unsupported
from jaxrl.kernels.program import Program, Step, build, operate, ordered
from jaxrl.kernels.values import Table

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MOST_REPEATED = 8
VECTOR = 32

# For compiling `repeat_lanes` on a CPU. XLA drops barriers before it fuses unless told not to, and its emitter
# for very small loops cannot take them.
CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
}


def repeat_vmapped(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
    """`vmap` over the step as written. Any step runs this way."""
    axes = with_leaves(params, [0 if flag else None for flag in per_run])
    return lax.fori_loop(0, count, lambda _, carry: jax.vmap(step, (axes, 0))(params, carry), carry)


def repeat_lanes(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
    """The lane program, in which each operation is on a vector over runs: several times faster on a CPU."""
    runs = len(jax.tree.leaves(carry)[0])
    if runs % VECTOR:
        # Leftover lanes, or a single vector of them, compile to code that rounds differently. A run would then
        # depend on the size of its batch.
        rows = jnp.minimum(jnp.arange(runs + -runs % VECTOR), runs - 1)
        flagged = zip(jax.tree.leaves(params), per_run, strict=True)
        params = with_leaves(params, [leaf[rows] if flag else leaf for leaf, flag in flagged])
        padded = repeat_lanes(step, params, per_run, jax.tree.map(lambda leaf: leaf[rows], carry), count)
        return jax.tree.map(lambda leaf: leaf[:runs], padded)
    program = build(step, params, per_run, carry)
    if any(table.per_run and table.size * program.runs >= 2**31 for table in program.tables):
        raise Unsupported("tables of 2³¹ entries or more in one batch")
    kept = _worth_keeping(program)
    flat = {table: contents.reshape(-1) for table, contents in program.tables.items()}

    def advance(_: Array, state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        tables = flat | dict(zip(program.written, state[1], strict=True))
        values = program.initial | dict(zip(program.registers, state[0], strict=True))
        for node in ordered(program.roots, values):
            result = _compute(node, values, tables, (program.runs,))
            values[node] = lax.optimization_barrier(result) if node in kept else result
        tables |= {table: _rewritten(program, table, values, tables) for table in program.rewrites}
        for table, index, value in program.stores:
            at = tables[table].at[_address(table, values[index])]
            tables[table] = at.set(values[value], unique_indices=True, **_UNCHECKED)
        return [values[node] for node in program.registers.values()], [tables[table] for table in program.written]

    start = [program.initial[node] for node in program.registers], [flat[table] for table in program.written]
    registers, tables = lax.fori_loop(0, count, advance, start)
    return program.rebuild(
        dict(zip(program.registers, registers, strict=True)), dict(zip(program.written, tables, strict=True))
    )


def _worth_keeping(program: Program) -> set[Node]:
    """The values to store rather than compute again.

    On a CPU, XLA makes a loop for each result and copies into each all the cheap operations that lead to it. For a
    step with many results, that multiplies the arithmetic by up to ten.
    """
    nodes = ordered(program.roots, program.initial)
    cost: dict[Node, int] = {}
    for node in nodes:
        cost[node] = 0 if node.is_constant else 1 + sum(cost.get(arg, 0) for arg in node.args)
    results = {*program.registers.values(), *(node for _, *written in program.stores for node in written)}
    loops: dict[Node, set[Node]] = collections.defaultdict(set)
    kept = set()
    for node in reversed(nodes):
        own_loop = node in results or node.op == "load"
        if (len(loops[node]) + own_loop - 1) * cost[node] > _MOST_REPEATED:
            kept.add(node)
        for arg in node.args:
            loops[arg] |= {node} if own_loop or node in kept else loops[node]
    return kept


def _address(table: Table, index: Array) -> Array:
    return index + lax.broadcasted_iota(index.dtype, index.shape, 0) * table.size if table.per_run else index


def _compute(node: Node, values: Mapping[Node, Array], tables: Mapping[Table, Array], shape: tuple[int, ...]) -> Array:
    if node.is_constant:
        return lax.full(shape, node.detail, node.dtype)
    if node.op == "entry":
        return lax.broadcasted_iota(node.dtype, shape, 1)
    args = [
        values[arg] if values[arg].shape == shape else lax.broadcast_in_dim(values[arg], shape, [0])
        for arg in node.args
    ]
    if node.op != "load":
        return operate(node, *args)
    if node.args[0].op == "entry":
        return jnp.broadcast_to(tables[node.detail].reshape(-1, shape[1]), shape)
    return tables[node.detail].at[_address(node.detail, args[0])].get(**_UNCHECKED)


def _rewritten(program: Program, table: Table, values: dict[Node, Array], tables: Mapping[Table, Array]) -> Array:
    values, shape = dict(values), (program.runs, table.size)
    for node in ordered([program.rewrites[table]], values):
        values[node] = _compute(node, values, tables, shape)
    return jnp.broadcast_to(values[program.rewrites[table]].reshape(program.runs, -1), shape).reshape(-1)
