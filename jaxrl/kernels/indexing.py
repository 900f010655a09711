"""Reads and writes at positions that depend on data, with JAX's rules for positions out of range."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxrl.kernels.graph import BOOL, INDEX, Node, Unsupported
from jaxrl.kernels.values import MAX_SCALARS, Memory, Shape, Value

# The scalar operation with which each primitive combines the old entry and the update. None overwrites.
SCATTERS = {
    "scatter": None, "scatter-add": "add", "scatter-sub": "sub", "scatter-mul": "mul",
    "scatter-min": "min", "scatter-max": "max",
}  # fmt: skip


class Window:
    """A block of `sizes` in an array of `shape`. Its start indices depend on data, and are clamped so that it fits.

    `was_in_range` is true where none of them had to be clamped.
    """

    def __init__(self, memory: Memory, shape: Shape, starts: Sequence[Node], sizes: Sequence[int]) -> None:
        graph = memory.graph
        self._graph = graph
        self._strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self._flat_start = graph.constant(0)
        self.was_in_range = graph.constant(True, BOOL)
        for start, length, size, stride in zip(starts, shape, sizes, self._strides, strict=True):
            if start.dtype.itemsize < INDEX.itemsize:
                # A narrow type might not hold the upper limit of the clamp.
                start = graph.convert(start, INDEX)
            safe_start = graph.clamp(start, 0, length - size)
            if safe_start is not start:
                self.was_in_range = graph.apply("and", self.was_in_range, graph.apply("eq", safe_start, start))
            distance = graph.apply("mul", graph.convert(safe_start, INDEX), stride)
            self._flat_start = graph.apply("add", self._flat_start, distance)

    def flat_index(self, offset: Sequence[int]) -> Node:
        """The index in the whole array of the entry at `offset` in the window."""
        return self._graph.apply("add", self._flat_start, int(np.dot(offset, self._strides)))


def _positions(shape: Shape) -> Iterator[Shape]:
    count = math.prod(shape)
    if count > MAX_SCALARS:
        raise Unsupported(f"indexing {count:,} values at once (the limit is {MAX_SCALARS})")
    return np.ndindex(shape)


def dynamic_slice(memory: Memory, operand: Value, starts: Sequence[Value], shape: Shape) -> np.ndarray:
    window = Window(memory, operand.shape, [memory.nodes(start).item() for start in starts], shape)
    entries = [memory.read(operand, window.flat_index(offset)) for offset in _positions(shape)]
    return np.array(entries, object).reshape(shape)


def dynamic_update_slice(memory: Memory, operand: Value, update: Value, starts: Sequence[Value]) -> Value:
    window = Window(memory, operand.shape, [memory.nodes(start).item() for start in starts], update.shape)
    entries = memory.nodes(update)
    always = memory.graph.constant(True, BOOL)
    for offset in _positions(update.shape):
        operand = memory.write(operand, window.flat_index(offset), entries[offset], always)
    return operand


class _Access(NamedTuple):
    """One entry that a gather reads or a scatter writes."""

    position: Shape  # in the gather's result, or in the scatter's updates
    flat_index: Node  # in the operand, after clamping
    was_in_range: Node


def _accesses(
    memory: Memory,
    operand_shape: Shape,
    indices: Value,
    shape: Shape,
    dimensions: lax.GatherDimensionNumbers | lax.ScatterDimensionNumbers,
) -> Iterator[_Access]:
    """The access for each position in `shape`, which is that of a gather's result or of a scatter's updates."""
    # The two kinds of dimension numbers hold the same five things in the same order.
    window_axes, collapsed_axes, indexed_axes, operand_batch_axes, indices_batch_axes = dimensions
    graph = memory.graph
    rank = len(operand_shape)
    operand_window_axes = [axis for axis in range(rank) if axis not in (*collapsed_axes, *operand_batch_axes)]
    window_sizes = np.ones(rank, int)
    window_sizes[operand_window_axes] = [shape[axis] for axis in window_axes]
    index_nodes = memory.nodes(indices)

    @functools.cache
    def window_of(batch_position: Shape) -> Window:
        start_by_axis = dict(zip(indexed_axes, index_nodes[batch_position], strict=True))
        for operand_axis, indices_axis in zip(operand_batch_axes, indices_batch_axes, strict=True):
            start_by_axis[operand_axis] = graph.constant(batch_position[indices_axis])
        starts = [start_by_axis.get(axis, graph.constant(0)) for axis in range(rank)]
        return Window(memory, operand_shape, starts, list(window_sizes))

    for position in _positions(shape):
        batch_position = tuple(index for axis, index in enumerate(position) if axis not in window_axes)
        window = window_of(batch_position)
        offset = np.zeros(rank, int)
        offset[operand_window_axes] = [position[axis] for axis in window_axes]
        yield _Access(position, window.flat_index(list(offset)), window.was_in_range)


def gather(memory: Memory, operand: Value, indices: Value, shape: Shape, params: dict[str, Any]) -> np.ndarray:
    graph = memory.graph
    result = np.empty(shape, object)
    for access in _accesses(memory, operand.shape, indices, shape, params["dimension_numbers"]):
        entry = memory.read(operand, access.flat_index)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            entry = graph.where(access.was_in_range, entry, graph.constant(params["fill_value"], entry.dtype))
        result[access.position] = entry
    return result


def scatter(memory: Memory, name: str, operand: Value, indices: Value, updates: Value, params: dict[str, Any]) -> Value:
    graph = memory.graph
    entries = memory.nodes(updates)
    combine = SCATTERS[name]
    if combine is None and params["update_jaxpr"] is not None:
        raise Unsupported("a function applied at an index")
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    for access in _accesses(memory, operand.shape, indices, updates.shape, params["dimension_numbers"]):
        entry = entries[access.position]
        if combine is not None:
            entry = graph.apply(combine, memory.read(operand, access.flat_index), entry)
        condition = graph.constant(True, BOOL) if clips else access.was_in_range
        operand = memory.write(operand, access.flat_index, entry, condition)
    return operand
