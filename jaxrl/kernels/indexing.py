"""Reads and writes at positions that depend on data, with JAX's rules for positions out of range."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxrl.kernels.graph import BOOL, INDEX, Node, Unsupported
from jaxrl.kernels.values import MOST_CELLS, Memory, Value

Shape = tuple[int, ...]
SCATTERS = {
    "scatter": None, "scatter-add": "add", "scatter-sub": "sub", "scatter-mul": "mul",
    "scatter-min": "min", "scatter-max": "max",
}  # fmt: skip


class Window:
    """A block of an array whose corner depends on data, moved into range if need be."""

    def __init__(self, memory: Memory, shape: Shape, corner: Sequence[Node], sizes: Sequence[int]) -> None:
        graph = self._graph = memory.graph
        self._strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        self._start, self.was_in_range = graph.constant(0), graph.constant(True, BOOL)
        for start, length, size, stride in zip(corner, shape, sizes, self._strides, strict=True):
            # Narrow types could not hold the limit.
            start = start if start.dtype.itemsize >= INDEX.itemsize else graph.convert(start, INDEX)
            moved = graph.clamp(start, 0, length - size)
            if moved is not start:
                self.was_in_range = graph.apply("and", self.was_in_range, graph.apply("eq", moved, start))
            self._start = graph.apply("add", self._start, graph.apply("mul", graph.convert(moved, INDEX), stride))

    def index(self, offset: Sequence[int]) -> Node:
        return self._graph.apply("add", self._start, int(np.dot(offset, self._strides)))


def _positions(shape: Shape) -> Iterator[Shape]:
    if np.prod(shape) > MOST_CELLS:
        raise Unsupported(f"indexing {int(np.prod(shape)):,} values at once (the limit is {MOST_CELLS})")
    return np.ndindex(shape)


def dynamic_slice(memory: Memory, operand: Value, corner: Sequence[Value], shape: Shape) -> np.ndarray:
    window = Window(memory, operand.shape, [memory.cells(start).item() for start in corner], shape)
    entries = [memory.read(operand, window.index(offset)) for offset in _positions(shape)]
    return np.array(entries, object).reshape(shape)


def dynamic_update_slice(memory: Memory, operand: Value, update: Value, corner: Sequence[Value]) -> Value:
    window = Window(memory, operand.shape, [memory.cells(start).item() for start in corner], update.shape)
    entries, always = memory.cells(update), memory.graph.constant(True, BOOL)
    for offset in _positions(update.shape):
        operand = memory.write(operand, window.index(offset), entries[offset], always)
    return operand


def _located(
    memory: Memory, operand: Shape, indices: Value, shape: Shape, numbers: Any
) -> Iterator[tuple[Shape, Node, Node]]:
    """For each position in a gather's result or a scatter's updates: it, its flat index, and whether it is in range.

    The two kinds of dimension numbers hold the same five things in the same order.
    """
    window_axes, collapsed, indexed_axes, operand_batch, indices_batch = numbers
    spanned = [axis for axis in range(len(operand)) if axis not in (*collapsed, *operand_batch)]
    sizes = np.ones(len(operand), int)
    sizes[spanned] = [shape[axis] for axis in window_axes]
    starts, constant = memory.cells(indices), memory.graph.constant

    @functools.cache
    def window_of(batch: Shape) -> Window:
        corner = dict(zip(indexed_axes, starts[batch], strict=True))
        corner |= {axis: constant(batch[source]) for axis, source in zip(operand_batch, indices_batch, strict=True)}
        return Window(memory, operand, [corner.get(axis, constant(0)) for axis in range(len(operand))], list(sizes))

    for position in _positions(shape):
        window = window_of(tuple(at for axis, at in enumerate(position) if axis not in window_axes))
        offset = np.zeros(len(operand), int)
        offset[spanned] = [position[axis] for axis in window_axes]
        yield position, window.index(list(offset)), window.was_in_range


def gather(memory: Memory, operand: Value, indices: Value, shape: Shape, params: dict[str, Any]) -> np.ndarray:
    graph, result = memory.graph, np.empty(shape, object)
    for position, index, in_range in _located(memory, operand.shape, indices, shape, params["dimension_numbers"]):
        entry = memory.read(operand, index)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            entry = graph.where(in_range, entry, graph.constant(params["fill_value"], entry.dtype))
        result[position] = entry
    return result


def scatter(memory: Memory, name: str, operand: Value, indices: Value, updates: Value, params: dict[str, Any]) -> Value:
    graph, entries, combine = memory.graph, memory.cells(updates), SCATTERS[name]
    if combine is None and params["update_jaxpr"] is not None:
        raise Unsupported("a function applied at an index")
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    located = _located(memory, operand.shape, indices, updates.shape, params["dimension_numbers"])
    for position, index, in_range in located:
        entry = entries[position]
        if combine is not None:
            entry = graph.apply(combine, memory.read(operand, index), entry)
        operand = memory.write(operand, index, entry, graph.constant(True, BOOL) if clips else in_range)
    return operand
