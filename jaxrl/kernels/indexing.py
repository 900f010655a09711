"""Reads and writes at positions that depend on data, with JAX's rules for positions out of range."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxrl.kernels import indices, loops, rearranging, tables
from jaxrl.kernels.graph import BOOL, INDEX, Node, Unsupported
from jaxrl.kernels.indices import Index, Shape
from jaxrl.kernels.values import MAX_UNROLLED, Memory, Scalars, Value, base_and_writes, computed, write

# The scalar operation with which each primitive combines the old entry and the update. None overwrites.
SCATTERS = {
    "scatter": None, "scatter-add": "add", "scatter-sub": "sub", "scatter-mul": "mul",
    "scatter-min": "min", "scatter-max": "max",
}  # fmt: skip

# Every read goes through all the pending writes, so beyond this many they are stored.
_MAX_PENDING_WRITES = 2 * MAX_UNROLLED
# A small array that is read at more places than this is put in a table, to save the selects.
_MAX_READS_BY_SELECTS = 8


def _window(memory: Memory, shape: Shape, starts: Sequence[Node], sizes: Sequence[int]) -> tuple[Index, Node]:
    """Where a block of `sizes` begins once it is clamped to fit in `shape`, and whether it fitted as it was."""
    corner = []
    was_in_range = memory.constant(True, BOOL)
    for start, length, size in zip(starts, shape, sizes, strict=True):
        if start.dtype.itemsize < INDEX.itemsize:
            # A narrow type might not hold the upper limit of the clamp.
            start = memory.convert(start, INDEX)
        safe_start = memory.clamp(start, 0, length - size)
        if safe_start is not start:
            was_in_range = memory.apply("and", was_in_range, memory.apply("eq", safe_start, start))
        corner.append(indices.as_position(memory.convert(safe_start, INDEX)))
    return tuple(corner), was_in_range


def _offset(memory: Memory, corner: Index, offset: Index) -> Index:
    return tuple(indices.weighted_sum(memory, pair, (1, 1)) for pair in zip(corner, offset, strict=True))


def dynamic_slice(operand: Value, starts: Sequence[Node], shape: Shape) -> Value:
    corner, _ = _window(operand.memory, operand.shape, starts, shape)
    return rearranging.strided(operand, shape, corner)


def _write_each(operand: Value, shape: Shape, inputs: list[Value], change: Callable[[Value, Index], Value]) -> Value:
    """`operand = change(operand, index)` for each index of `shape`. `inputs` are what else `change` reads."""
    # Were they computed inside the loop, from the table as it was, the table would have to be copied.
    tables.compute_once(inputs)
    (result,) = loops.for_each(operand.memory, shape, lambda index, carry: [change(carry[0], index)], [operand])
    _, writes = base_and_writes(result)
    return tables.stored(result) if len(writes) > _MAX_PENDING_WRITES else result


def dynamic_update_slice(operand: Value, update: Value, starts: Sequence[Node]) -> Value:
    if update.shape == operand.shape:
        return update
    corner, _ = _window(operand.memory, operand.shape, starts, update.shape)

    def change(array: Value, index: Index) -> Value:
        return write(array, _offset(operand.memory, corner, index), update.at(index))

    return _write_each(operand, update.shape, [update], change)


def _accessor(
    operand_shape: Shape,
    places: Value,
    shape: Shape,
    dimensions: lax.GatherDimensionNumbers | lax.ScatterDimensionNumbers,
) -> Callable[[Index], tuple[Index, Node]]:
    """From an index of a gather's result or of a scatter's updates, to the operand's, and whether it was in range."""
    # The two kinds of dimension numbers hold the same five things in the same order.
    window_axes, collapsed_axes, indexed_axes, operand_batch_axes, places_batch_axes = dimensions
    memory = places.memory
    axes = range(len(operand_shape))
    operand_window_axes = [axis for axis in axes if axis not in (*collapsed_axes, *operand_batch_axes)]
    window_axis_of = dict(zip(operand_window_axes, window_axes, strict=True))
    sizes = [shape[window_axis_of[axis]] if axis in window_axis_of else 1 for axis in axes]

    def access(index: Index) -> tuple[Index, Node]:
        batch = tuple(position for axis, position in enumerate(index) if axis not in window_axes)
        starts = [memory.constant(0) for _ in axes]
        for component, axis in enumerate(indexed_axes):
            starts[axis] = places.at((*batch, component))
        for axis, places_axis in zip(operand_batch_axes, places_batch_axes, strict=True):
            starts[axis] = indices.as_node(memory, batch[places_axis])
        corner, was_in_range = _window(memory, operand_shape, starts, sizes)
        offset = tuple(index[window_axis_of[axis]] if axis in window_axis_of else 0 for axis in axes)
        return _offset(memory, corner, offset), was_in_range

    return access


def gather(operand: Value, places: Value, shape: Shape, params: dict[str, Any]) -> Value:
    memory = operand.memory
    if isinstance(operand, Scalars) and math.prod(places.shape[:-1]) > _MAX_READS_BY_SELECTS:
        operand = tables.stored(operand)
    elif 2 * math.prod(shape) > operand.size:
        tables.compute_once([operand])
    access = _accessor(operand.shape, places, shape, params["dimension_numbers"])

    def entry(index: Index) -> Node:
        source, was_in_range = access(index)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return memory.where(was_in_range, operand.at(source), memory.constant(params["fill_value"], operand.dtype))
        return operand.at(source)

    return computed(shape, operand.dtype, entry, [operand, places])


def scatter(name: str, operand: Value, places: Value, updates: Value, params: dict[str, Any]) -> Value:
    combine = SCATTERS[name]
    if combine is None and params["update_jaxpr"] is not None:
        raise Unsupported("a function applied at an index")
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    access = _accessor(operand.shape, places, updates.shape, params["dimension_numbers"])

    def change(array: Value, index: Index) -> Value:
        target, was_in_range = access(index)
        entry = updates.at(index)
        if combine is not None:
            entry = operand.memory.apply(combine, array.at(target), entry)
        return write(array, target, entry, None if clips else was_in_range)

    return _write_each(operand, updates.shape, [updates], change)
