"""Repeating a step under plain XLA. Each public function is a `program.Repeat`."""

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
_MOST_ENTRIES, _MOST_LOOPS = 512, 72
VECTOR = 32

# For compiling these loops on a CPU, where each runs on a core of its own and XLA should not share it out. XLA drops
# barriers before it fuses unless told not to, and its emitter for very small loops cannot take them. It hands a
# sum to a library only above some size, which would make a run's rounding depend on the size of its batch.
CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander,small-while-loop-hoisting",
}
# For `fused`: a whole loop becomes one CUDA graph, whose independent kernels overlap and whose condition the
# host never has to read.
GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 1,
}


def repeat_vmapped(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
    """`vmap` over the step as written. Any step runs this way."""
    axes = with_leaves(params, [0 if flag else None for flag in per_run])
    return lax.fori_loop(0, count, lambda _, carry: jax.vmap(step, (axes, 0))(params, carry), carry)


def repeat_lanes(
    step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array, only_if_faster: bool = True
) -> Any:
    """The lane program, in which each operation is on a vector over runs: several times faster on a CPU."""
    runs = len(jax.tree.leaves(carry)[0])
    if runs % VECTOR:
        # Leftover lanes, or a single vector of them, compile to code that rounds differently. A run would then
        # depend on the size of its batch.
        rows = jnp.minimum(jnp.arange(runs + -runs % VECTOR), runs - 1)
        flagged = zip(jax.tree.leaves(params), per_run, strict=True)
        params = with_leaves(params, [leaf[rows] if flag else leaf for leaf, flag in flagged])
        padded = repeat_lanes(
            step, params, per_run, jax.tree.map(lambda leaf: leaf[rows], carry), count, only_if_faster
        )
        return jax.tree.map(lambda leaf: leaf[:runs], padded)
    program = build(step, params, per_run, carry)
    nodes = ordered(program.roots, program.initial)
    if program.rewrites:
        raise Unsupported("whole tables at every step")
    # Each register and load is a loop of its own, and a large table misses the cache at each.
    loops = len(program.registers) + 2 * sum(node.op == "load" for node in nodes)
    large = any(table.per_run and table.size > _MOST_ENTRIES for table in program.tables)
    if only_if_faster and (loops > _MOST_LOOPS or large):
        raise Unsupported("more state than suits lanes on a CPU")
    kept = _worth_keeping(program, nodes) | set(filter(_narrows, nodes))
    # As [entry, run], runs that are in the same state share cache lines.
    flat = {table: contents.T.reshape(-1) for table, contents in program.tables.items()}

    def at(tables: Mapping[Table, Array], table: Table, index: Array) -> Any:
        return tables[table].at[index * runs + lax.iota(index.dtype, runs) if table.per_run else index]

    def advance(_: Array, state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        tables = flat | dict(zip(program.written, state[1], strict=True))
        values = program.initial | dict(zip(program.registers, state[0], strict=True))
        for node in nodes:
            args = [values[arg] for arg in node.args]
            if node.is_constant:
                result = lax.full((runs,), node.detail, node.dtype)
            else:
                result = at(tables, node.detail, *args).get(**_UNCHECKED) if node.op == "load" else operate(node, *args)
            values[node] = lax.optimization_barrier(result) if node in kept else result
        for table, index, value in program.stores:
            tables[table] = at(tables, table, values[index]).set(values[value], unique_indices=True, **_UNCHECKED)
        return [values[node] for node in program.registers.values()], [tables[table] for table in program.written]

    start = [program.initial[node] for node in program.registers], [flat[table] for table in program.written]
    registers, tables = lax.fori_loop(0, count, advance, start)
    return program.rebuild(
        dict(zip(program.registers, registers, strict=True)),
        {table: contents.reshape(-1, runs).T for table, contents in zip(program.written, tables, strict=True)},
    )


def _narrows(node: Node) -> bool:
    """The compiler of jax 0.10 crashes on a bitwise operation in one loop with an integer's loss of its upper bits."""
    if node.op != "convert_element_type" or not {node.dtype.kind, node.args[0].dtype.kind} <= set("iu"):
        return False
    return node.dtype.itemsize < node.args[0].dtype.itemsize


def _worth_keeping(program: Program, nodes: list[Node]) -> set[Node]:
    """The values to store rather than compute again.

    On a CPU, XLA makes a loop for each result and copies into each all the cheap operations that lead to it. For a
    step with many results, that multiplies the arithmetic by up to ten.
    """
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
