"""The lane program as one Pallas Mosaic GPU kernel: a thread for each run, with the time loop inside.

Registers stay in registers. A run's tables are laid out [entry, lane], so that no two threads share a memory bank,
and live in shared memory as far as they fit. A thread touches only its own column, so the kernel has no barriers.
Everything in memory is an int32 word. With `teams`, a lane is a warp rather than a thread.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.kernels import intrinsics
from jaxrl.kernels.graph import BOOL, Node, Unsupported
from jaxrl.kernels.intrinsics import LANES, WIDTH
from jaxrl.kernels.program import Program, operate, ordered
from jaxrl.kernels.values import Table

# 96 KiB a block, which leaves room for two blocks on each multiprocessor of an H100.
_SHARED_ENTRIES = 192
_TYPES = {np.dtype(name) for name in ("bool", "int32", "uint32", "float32")}


def run(program: Program, count: Array, team: int = 1) -> Any:
    """The carry after `count` steps, with `team` threads for each lane."""
    runs, written, in_block = program.runs, program.written, WIDTH // team
    for node in ordered([*program.initial, *program.roots, *program.rewrites.values()]):
        if node.dtype not in _TYPES:
            raise Unsupported(f"the operation {node.op!r} on {node.dtype} (kernels take bool and 32-bit numbers)")
        if team > 1 and node.op == "load" and node.detail in written:
            raise Unsupported("a table that a team both reads and writes")
    blocks = -(-runs // in_block)
    on_chip = _fitting(table for table in program.tables if table.per_run and team == 1)

    def padded(array: Array) -> Array:
        # Spare lanes repeat the last run, so they too hold valid data.
        return jnp.pad(_encode(array), [(0, blocks * in_block - runs)] + [(0, 0)] * (array.ndim - 1), mode="edge")

    # Tables are changed in place. Pallas takes any inline access for a write, so read-only ones are references too.
    in_memory = {
        table: jax.new_ref(
            padded(values).reshape(blocks, in_block, -1).swapaxes(1, 2) if table.per_run else _encode(values)
        )
        for table, values in program.tables.items()
    }

    def kernel(count_ref: Any, inputs: Any, outputs: Any, *scratch: Any) -> None:
        block = lax.axis_index("block")
        lanes = pl.ds(block * WIDTH, WIDTH)
        sources = {table: ref.at[block] if table.per_run else ref for table, ref in in_memory.items()}
        homes = sources | dict(zip(on_chip, scratch, strict=True))
        words = {
            node: plgpu.load(inputs.at[row, lanes], layout=LANES, optimized=False)  # type: ignore[call-arg]
            for row, node in enumerate(program.initial)
        }
        for table in on_chip:
            _copy(sources[table], homes[table], table.size)

        def advance(_: Array, registers: list[Array]) -> list[Array]:
            return _step(program, words | dict(zip(program.registers, registers, strict=True)), homes)

        for row, word in enumerate(
            lax.fori_loop(0, count_ref[0], advance, [words[node] for node in program.registers])
        ):
            outputs[row, lanes] = word
        for table in on_chip:
            if table in written:
                _copy(homes[table], sources[table], table.size)

    launch = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((max(len(program.registers), 1), blocks * WIDTH), jnp.int32),
        scratch_types=[plgpu.SMEM((table.size, WIDTH), jnp.int32) for table in on_chip],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
    )
    columns = [padded(column) for column in program.initial.values()] or [jnp.zeros(blocks * in_block, jnp.int32)]
    registers = launch(jnp.reshape(count, 1).astype(jnp.int32), jnp.repeat(jnp.stack(columns), team, axis=1))[:, ::team]
    return program.rebuild(
        {node: _decode(registers[row, :runs], node.dtype) for row, node in enumerate(program.registers)},
        {
            table: _decode(in_memory[table][...].swapaxes(1, 2).reshape(-1, table.size)[:runs], table.dtype)
            for table in written
        },
    )


def _fitting(tables: Iterable[Table]) -> list[Table]:
    """The tables to keep in shared memory, smallest first."""
    by_size = sorted(tables, key=lambda table: table.size)
    totals = np.cumsum([table.size for table in by_size])
    return [table for table, total in zip(by_size, totals, strict=True) if total <= _SHARED_ENTRIES]


def _encode(value: Array) -> Array:
    return value.astype(jnp.int32) if value.dtype == BOOL else lax.bitcast_convert_type(value, jnp.int32)


def _decode(word: Array, dtype: Any) -> Array:
    return word != 0 if dtype == BOOL else lax.bitcast_convert_type(word, dtype)


def _splat(value: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast(value, (WIDTH,)), LANES)


def _copy(source: Any, target: Any, entries: int) -> None:
    @pl.loop(0, entries)
    def _(entry: Array) -> None:
        index = _splat(entry)
        intrinsics.store(target, index, intrinsics.load(source, index))


def _compute(roots: Iterable[Node], values: dict[Node, Array], homes: Mapping[Table, Any]) -> None:
    for node in ordered(roots, values):
        args = [values[arg] for arg in node.args]
        if node.is_constant:
            values[node] = _splat(node.detail)
        elif node.op == "load":
            values[node] = _decode(intrinsics.load(homes[node.detail], *args), node.dtype)
        elif node.op == "team_dot":
            table, stride = node.detail
            values[node] = intrinsics.team_dot(homes[table], stride, *args)
        elif node.op == "member":
            values[node] = intrinsics.member(_splat(np.int32(0)))
        elif node.op == "convert_element_type" and node.args[0].dtype.kind == "f":
            values[node] = intrinsics.to_integer(args[0], node.dtype)
        elif node.op == "not" and node.dtype == BOOL:
            # Pallas would go by way of int32, and Mosaic cannot narrow that to one bit.
            values[node] = lax.bitwise_xor(args[0], _splat(np.True_))
        elif node.op in intrinsics.ARITHMETIC:
            values[node] = intrinsics.ARITHMETIC[node.op](*args)
        else:
            values[node] = operate(node, *args)


def _step(program: Program, words: Mapping[Node, Array], homes: Mapping[Table, Any]) -> list[Array]:
    values = {node: _decode(word, node.dtype) for node, word in words.items()}
    _compute(program.roots, values, homes)
    # A rewritten entry depends on tables of the same size at the same entry, so one pass serves each size.
    for size in dict.fromkeys(table.size for table in program.rewrites):
        rewrites = {table: node for table, node in program.rewrites.items() if table.size == size}

        @pl.loop(0, size)
        def _(entry: Array, rewrites: dict[Table, Node] = rewrites) -> None:
            here = values | {program.entry: _splat(entry)}
            _compute(rewrites.values(), here, homes)
            for table, node in rewrites.items():
                intrinsics.store(homes[table], here[program.entry], _encode(here[node]))

    for table, index, value in program.stores:
        intrinsics.store(homes[table], values[index], _encode(values[value]))
    return [_encode(values[node]) for node in program.registers.values()]
