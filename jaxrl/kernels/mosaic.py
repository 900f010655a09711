"""The lane program as one Pallas Mosaic GPU kernel, with the time loop inside.

A lane executes one run. It is a thread, or a whole warp if the step has a perceptron from `warp_perceptron`.

Registers stay in registers. A run's tables are laid out [entry, lane], so that no two threads share a memory bank,
and live in shared memory as far as they fit. A thread touches only its own column, so the kernel has no barriers.
Everything in memory is an int32 word.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from jaxrl.kernels import intrinsics
from jaxrl.kernels.graph import BOOL, Node, Unsupported
from jaxrl.kernels.intrinsics import BLOCK_THREADS, ONE_PER_THREAD, Ref
from jaxrl.kernels.program import Program, evaluate_with_lax, topological_order
from jaxrl.kernels.values import Table

# The words of shared memory for each run: 96 KiB a block, which leaves room for two blocks on each multiprocessor
# of an H100.
_SHARED_ENTRIES = 192
_SUPPORTED_TYPES = {np.dtype(name) for name in ("bool", "int32", "uint32", "float32")}


def run(program: Program, count: Array, threads_per_lane: int = 1) -> Any:
    """The carry after `count` steps."""
    _require_supported(program, threads_per_lane)
    runs = program.runs
    written_tables = program.written_tables
    lanes_per_block = BLOCK_THREADS // threads_per_lane
    blocks = pl.cdiv(runs, lanes_per_block)
    lanes = blocks * lanes_per_block
    in_shared_memory: list[Table] = []
    if threads_per_lane == 1:
        in_shared_memory = _tables_for_shared_memory(table for table in program.tables if table.per_run)

    def to_lane_words(array: Array) -> Array:
        """[run, ...] to words, [lane, ...]. Spare lanes repeat the last run, so that they too hold valid data."""
        padding = [(0, lanes - runs)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(_to_words(array), padding, mode="edge")

    # Tables are changed in place. Pallas takes any inline access for a write, so read-only ones are references too.
    global_refs: dict[Table, Ref] = {}
    for table, contents in program.tables.items():
        if table.per_run:
            # [block, entry, lane]
            table_words = to_lane_words(contents).reshape(blocks, lanes_per_block, -1).swapaxes(1, 2)
        else:
            table_words = _to_words(contents)
        global_refs[table] = jax.new_ref(table_words)

    def kernel(count_ref: Ref, inputs_ref: Ref, outputs_ref: Ref, *shared_refs: Ref) -> None:
        """`inputs_ref` is [input node, thread], and `outputs_ref` is [register, thread]."""
        block = lax.axis_index("block")
        threads = pl.ds(block * BLOCK_THREADS, BLOCK_THREADS)
        block_refs = {table: ref.at[block] if table.per_run else ref for table, ref in global_refs.items()}
        table_refs = block_refs | dict(zip(in_shared_memory, shared_refs, strict=True))
        words = {
            node: plgpu.load(inputs_ref.at[row, threads], layout=ONE_PER_THREAD, optimized=False)  # type: ignore[call-arg]
            for row, node in enumerate(program.initial)
        }
        for table in in_shared_memory:
            _copy(block_refs[table], table_refs[table], table.size)

        def advance(_: Array, registers: list[Array]) -> list[Array]:
            return _step(program, words | dict(zip(program.registers, registers, strict=True)), table_refs)

        registers = lax.fori_loop(0, count_ref[0], advance, [words[node] for node in program.registers])
        for row, word in enumerate(registers):
            outputs_ref[row, threads] = word
        for table in in_shared_memory:
            if table in written_tables:
                _copy(table_refs[table], block_refs[table], table.size)

    # The kernel's input and output each have at least one row, even if the program needs none.
    launch = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((max(len(program.registers), 1), blocks * BLOCK_THREADS), jnp.int32),
        scratch_types=[plgpu.SMEM((table.size, BLOCK_THREADS), jnp.int32) for table in in_shared_memory],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
    )
    input_rows = [to_lane_words(values) for values in program.initial.values()] or [jnp.zeros(lanes, jnp.int32)]
    count = jnp.reshape(count, 1).astype(jnp.int32)
    # All the threads of a lane start with the same values, and end with the same values.
    inputs = jnp.repeat(jnp.stack(input_rows), threads_per_lane, axis=1)
    outputs = launch(count, inputs)[:, ::threads_per_lane]

    last_values = {node: _from_words(outputs[row, :runs], node.dtype) for row, node in enumerate(program.registers)}
    last_contents = {}
    for table in written_tables:
        by_lane = global_refs[table][...].swapaxes(1, 2).reshape(-1, table.size)
        last_contents[table] = _from_words(by_lane[:runs], table.dtype)
    return program.rebuild_carry(last_values, last_contents)


def _require_supported(program: Program, threads_per_lane: int) -> None:
    written_tables = program.written_tables
    for node in topological_order([*program.initial, *program.roots, *program.rewrites.values()]):
        if node.dtype not in _SUPPORTED_TYPES:
            raise Unsupported(f"the operation {node.op!r} on {node.dtype} (kernels take bool and 32-bit numbers)")
        # With no barriers, one thread of the lane could store an entry before another had loaded it.
        if threads_per_lane > 1 and node.op == "load" and node.detail in written_tables:
            raise Unsupported("a table that a warp both reads and writes")


def _tables_for_shared_memory(tables: Iterable[Table]) -> list[Table]:
    """As many of the tables as fit, smallest first."""
    by_size = sorted(tables, key=lambda table: table.size)
    totals = np.cumsum([table.size for table in by_size])
    return [table for table, total in zip(by_size, totals, strict=True) if total <= _SHARED_ENTRIES]


def _to_words(values: Array) -> Array:
    return values.astype(jnp.int32) if values.dtype == BOOL else lax.bitcast_convert_type(values, jnp.int32)


def _from_words(words: Array, dtype: DTypeLike) -> Array:
    return words != 0 if dtype == BOOL else lax.bitcast_convert_type(words, dtype)


def _splat(scalar: ArrayLike) -> Array:
    """The same scalar in every thread of the block."""
    return plgpu.layout_cast(lax.broadcast(scalar, (BLOCK_THREADS,)), ONE_PER_THREAD)


def _copy(source: Ref, target: Ref, entries: int) -> None:
    """Each thread copies its column of a table."""

    @pl.loop(0, entries)
    def _(entry: Array) -> None:
        index = _splat(entry)
        intrinsics.store(target, index, intrinsics.load(source, index))


def _emit(roots: Iterable[Node], values: dict[Node, Array], table_refs: Mapping[Table, Ref]) -> None:
    """Emits the operations that the roots need and that `values` lacks, and adds their results to `values`."""
    for node in topological_order(roots, values):
        args = [values[arg] for arg in node.args]
        if node.is_constant:
            values[node] = _splat(node.detail)
        elif node.op == "load":
            values[node] = _from_words(intrinsics.load(table_refs[node.detail], *args), node.dtype)
        elif node.op == "warp_dot":
            table, stride = node.detail
            values[node] = intrinsics.warp_dot(table_refs[table], stride, *args)
        elif node.op == "thread_in_warp":
            values[node] = intrinsics.thread_in_warp(_splat(np.int32(0)))
        elif node.op == "convert_element_type" and node.args[0].dtype.kind == "f":
            values[node] = intrinsics.to_integer(args[0], node.dtype)
        elif node.op == "not" and node.dtype == BOOL:
            # Pallas would go by way of int32, and Mosaic cannot narrow that to one bit.
            values[node] = lax.bitwise_xor(args[0], _splat(np.True_))
        elif node.op in intrinsics.ARITHMETIC:
            values[node] = intrinsics.ARITHMETIC[node.op](*args)
        else:
            values[node] = evaluate_with_lax(node, *args)


def _step(program: Program, words: Mapping[Node, Array], table_refs: Mapping[Table, Ref]) -> list[Array]:
    """Emits one step, from the word of each input node. Changes the tables, and gives the registers' new words."""
    values = {node: _from_words(word, node.dtype) for node, word in words.items()}
    _emit(program.roots, values, table_refs)
    # A rewritten entry depends on tables of the same size at the same entry, so one loop serves each size.
    for size in dict.fromkeys(table.size for table in program.rewrites):
        _rewrite_tables(program, size, values, table_refs)
    for store in program.stores:
        intrinsics.store(table_refs[store.table], values[store.flat_index], _to_words(values[store.value]))
    return [_to_words(values[node]) for node in program.registers.values()]


def _rewrite_tables(program: Program, size: int, values: dict[Node, Array], table_refs: Mapping[Table, Ref]) -> None:
    """Emits the loop that replaces every entry of the rewritten tables of this size."""
    rewrites = {table: node for table, node in program.rewrites.items() if table.size == size}

    @pl.loop(0, size)
    def _(entry: Array) -> None:
        index = _splat(entry)
        entry_values = values | {program.loop_index: index}
        _emit(rewrites.values(), entry_values, table_refs)
        for table, node in rewrites.items():
            intrinsics.store(table_refs[table], index, _to_words(entry_values[node]))
