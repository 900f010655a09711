"""The forms that one run's array takes while a step is turned into scalar operations.

Each form can give the node of any one entry. So only the entries that are read are ever computed, and a step that
touches one row of a table does not grow with the table.
"""

import abc
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxrl.kernels import indices
from jaxrl.kernels.graph import BOOL, Graph, Node, Range, Table
from jaxrl.kernels.indices import Index, Shape
from jaxrl.kernels.invariants import Invariant

# Work on up to this many entries is written out entry by entry. More takes a loop.
MAX_UNROLLED = 32
# Up to this size, a select for each entry is cheaper than a load.
MAX_READ_BY_SELECTS = 4


class Target(NamedTuple):
    """What the processor that is to run a program can do.

    Attributes:
        dtypes: the types that it computes with.
        expansions: the operations to be written in terms of others, as `Graph` takes them.
        most_product_terms: in a matrix product of more terms than this, XLA is far faster.
    """

    dtypes: Collection[np.dtype[Any]]
    expansions: Mapping[str, Callable[..., Node]]
    most_product_terms: int


class Memory(Graph):
    """A graph that also knows its target, and what is in its read-only tables."""

    def __init__(self, target: Target) -> None:
        super().__init__(target.expansions)
        self.target = target
        self.contents: dict[Table, Invariant] = {}
        self._tables: dict[Any, Node] = {}

    def read_only(self, invariant: Invariant, size: int, dtype: DTypeLike, bounds: Range | None = None) -> Node:
        """The one table that holds this array."""
        if invariant not in self._tables:
            table = Table(size, np.dtype(dtype), invariant.per_run, range=bounds)
            self.contents[table] = invariant
            self._tables[invariant] = self.table(table)
        return self._tables[invariant]

    def constant_table(self, array: np.ndarray) -> Node:
        """The one table that holds these numbers."""
        key = array.dtype, array.tobytes()
        if key not in self._tables:
            bounds = Range(int(array.min()), int(array.max())) if array.dtype.kind in "iub" else None
            self._tables[key] = self.read_only(Invariant.given(array), array.size, array.dtype, bounds)
        return self._tables[key]


class Value(abc.ABC):
    """An array of one run.

    Attributes:
        invariant: how ordinary JAX could compute it, if it depends only on parameters.
        work: roughly the operations, one after another, that reading an entry takes.
        depth: how deeply the calls nest that reading an entry makes.
    """

    invariant: Invariant | None = None
    work = 0
    depth = 0

    def __init__(self, memory: Memory, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.memory = memory
        self.shape: Shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.size = math.prod(shape)

    @abc.abstractmethod
    def at(self, index: Index) -> Node:
        """The entry at an index that is in range."""

    def nodes(self) -> list[Node]:
        """Every entry, in row-major order."""
        return [self.at(index) for index in np.ndindex(self.shape)]

    def item(self) -> Node:
        """The first entry, which is usually the only one."""
        return self.at((0,) * len(self.shape))

    def table(self) -> Node | None:
        """The version of a table that holds the entries in row-major order, if there is one to be had."""
        return None

    def flat(self, index: Index) -> Node:
        return indices.as_node(self.memory, indices.ravel(self.memory, index, self.shape))

    def reshape(self, shape: Shape) -> "Value":
        def entry(index: Index) -> Node:
            return self.at(indices.reshaped(self.memory, index, shape, self.shape))

        return computed(shape, self.dtype, entry, [self], work=0)


class Filled(Value):
    """One scalar everywhere."""

    def __init__(self, memory: Memory, node: Node, shape: Shape = ()) -> None:
        super().__init__(memory, shape, node.dtype)
        self.node = node

    def at(self, index: Index) -> Node:
        return self.node

    def reshape(self, shape: Shape) -> Value:
        return Filled(self.memory, self.node, shape)


class Scalars(Value):
    """A small array, with a node for each entry in row-major order."""

    def __init__(self, memory: Memory, shape: Shape, dtype: DTypeLike, entries: list[Node]) -> None:
        super().__init__(memory, shape, dtype)
        self.entries = entries
        self._copy: Node | None = None

    def at(self, index: Index) -> Node:
        flat = indices.ravel(self.memory, index, self.shape)
        if not isinstance(flat, Node):
            return self.entries[flat]
        if self.size > MAX_READ_BY_SELECTS and (table := self.table()) is not None:
            return self.memory.load(table, flat)
        is_in_long_loop = self.size > MAX_READ_BY_SELECTS and all(map(indices.follows_a_loop, index))
        if is_in_long_loop or indices.is_row_of_a_loop(flat):
            return self.memory.load(self._copy_in_scratch(), flat)
        return self._select(index)

    def _copy_in_scratch(self) -> Node:
        """For a loop over the entries, which would otherwise select among all of them each time round."""
        if self._copy is None:
            self._copy = self.memory.scratch(self.size, self.dtype)
            for position, entry in enumerate(self.entries):
                self._copy = self.memory.store(self._copy, self.memory.constant(position), entry)
        return self._copy

    def _select(self, index: Index) -> Node:
        """Axis by axis, so that a known position on one axis spares the selects along it."""
        options = self.entries
        for position, length in zip(index, self.shape, strict=True):
            stride = len(options) // length
            if isinstance(position, Node):
                options = [self.memory.select(position, options[start::stride]) for start in range(stride)]
            else:
                options = options[position * stride : (position + 1) * stride]
        return options[0]

    def table(self) -> Node | None:
        if self.entries and all(entry.is_constant for entry in self.entries):
            return self.memory.constant_table(np.array([entry.detail for entry in self.entries], self.dtype))
        if self.entries and self.invariant is not None:
            return self.memory.read_only(self.invariant, self.size, self.dtype)
        return None


class Stored(Value):
    """A version of a table. `contents` are its numbers, if they are known while tracing."""

    def __init__(self, memory: Memory, shape: Shape, version: Node, contents: np.ndarray | None = None) -> None:
        super().__init__(memory, shape, version.dtype)
        self.version = version
        self.contents = contents

    def at(self, index: Index) -> Node:
        flat = self.flat(index)
        if self.contents is not None and flat.is_constant:
            return self.memory.constant(self.contents.flat[flat.detail], self.dtype)
        return self.memory.load(self.version, flat)

    def table(self) -> Node:
        return self.version

    def reshape(self, shape: Shape) -> Value:
        return Stored(self.memory, shape, self.version, self.contents)


class Computed(Value):
    """An array whose entries are computed when they are read, until it has been `stored`.

    `views` counts the rearrangements made of it.
    """

    def __init__(
        self, memory: Memory, shape: Shape, dtype: DTypeLike, entry: Callable[[Index], Node], work: int, depth: int
    ) -> None:
        super().__init__(memory, shape, dtype)
        self.entry = entry
        self.work = work
        self.depth = depth
        self.stored: Stored | None = None
        self.views = 0
        self._known: dict[Index, Node] = {}

    def at(self, index: Index) -> Node:
        if self.stored is not None:
            return self.stored.at(index)
        if index not in self._known:
            self._known[index] = self.entry(index)
        return self._known[index]

    def table(self) -> Node | None:
        return None if self.stored is None else self.stored.version

    def keep_in(self, version: Node) -> None:
        """From now on, read the entries from this table."""
        self.stored = Stored(self.memory, self.shape, version)
        self.work = 0
        self.depth = 0


class Choice(Computed):
    """One of two whole arrays."""

    def __init__(self, condition: Node, if_true: Value, if_false: Value) -> None:
        memory = if_true.memory

        def entry(index: Index) -> Node:
            return memory.where(condition, if_true.at(index), if_false.at(index))

        work = 1 + max(if_true.work, if_false.work)
        super().__init__(memory, if_true.shape, if_true.dtype, entry, work, 1 + max(if_true.depth, if_false.depth))
        self.condition = condition
        self.if_true = if_true
        self.if_false = if_false


class Write(NamedTuple):
    """A pending `array.flat[flat_index] = entry`."""

    flat_index: Node
    entry: Node


class Written(Value):
    """An array with some entries changed, oldest first.

    Writes are passed on to later reads, and stored as late as can be. So the array as it was stays readable, with no
    copy.
    """

    def __init__(self, base: Value, writes: tuple[Write, ...]) -> None:
        super().__init__(base.memory, base.shape, base.dtype)
        self.base = base
        self.writes = writes
        self.work = base.work
        self.depth = base.depth + 1

    def at(self, index: Index) -> Node:
        memory = self.memory
        flat = self.flat(index)
        result = self.base.at(index)
        for write in self.writes:
            if write.flat_index is flat:
                result = write.entry
            else:
                result = memory.where(memory.apply("eq", write.flat_index, flat), write.entry, result)
        return result

    def reshape(self, shape: Shape) -> Value:
        return Written(self.base.reshape(shape), self.writes)


def base_and_writes(value: Value) -> tuple[Value, tuple[Write, ...]]:
    return (value.base, value.writes) if isinstance(value, Written) else (value, ())


def from_entries(memory: Memory, shape: Shape, dtype: DTypeLike, entries: list[Node]) -> Value:
    return Filled(memory, entries[0], shape) if len(set(entries)) == 1 else Scalars(memory, shape, dtype, entries)


def from_function(
    memory: Memory, shape: Shape, dtype: DTypeLike, entry: Callable[[Index], Node], work: int = 0, depth: int = 0
) -> Value:
    """The array with this entry at each index. A small one is worked out now."""
    if math.prod(shape) <= MAX_UNROLLED:
        return from_entries(memory, shape, dtype, [entry(index) for index in np.ndindex(shape)])
    return Computed(memory, shape, dtype, entry, work, depth)


def computed(
    shape: Shape, dtype: DTypeLike, entry: Callable[[Index], Node], operands: Sequence[Value], work: int = 1
) -> Value:
    """As `from_function`, for an entry that takes `work` beyond reading `operands`."""
    work += max(operand.work for operand in operands)
    depth = 1 + max(operand.depth for operand in operands)
    return from_function(operands[0].memory, shape, dtype, entry, work, depth)


def constant(memory: Memory, array: np.ndarray) -> Value:
    value: Value
    if array.size <= MAX_UNROLLED:
        entries = [memory.constant(number, array.dtype) for number in array.flat]
        value = from_entries(memory, array.shape, array.dtype, entries)
    else:
        value = Stored(memory, array.shape, memory.constant_table(array), array)
    value.invariant = Invariant.given(array)
    return value


def from_invariant(memory: Memory, invariant: Invariant, shape: Shape, dtype: DTypeLike) -> Value:
    value: Value = Stored(memory, shape, memory.read_only(invariant, math.prod(shape), dtype))
    if value.size <= MAX_READ_BY_SELECTS:
        value = from_entries(memory, shape, dtype, value.nodes())
    value.invariant = invariant
    return value


def undefined(memory: Memory, shape: Shape, dtype: DTypeLike) -> Value:
    """An array that will be written before it is read."""
    if math.prod(shape) <= MAX_UNROLLED:
        return Filled(memory, memory.constant(0, dtype), shape)
    return Stored(memory, shape, memory.scratch(math.prod(shape), dtype))


def write(value: Value, index: Index, entry: Node, condition: Node | None = None) -> Value:
    """The array with `entry` at an index that is in range, if `condition` holds."""
    memory = value.memory
    condition = condition or memory.constant(True, BOOL)
    if value.size == 1:
        return Filled(memory, memory.where(condition, entry, value.item()), value.shape)
    if not condition.equals(True):
        entry = memory.where(condition, entry, value.at(index))
    base, writes = base_and_writes(value)
    return Written(base, (*writes, Write(value.flat(index), entry)))


def choose(condition: Node, if_true: Value, if_false: Value) -> Value:
    """`if_true if condition else if_false`. Of two versions of one table, only the entries written are touched."""
    memory = if_true.memory
    if condition.is_constant or if_true is if_false:
        return if_false if condition.equals(False) else if_true
    true_base, true_writes = base_and_writes(if_true)
    false_base, false_writes = base_and_writes(if_false)
    if true_base is false_base or (
        isinstance(true_base, Stored) and isinstance(false_base, Stored) and true_base.version is false_base.version
    ):
        in_common = 0
        while true_writes[in_common : in_common + 1] == false_writes[in_common : in_common + 1] != ():
            in_common += 1
        result: Value = Written(true_base, true_writes[:in_common])
        for writes, is_chosen in (true_writes, condition), (false_writes, memory.logical_not(condition)):
            result = write_if(result, writes[in_common:], is_chosen)
        return result
    if isinstance(if_true, Filled) and isinstance(if_false, Filled):
        return Filled(memory, memory.where(condition, if_true.node, if_false.node), if_true.shape)
    choice = Choice(condition, if_true, if_false)
    return choice if choice.size > MAX_UNROLLED else from_entries(memory, choice.shape, choice.dtype, choice.nodes())


def write_if(value: Value, writes: Sequence[Write], condition: Node) -> Value:
    for flat_index, entry in writes:
        index = indices.unravel(value.memory, indices.as_position(flat_index), value.shape)
        value = write(value, index, entry, condition)
    return value
