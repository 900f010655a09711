"""The primitives that only move entries. Each says where in its operands an entry of its result comes from."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxrl.kernels import indices, tables
from jaxrl.kernels.graph import BOOL, Node
from jaxrl.kernels.indices import Index, Position, Shape
from jaxrl.kernels.values import MAX_UNROLLED, Computed, Filled, Memory, Value, base_and_writes, computed, from_function

# An entry that takes no more work than this may be computed again wherever it is needed.
_MAX_REPEATED_WORK = 4


def _count_view(operand: Value, shape: Shape) -> None:
    """Each shifted view of an array computes its entries afresh, and rounds of such shifts would multiply that."""
    base, _ = base_and_writes(operand)
    if isinstance(base, Computed) and 2 * math.prod(shape) > base.size:
        base.views += 1
        if base.views > 1 and base.work > _MAX_REPEATED_WORK:
            tables.compute_once([base])


def view(operand: Value, shape: Shape, source: Callable[[Index], Iterable[Position]]) -> Value:
    """The array whose entry at `index` is the operand's at `source(index)`."""
    if isinstance(operand, Filled):
        return operand.reshape(shape)
    _count_view(operand, shape)
    return computed(shape, operand.dtype, lambda index: operand.at(tuple(source(index))), [operand], work=0)


def iota(memory: Memory, shape: Shape, dtype: DTypeLike, axis: int) -> Value:
    return from_function(
        memory, shape, dtype, lambda index: memory.convert(indices.as_node(memory, index[axis]), dtype)
    )


def reshape(operand: Value, shape: Shape) -> Value:
    return operand if shape == operand.shape else operand.reshape(shape)


def broadcast(operand: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """As `lax.broadcast_in_dim`: the operand's axes become `axes` of the result."""
    if operand.size == math.prod(shape):
        return reshape(operand, shape)
    if operand.size == 1:
        return Filled(operand.memory, operand.item(), shape)
    if operand.work > _MAX_REPEATED_WORK and math.prod(shape) > MAX_UNROLLED * operand.size:
        tables.compute_once([operand])
    lengths = list(zip(axes, operand.shape, strict=True))
    return view(operand, shape, lambda index: (index[axis] if length > 1 else 0 for axis, length in lengths))


def transpose(operand: Value, permutation: Sequence[int]) -> Value:
    shape = tuple(operand.shape[axis] for axis in permutation)
    inverse = np.argsort(permutation)
    return view(operand, shape, lambda index: (index[axis] for axis in inverse))


def strided(operand: Value, shape: Shape, starts: Sequence[Position], strides: Sequence[int] | None = None) -> Value:
    """The entries at start + stride · position along each axis, all of which are in range."""
    steps = strides or [1] * len(shape)
    if shape == operand.shape and set(steps) <= {1}:
        return operand

    def source(index: Index) -> Iterable[Position]:
        for start, stride, position in zip(starts, steps, index, strict=True):
            yield indices.weighted_sum(operand.memory, (start, position), (1, stride))

    return view(operand, shape, source)


def _reshape(shape: Shape, params: dict[str, Any], operand: Value) -> Value:
    order = params.get("dimensions")
    return reshape(operand if order is None else transpose(operand, order), shape)


def _reverse(shape: Shape, params: dict[str, Any], operand: Value) -> Value:
    axes = range(len(shape))
    starts = [shape[axis] - 1 if axis in params["dimensions"] else 0 for axis in axes]
    return strided(operand, shape, starts, [-1 if axis in params["dimensions"] else 1 for axis in axes])


def _split(operand: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    parts = []
    starts = [0] * len(operand.shape)
    for size in map(int, sizes):
        parts.append(strided(operand, (*operand.shape[:axis], size, *operand.shape[axis + 1 :]), tuple(starts)))
        starts[axis] += size
    return parts


def _unstack(shape: Shape, params: dict[str, Any], operand: Value) -> list[Value]:
    axis = params["axis"]

    def part(position: int) -> Value:
        return view(operand, shape, lambda index: (*index[:axis], position, *index[axis:]))

    return [part(position) for position in range(operand.shape[axis])]


def _stack(shape: Shape, params: dict[str, Any], *operands: Value) -> Value:
    axis = params["axis"]
    part_shape = (*shape[:axis], 1, *shape[axis + 1 :])
    return _concatenate(shape, {"dimension": axis}, *(reshape(operand, part_shape) for operand in operands))


def _concatenate(shape: Shape, params: dict[str, Any], *operands: Value) -> Value:
    axis = params["dimension"]
    memory = operands[0].memory
    parts = [operand for operand in operands if operand.shape[axis]] or operands[:1]
    if len(parts) == 1:
        return parts[0]
    if shape[axis] > MAX_UNROLLED:
        # A loop along this axis reads every part at each position, and keeps one.
        tables.compute_once([part for part in parts if part.work > _MAX_REPEATED_WORK])

    def entry(index: Index) -> Node:
        position = index[axis]
        low, high = indices.bounds(position)
        result = None
        start = 0
        for part in parts:
            length = part.shape[axis]
            if low < start + length and high >= start:
                within = indices.clamp(memory, indices.weighted_sum(memory, [position], [1], -start), length)
                option = part.at((*index[:axis], within, *index[axis + 1 :]))
                if result is not None:
                    option = memory.where(memory.apply("ge", indices.as_node(memory, position), start), option, result)
                result = option
            start += length
        return result or parts[0].item()

    return computed(shape, parts[0].dtype, entry, parts)


def _tile(shape: Shape, params: dict[str, Any], operand: Value) -> Value:
    def source(index: Index) -> Iterable[Position]:
        for position, length in zip(index, operand.shape, strict=True):
            _, remainder = indices.divide(operand.memory, position, length)
            yield remainder

    return view(operand, shape, source)


def _pad(shape: Shape, params: dict[str, Any], operand: Value, filler: Value) -> Value:
    """As `lax.pad`, in which negative padding drops entries."""
    memory = operand.memory
    if operand.size == 0:
        return Filled(memory, filler.item(), shape)
    _count_view(operand, shape)

    def entry(index: Index) -> Node:
        source = []
        is_inside = memory.constant(True, BOOL)
        for position, length, (before, _, gap) in zip(index, operand.shape, params["padding_config"], strict=True):
            spread = indices.weighted_sum(memory, [position], [1], -int(before))
            nearest, _ = indices.divide(memory, indices.clamp(memory, spread, (length - 1) * (gap + 1) + 1), gap + 1)
            source.append(nearest)
            found = indices.as_node(memory, indices.weighted_sum(memory, [nearest], [gap + 1]))
            is_inside = memory.apply("and", is_inside, memory.apply("eq", found, indices.as_node(memory, spread)))
        return memory.where(is_inside, operand.at(tuple(source)), filler.item())

    return computed(shape, operand.dtype, entry, [operand])


# Each function takes the shape of the first result, the primitive's parameters and its operands.
RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda shape, params, operand: broadcast(operand, shape, params["broadcast_dimensions"]),
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": lambda shape, params, operand: strided(operand, shape, params["start_indices"], params["strides"]),
    "split": lambda shape, params, operand: _split(operand, params["sizes"], params["axis"]),
    "squeeze": lambda shape, params, operand: reshape(operand, shape),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda shape, params, operand: transpose(operand, params["permutation"]),
    "unstack": _unstack,
}
