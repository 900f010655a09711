"""The primitives that combine the entries along some axes. The order depends on the shape alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxrl.kernels import indices, loops, tables
from jaxrl.kernels.graph import BOOL, Node, Unsupported, full_range
from jaxrl.kernels.indices import Index, Position, Shape
from jaxrl.kernels.values import MAX_UNROLLED, Computed, Filled, Memory, Value, computed, undefined, write

# These two give the scalar operation with which each primitive combines entries.
REDUCTIONS = {
    "reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and",
    "reduce_or": "or", "reduce_xor": "xor",
}  # fmt: skip
CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}

# A sum of more floats than this is taken in blocks, or its rounding error would grow with its length.
_LONGEST_PLAIN_SUM = 256
# A small result is written out entry by entry only if it has up to this many terms in all.
_MAX_UNROLLED_TERMS = 256
# Terms that take more work than this are kept, since they are likely to be read again.
_MAX_REPEATED_WORK = 32


def _identity_element(op: str, dtype: np.dtype[Any]) -> float:
    """What a reduction of no entries gives."""
    low, high = full_range(dtype) or (-np.inf, np.inf)
    all_bits_set = -1 if low < 0 else high
    return {"mul": 1, "max": low, "min": high, "and": all_bits_set}.get(op, 0)


class _Accumulator:
    """Combines `count` terms by `op`. Its state is a list of scalars, which a loop can carry."""

    def __init__(self, memory: Memory, op: str, dtype: DTypeLike, count: int) -> None:
        self.memory = memory
        self.op = op
        is_long_sum = op == "add" and np.dtype(dtype).kind == "f" and count > _LONGEST_PLAIN_SUM
        # A power of 2 near √count.
        self.block = 1 << (count.bit_length() // 2) if is_long_sum else None
        self.identity = memory.constant(_identity_element(op, np.dtype(dtype)), dtype)
        self.start: list[Value] = [Filled(memory, self.identity)] * (2 if is_long_sum else 1)

    def add(self, state: Sequence[Value], position: Position, term: Node) -> list[Value]:
        memory = self.memory
        partial = state[0].item()
        partial = term if partial is self.identity else memory.apply(self.op, partial, term)
        if self.block is None:
            return [Filled(memory, partial)]
        earlier = state[1].item()
        last = self.block - 1
        ends_block = memory.apply("eq", memory.apply("and", indices.as_node(memory, position), last), last)
        earlier = memory.where(ends_block, memory.apply("add", earlier, partial), earlier)
        return [Filled(memory, memory.where(ends_block, self.identity, partial)), Filled(memory, earlier)]

    def total(self, state: Sequence[Value]) -> Node:
        return functools.reduce(functools.partial(self.memory.apply, self.op), [part.item() for part in state])


def _combined(memory: Memory, op: str, dtype: DTypeLike, shape: Shape, term: Callable[[Index], Node]) -> Node:
    if 0 < math.prod(shape) <= MAX_UNROLLED:
        # In pairs, so that the result waits for few operations.
        terms = [term(index) for index in np.ndindex(shape)]
        while len(terms) > 1:
            pairs = (terms[first : first + 2] for first in range(0, len(terms), 2))
            terms = [functools.reduce(functools.partial(memory.apply, op), pair) for pair in pairs]
        return terms[0]
    accumulator = _Accumulator(memory, op, dtype, math.prod(shape))

    def add(index: Index, state: list[Value]) -> list[Value]:
        return accumulator.add(state, indices.ravel(memory, index, shape), term(index))

    return accumulator.total(loops.for_each(memory, shape, add, accumulator.start))


def _result(shape: Shape, dtype: DTypeLike, entry: Callable[[Index], Node], operands: list[Value], terms: int) -> Value:
    """An array in which each entry combines this many terms."""
    size = math.prod(shape)
    if 1 < size <= MAX_UNROLLED and size * terms > _MAX_UNROLLED_TERMS:
        return tables.stored(Computed(operands[0].memory, shape, dtype, entry, work=size * terms, depth=0))
    return computed(shape, dtype, entry, operands, work=terms)


def _merged(rank: int, *parts: tuple[Sequence[int], Index]) -> Index:
    """The index that has each part's positions on that part's axes."""
    by_axis = {axis: position for axes, index in parts for axis, position in zip(axes, index, strict=True)}
    return tuple(by_axis[axis] for axis in range(rank))


def _along(
    operand: Value, axes: Sequence[int], dtype: DTypeLike, function: Callable[[Shape, Callable[[Index], Node]], Node]
) -> Value:
    """For each position on the other axes, `function` of the shape of `axes` and of a way to read along them."""
    rank = len(operand.shape)
    others = [axis for axis in range(rank) if axis not in axes]
    shape = tuple(operand.shape[axis] for axis in others)
    lengths = tuple(operand.shape[axis] for axis in axes)
    if operand.work > _MAX_REPEATED_WORK and math.prod(shape) <= MAX_UNROLLED:
        tables.compute_once([operand])

    def entry(index: Index) -> Node:
        return function(lengths, lambda inner: operand.at(_merged(rank, (others, index), (axes, inner))))

    return _result(shape, dtype, entry, [operand], math.prod(lengths))


def reduce(op: str, operand: Value, axes: Sequence[int]) -> Value:
    return _along(operand, axes, operand.dtype, functools.partial(_combined, operand.memory, op, operand.dtype))


def arg_extreme(largest: bool, operand: Value, axes: Sequence[int], dtype: DTypeLike) -> Value:
    """argmax if `largest`, else argmin: the first position of the extreme, or of the first NaN, as in JAX."""
    memory = operand.memory

    def position_of_extreme(lengths: Shape, read: Callable[[Index], Node]) -> Node:
        def compare(index: Index, state: list[Value]) -> list[Value]:
            best, best_position = (each.item() for each in state)
            position = indices.weighted_sum(memory, index, [1], 1)
            value = read((position,))
            keep_best = memory.apply("ge" if largest else "le", best, value)
            if value.dtype.kind == "f":
                keep_best = memory.apply("or", keep_best, memory.apply("ne", best, best))
            best_position = memory.where(keep_best, best_position, indices.as_node(memory, position))
            return [Filled(memory, memory.where(keep_best, best, value)), Filled(memory, best_position)]

        (length,) = lengths
        first = [Filled(memory, read((0,))), Filled(memory, memory.constant(0))]
        _, position = loops.for_each(memory, (length - 1,), compare, first)
        return memory.convert(position.item(), dtype)

    return _along(operand, axes, dtype, position_of_extreme)


def cumulative(op: str, operand: Value, axis: int, reverse: bool) -> Value:
    """As `lax.cumsum`, with `op` in place of addition."""
    memory = operand.memory
    length = operand.shape[axis]
    accumulator = _Accumulator(memory, op, operand.dtype, length)

    def index_of(others: Index, step: Position) -> Index:
        position = indices.weighted_sum(memory, [step], [-1], length - 1) if reverse else step
        return *others[:axis], position, *others[axis:]

    @functools.cache
    def short_row(others: Index) -> list[Node]:
        state = accumulator.start
        totals = []
        for step in range(length):
            state = accumulator.add(state, step, operand.at(index_of(others, step)))
            totals.append(accumulator.total(state))
        return totals[::-1] if reverse else totals

    def entry(index: Index) -> Node:
        return memory.select(indices.as_node(memory, index[axis]), short_row((*index[:axis], *index[axis + 1 :])))

    def write_long_row(others: Index, carry: list[Value]) -> list[Value]:
        def advance(step: Position, carry: list[Value]) -> list[Value]:
            result, *state = carry
            state = accumulator.add(state, step, operand.at(index_of(others, step)))
            return [write(result, index_of(others, step), accumulator.total(state)), *state]

        return loops.repeat(memory, advance, [*carry, *accumulator.start], length)[:1]

    if length <= MAX_UNROLLED:
        return computed(operand.shape, operand.dtype, entry, [operand], work=length)
    rows = (*operand.shape[:axis], *operand.shape[axis + 1 :])
    blank = undefined(memory, operand.shape, operand.dtype)
    (result,) = loops.for_each(memory, rows, write_long_row, [blank], most_unrolled=1)
    return result


def dot_general(
    left: Value, right: Value, dimensions: lax.DotDimensionNumbers, shape: Shape, dtype: DTypeLike
) -> Value:
    """As `lax.dot_general`. The result's axes are those of the batch, the left's free ones and the right's."""
    memory = left.memory
    (left_contracting, right_contracting), (left_batch, right_batch) = dimensions
    left_free = [axis for axis in range(len(left.shape)) if axis not in (*left_batch, *left_contracting)]
    right_free = [axis for axis in range(len(right.shape)) if axis not in (*right_batch, *right_contracting)]
    lengths = tuple(left.shape[axis] for axis in left_contracting)
    rows = math.prod(left.shape[axis] for axis in left_free)
    columns = math.prod(right.shape[axis] for axis in right_free)
    terms = math.prod(shape) * math.prod(lengths)
    most_terms = memory.target.most_product_terms
    if min(rows * columns, math.prod(lengths)) > 1 and terms > most_terms:
        raise Unsupported(f"a matrix product of {terms:,} terms (the limit is {most_terms:,})")
    tables.compute_once([operand for operand, reads in ((left, columns), (right, rows)) if reads > 1])
    times, plus = ("and", "or") if dtype == BOOL else ("mul", "add")

    def entry(index: Index) -> Node:
        batch = index[: len(left_batch)]
        row = index[len(left_batch) : len(left_batch) + len(left_free)]
        column = index[len(left_batch) + len(left_free) :]

        def term(inner: Index) -> Node:
            first = left.at(_merged(len(left.shape), (left_batch, batch), (left_free, row), (left_contracting, inner)))
            second = right.at(
                _merged(len(right.shape), (right_batch, batch), (right_free, column), (right_contracting, inner))
            )
            return memory.apply(times, memory.convert(first, dtype), memory.convert(second, dtype))

        return _combined(memory, plus, dtype, lengths, term)

    return _result(shape, dtype, entry, [left, right], math.prod(lengths))
