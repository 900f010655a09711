"""Repeating a step under plain XLA. Each public function applies a step `count` times, as a `program.Repeat`."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.structs import with_leaves
from jaxrl.kernels.graph import Node, Unsupported
from jaxrl.kernels.program import Program, Step, build, evaluate_with_lax, store_operands, topological_order
from jaxrl.kernels.values import Table

# The lane program has already brought every index into range.
_NO_BOUNDS_CHECKS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
# A value is stored if computing it again wherever it is used would take more operations than this.
_MAX_RECOMPUTED = 8
# Beyond either of these, `vmap` is faster than the lane program: the entries in a run's table, and XLA's loops.
_LARGEST_TABLE = 512
_MAX_LOOPS = 72
# The lane program pads the number of runs to a multiple of this.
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


class _LoopState(NamedTuple):
    registers: list[Array]  # each [run]
    written_tables: list[Array]  # each [entry · run]


def repeat_lanes(
    step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array, only_if_faster: bool = True
) -> Any:
    """The step as scalar operations, each on a vector with a lane for each run: several times faster on a CPU."""
    runs = len(jax.tree.leaves(carry)[0])
    if runs % VECTOR:
        # Leftover lanes, or a single vector of them, compile to code that rounds differently. A run would then
        # depend on the size of its batch. So the batch is padded with copies of its last run.
        padding = -runs % VECTOR
        rows = jnp.minimum(jnp.arange(runs + padding), runs - 1)
        leaves_and_flags = zip(jax.tree.leaves(params), per_run, strict=True)
        params = with_leaves(params, [leaf[rows] if flag else leaf for leaf, flag in leaves_and_flags])
        carry = jax.tree.map(lambda leaf: leaf[rows], carry)
        carry = repeat_lanes(step, params, per_run, carry, count, only_if_faster)
        return jax.tree.map(lambda leaf: leaf[:runs], carry)
    program = build(step, params, per_run, carry)
    nodes = topological_order(program.roots, program.initial)
    if program.rewrites:
        raise Unsupported("whole tables at every step")
    if only_if_faster and _is_slower_than_vmap(program, nodes):
        raise Unsupported("more state than suits lanes on a CPU")
    # XLA does not fuse across an optimisation barrier, so it computes such a value once and stores it.
    needs_barrier = _worth_storing(program, nodes) | set(filter(_narrows_an_integer, nodes))
    # As [entry, run], runs that are in the same state share cache lines.
    flat_tables = {table: contents.T.reshape(-1) for table, contents in program.tables.items()}

    def entries(tables: Mapping[Table, Array], table: Table, index: Array) -> Any:
        """Each run's entry of a table, ready for `.get` or `.set`."""
        if table.per_run:
            index = index * runs + lax.iota(index.dtype, runs)
        return tables[table].at[index]

    def advance(_: Array, state: _LoopState) -> _LoopState:
        tables = flat_tables | dict(zip(program.written_tables, state.written_tables, strict=True))
        values = program.initial | dict(zip(program.registers, state.registers, strict=True))
        for node in nodes:
            args = [values[arg] for arg in node.args]
            if node.is_constant:
                result = lax.full((runs,), node.detail, node.dtype)
            elif node.op == "load":
                result = entries(tables, node.detail, *args).get(**_NO_BOUNDS_CHECKS)
            else:
                result = evaluate_with_lax(node, *args)
            values[node] = lax.optimization_barrier(result) if node in needs_barrier else result
        for store in program.stores:
            targets = entries(tables, store.table, values[store.flat_index])
            tables[store.table] = targets.set(values[store.value], unique_indices=True, **_NO_BOUNDS_CHECKS)
        return _LoopState(
            registers=[values[node] for node in program.registers.values()],
            written_tables=[tables[table] for table in program.written_tables],
        )

    first = _LoopState(
        registers=[program.initial[node] for node in program.registers],
        written_tables=[flat_tables[table] for table in program.written_tables],
    )
    last = lax.fori_loop(0, count, advance, first)
    registers = dict(zip(program.registers, last.registers, strict=True))
    contents = [flat.reshape(-1, runs).T for flat in last.written_tables]
    return program.rebuild_carry(registers, dict(zip(program.written_tables, contents, strict=True)))


def _is_slower_than_vmap(program: Program, nodes: list[Node]) -> bool:
    """XLA makes a loop over the runs for each register and each load, and a large table misses the cache in each."""
    loads = sum(node.op == "load" for node in nodes)
    loops = len(program.registers) + 2 * loads
    has_large_table = any(table.per_run and table.size > _LARGEST_TABLE for table in program.tables)
    return loops > _MAX_LOOPS or has_large_table


def _narrows_an_integer(node: Node) -> bool:
    """Such a conversion needs a barrier: jax 0.10's compiler crashes if it shares a loop with a bitwise operation."""
    if node.op != "convert_element_type":
        return False
    source = node.args[0].dtype
    target = node.dtype
    return source.kind in "iu" and target.kind in "iu" and target.itemsize < source.itemsize


def _worth_storing(program: Program, nodes: list[Node]) -> set[Node]:
    """The values to store rather than compute again. `nodes` are in topological order.

    On a CPU, XLA makes a loop for each result and copies into each all the cheap operations that lead to it. For a
    step with many results, that multiplies the arithmetic by up to ten.
    """
    # The number of operations that lead to each node.
    cost: dict[Node, int] = {}
    for node in nodes:
        cost[node] = 0 if node.is_constant else 1 + sum(cost.get(arg, 0) for arg in node.args)
    results = {*program.registers.values(), *store_operands(program.stores)}
    # The loops into which each node would be copied. A loop is known by the node that is its result.
    loops_using: dict[Node, set[Node]] = collections.defaultdict(set)
    to_store = set()
    for node in reversed(nodes):
        has_loop = node in results or node.op == "load"
        extra_copies = len(loops_using[node]) + has_loop - 1
        if extra_copies * cost[node] > _MAX_RECOMPUTED:
            to_store.add(node)
        computed_in = {node} if has_loop or node in to_store else loops_using[node]
        for arg in node.args:
            loops_using[arg] |= computed_in
    return to_store
