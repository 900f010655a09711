"""Loops that carry arrays."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.kernels import indices, tables
from jaxrl.kernels.graph import Carried, Loop, Node
from jaxrl.kernels.indices import Index, Position, Shape
from jaxrl.kernels.values import MAX_UNROLLED, Memory, Scalars, Stored, Value, base_and_writes, from_entries

Body = Callable[[Position, list[Value]], Sequence[Value]]
Condition = Callable[[list[Value]], Node]

# Up to this size, a select for each entry is cheaper than a store.
_MAX_WRITTEN_BY_SELECTS = 8
# Inside a loop, work on up to this many entries is written out.
_MAX_UNROLLED_IN_LOOP = 8


class _SmallArray:
    """A small array that a loop carries: in registers, unless the body indexes it by data."""

    def __init__(self, loop: Loop, initial: Value) -> None:
        self.loop = loop
        self.initial = initial
        self.registers = [loop.carry(entry) for entry in initial.nodes()]
        self.carried_table: Carried | None = None

    def table(self) -> Carried:
        if self.carried_table is None:
            self.carried_table = self.loop.carry(tables.stored(self.initial).version)
        return self.carried_table

    def is_written_by_data(self, value: Value) -> bool:
        base, writes = base_and_writes(value)
        is_own = isinstance(base, _Current) and base.array is self
        return is_own and not all(write.flat_index.is_constant for write in writes)

    def close(self, value: Value) -> Value:
        """Carry `value` to the next iteration, and give the array as it is after the loop."""
        memory = value.memory
        if self.carried_table is not None:
            # The registers then only repeat the table's entries, for any reads at known places.
            value = Stored(memory, value.shape, self.carried_table.next)
        for register, entry in zip(self.registers, value.nodes(), strict=True):
            register.next = entry
        if self.carried_table is not None:
            return Stored(memory, value.shape, self.carried_table.result)
        return from_entries(memory, value.shape, value.dtype, [register.result for register in self.registers])


class _Current(Scalars):
    """A `_SmallArray` as its loop's body sees it."""

    def __init__(self, array: _SmallArray, shape: Shape) -> None:
        entries = [register.current for register in array.registers]
        super().__init__(array.initial.memory, shape, array.initial.dtype, entries)
        self.array = array

    def table(self) -> Node:
        return self.array.table().current

    def reshape(self, shape: Shape) -> Value:
        return _Current(self.array, shape)


class ArrayLoop:
    """`loop`, carrying these arrays. Its body is built from `current`, and given to `close`."""

    def __init__(self, memory: Memory, loop: Loop, carry: Sequence[Value]) -> None:
        self.memory = memory
        self.loop = loop
        self._small = {at: _SmallArray(loop, value) for at, value in enumerate(carry) if value.size <= MAX_UNROLLED}
        large = [at for at in range(len(carry)) if at not in self._small]
        versions = tables.store([carry[at] for at in large], [None] * len(large))
        self._large = {at: loop.carry(version) for at, version in zip(large, versions, strict=True)}
        self.current = [self._current(at, value.shape) for at, value in enumerate(carry)]

    def _current(self, at: int, shape: Shape) -> Value:
        if at in self._large:
            return Stored(self.memory, shape, self._large[at].current)
        value = _Current(self._small[at], shape)
        return from_entries(self.memory, shape, value.dtype, value.entries) if value.size == 1 else value

    def close(self, carry: Sequence[Value], condition: Condition | None = None) -> list[Value]:
        """The arrays after the loop. `carry` is what an iteration makes of them, and `condition` whether to go on."""
        carry = list(carry)
        large = self._large
        versions = tables.store([carry[at] for at in large], [carried.current for carried in large.values()])
        for (at, carried), version in zip(large.items(), versions, strict=True):
            carried.next = version
            carry[at] = Stored(self.memory, carry[at].shape, version)
        if condition is not None and self.loop.running is not None:
            self.loop.running.next = condition(carry)
        self._store_small_arrays(carry)
        return [
            Stored(self.memory, value.shape, large[at].result) if at in large else self._small[at].close(value)
            for at, value in enumerate(carry)
        ]

    def _store_small_arrays(self, carry: Sequence[Value]) -> None:
        for at, array in self._small.items():
            if carry[at].size > _MAX_WRITTEN_BY_SELECTS and array.is_written_by_data(carry[at]):
                array.table()
        # To store one array may call for the table of another.
        remaining = dict(self._small)
        while in_tables := [at for at, array in remaining.items() if array.carried_table is not None]:
            for at in in_tables:
                carried = remaining.pop(at).table()
                (carried.next,) = tables.store([carry[at]], [carried.current])


def repeat(
    memory: Memory,
    body: Body,
    carry: Sequence[Value],
    count: Position | None,
    condition: Condition | None = None,
    enclosing: Sequence[Loop] = (),
) -> list[Value]:
    """`carry = body(counter, carry)`, at most `count` times, and for as long as `condition(carry)` holds."""
    running = None
    if condition is not None:
        # Both the condition and the body read the first arrays.
        tables.compute_once(carry)
        running = condition(list(carry))
    loop = Loop(None if count is None else indices.as_node(memory, count), running, enclosing)
    arrays = ArrayLoop(memory, loop, carry)
    return arrays.close(body(loop.counter, arrays.current), condition)


def for_each(
    memory: Memory,
    shape: Shape,
    body: Callable[[Index, list[Value]], Sequence[Value]],
    carry: Sequence[Value],
    most_unrolled: int = MAX_UNROLLED,
) -> list[Value]:
    """`carry = body(index, carry)` for each index of `shape`, in row-major order."""
    if math.prod(shape) <= most_unrolled:
        for index in np.ndindex(shape):
            carry = body(index, list(carry))
        return list(carry)

    def over_later_axes(position: Position, carry: list[Value]) -> list[Value]:
        def inner(index: Index, carry: list[Value]) -> Sequence[Value]:
            return body((position, *index), carry)

        return for_each(memory, shape[1:], inner, carry, most_unrolled if shape[0] == 1 else _MAX_UNROLLED_IN_LOOP)

    return over_later_axes(0, list(carry)) if shape[0] == 1 else repeat(memory, over_later_axes, carry, shape[0])
