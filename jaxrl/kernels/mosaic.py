"""The lane program as one Pallas Mosaic GPU kernel.

A lane executes one run. It is a thread, or a whole warp if the step has a perceptron from `warp_perceptron`.

A run's tables live in shared memory as far as they fit, laid out [entry, lane] so that no two threads share a bank. In
main memory that layout suits a table that all lanes read at the same place. One that each reads at a place of its own
is laid out [lane, entry], so that neighbouring entries come in one fetch. Lanes never wait for each other.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from jaxrl.kernels import mlir_arithmetic
from jaxrl.kernels.cards import Card
from jaxrl.kernels.graph import BOOL, INDEX, Node, Table
from jaxrl.kernels.mlir_program import Place, Writer
from jaxrl.kernels.program import Program
from jaxrl.kernels.schedule import For, Load, walk

BLOCK_THREADS = 128
_WORD_BYTES = 4


def run(program: Program, card: Card, threads_per_lane: int = 1) -> Any:
    """The last carry."""
    runs = program.runs
    lanes_per_block = BLOCK_THREADS // threads_per_lane
    blocks = pl.cdiv(runs, lanes_per_block)
    on_chip: list[Table] = []
    if threads_per_lane == 1:
        program, on_chip = _using_shared_memory(program, card.shared_bytes // (BLOCK_THREADS * _WORD_BYTES))
    own = [table for table in program.contents if table.per_run]
    own += [table for table in program.scratch if table not in on_chip]
    scattered = _read_at_own_places(program)
    by_entry = [table for table in own if table not in scattered]
    by_lane = [table for table in own if table in scattered]
    common = [table for table in program.contents if not table.per_run]
    loaded = {access.table for access, _ in program.accesses if isinstance(access, Load)}

    def write_statements(
        _: mgpu.LaunchContext, entry_memory: Any, lane_memory: Any, common_memory: Any, chip_memory: Any
    ) -> None:
        block = gpu.block_id(gpu.Dimension.x)
        lane = arith.divui(mlir_arithmetic.thread_number(), mlir_arithmetic.index_constant(threads_per_lane))
        chip_memory = _hide_from_alias_analysis(chip_memory)
        places = {table: Place(entry_memory, start, [block], [lane]) for table, start in _starts(by_entry)}
        places |= {table: Place(lane_memory, start, [block, lane]) for table, start in _starts(by_lane)}
        places |= {table: Place(common_memory, start) for table, start in _starts(common)}
        places |= {table: Place(chip_memory, start, after=[lane]) for table, start in _starts(on_chip)}
        Writer(places, loaded if threads_per_lane > 1 else ()).write(program.statements)

    def lane_words(table: Table) -> Array:
        """[block, lane, entry]. Spare lanes repeat the last run, so that they too hold valid data."""
        if table.is_scratch:
            return jnp.zeros((blocks, lanes_per_block, table.size), jnp.int32)
        words = _to_words(program.contents[table]).reshape(runs, table.size)
        padded = jnp.pad(words, [(0, blocks * lanes_per_block - runs), (0, 0)], mode="edge")
        return padded.reshape(blocks, lanes_per_block, table.size)

    def end_to_end(tables: Sequence[Table]) -> Array:
        """[block, lane, entry], with at least one entry."""
        return jnp.concatenate(list(map(lane_words, tables or [Table(1, INDEX, is_scratch=True)])), axis=2)

    if not program.written:
        return program.rebuild_carry({})
    # The runs' tables change in place. Pallas takes any inline access for a write, so the others are a reference too.
    entry_ref = jax.new_ref(end_to_end(by_entry).swapaxes(1, 2))
    lane_ref = jax.new_ref(end_to_end(by_lane))
    common_ref = jax.new_ref(jnp.concatenate([_to_words(program.contents[table]).ravel() for table in common]))

    def kernel(chip_ref: Any) -> None:
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * 4)(write_statements)(entry_ref, lane_ref, common_ref, chip_ref)

    plgpu.kernel(
        kernel,
        out_type=(),
        scratch_types=[plgpu.SMEM((max(sum(table.size for table in on_chip), 1), BLOCK_THREADS), jnp.int32)],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
    )()

    last_contents = {}
    for tables, last_words in (by_entry, entry_ref[...].swapaxes(1, 2)), (by_lane, lane_ref[...]):
        for table, start in _starts(tables):
            if table in program.written:
                words = last_words[:, :, start : start + table.size].reshape(-1, table.size)
                last_contents[table] = _from_words(words[:runs], table.dtype)
    return program.rebuild_carry(last_contents)


def _read_at_own_places(program: Program) -> set[Table]:
    """The tables that the loop uses only at places that depend on data, and so differ from lane to lane."""
    from_data: set[Node] = set()
    for statement, _ in walk(program.statements):
        if isinstance(statement, Load):
            from_data.add(statement.node)
        elif isinstance(statement, For):
            from_data.update(node for each in statement.scalars for node in (each.current, each.final))
        elif isinstance(statement, Node) and not from_data.isdisjoint(statement.args):
            from_data.add(statement)
    at_own_places: set[Table] = set()
    at_same_places: set[Table] = set()
    for access, depth in program.accesses:
        index = access.node.args[1] if isinstance(access, Load) else access.flat_index
        if depth > 0:
            (at_own_places if index in from_data else at_same_places).add(access.table)
    return at_own_places - at_same_places


def _starts(tables: Sequence[Table]) -> Iterable[tuple[Table, int]]:
    """Where each table begins, when they are laid end to end."""
    return zip(tables, itertools.accumulate((table.size for table in tables), initial=0), strict=False)


def _using_shared_memory(program: Program, entries: int) -> tuple[Program, list[Table]]:
    """The program with as many of the loop's tables as fit in this many `entries` a run, smallest first, and those."""
    in_loop = dict.fromkeys(access.table for access, depth in program.accesses if depth > 0 and access.table.per_run)
    by_size = sorted(in_loop, key=lambda table: table.size)
    totals = itertools.accumulate(table.size for table in by_size)
    chosen = [table for table, total in zip(by_size, totals, strict=True) if total <= entries]
    staged = program.working_on_copies(table for table in chosen if not table.is_scratch)
    return staged, [table for table in staged.scratch if table in chosen or table not in program.scratch]


def _hide_from_alias_analysis(memory: Any) -> Any:
    """The same shared memory, at an address whose origin LLVM cannot see.

    Shared memory is declared to LLVM as an array of no bytes. It concludes that no two accesses there overlap, and
    moves loads past stores or drops the stores.
    """
    int32 = ir.IntegerType.get_signless(32)
    pointer = mgpu.utils.memref_ptr(memory)
    address: Any = llvm.inline_asm(int32, [llvm.ptrtoint(int32, pointer)], "mov.b32 $0, $1;", "=r,r")
    return mgpu.utils.ptr_as_memref(llvm.inttoptr(pointer.type, address), memory.type)


def _to_words(values: Array) -> Array:
    return values.astype(jnp.int32) if values.dtype == BOOL else lax.bitcast_convert_type(values, jnp.int32)


def _from_words(words: Array, dtype: DTypeLike) -> Array:
    return words != 0 if dtype == BOOL else lax.bitcast_convert_type(words, dtype)
