"""The forms that one run's array takes while a step is turned into scalar operations.

constant    a NumPy array of numbers, known now
node array  a NumPy array of objects, with a graph node for each entry, and so held in registers
Invariant   the same at every step, so computed before the loop by ordinary JAX
LazyArray   known only by how to read one entry, so that a large array is never copied
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxrl.kernels.graph import Graph, Node, Range, Unsupported

Shape = tuple[int, ...]

# The largest array that may be expanded into a node for each entry.
MAX_SCALARS = 256
# Up to these sizes, a select for each entry is cheaper than a load or a store.
_MAX_READ_BY_SELECTS = 4
_MAX_WRITTEN_BY_SELECTS = 16


@dataclasses.dataclass(eq=False)
class Table:
    """A flat array in memory: one for each run, or one shared by all.

    Attributes:
        range: bounds on its values, if they are known integers.
        dynamically_indexed: set once the step reads or writes it at an index that depends on data.
        used_whole: set once the step needs all its entries as nodes.
    """

    size: int
    dtype: np.dtype[Any]
    per_run: bool
    range: Range | None = None
    dynamically_indexed: bool = False
    used_whole: bool = False


@dataclasses.dataclass(eq=False)
class Invariant:
    """A loop-invariant array.

    Attributes:
        array: its value, with a leading run axis if `per_run`.
        nodes: where it only rearranges other values, their nodes, rearranged alike.
    """

    array: Array
    per_run: bool
    nodes: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        """The shape that one run sees."""
        return self.array.shape[1:] if self.per_run else self.array.shape


class Write(NamedTuple):
    """A pending `array.flat[flat_index] = value`."""

    flat_index: Node
    value: Node


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """An array whose entries are computed only when they are read.

    Writes are forwarded to later reads and stored only when the step ends, which keeps `.at[]` pure.

    Attributes:
        base: a table, or a function from the flat index to the entry.
        tables: every table that `base` reads.
        writes: the changes made on top of `base`, oldest first.
    """

    shape: Shape
    base: Table | Callable[[Node], Node]
    tables: frozenset[Table]
    writes: tuple[Write, ...] = ()


Value = np.ndarray | Invariant | LazyArray


def is_node_array(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def size(value: Value) -> int:
    return math.prod(value.shape)


def map_to_nodes(function: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
    """The node array that `function` gives, entry by entry, on arrays that broadcast together."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def flat_positions(shape: Shape) -> np.ndarray:
    """An array in which each entry is its own flat index."""
    return np.arange(math.prod(shape)).reshape(shape)


def view_of(table: Table, shape: Shape) -> LazyArray:
    """The table's contents as an array of this shape."""
    return LazyArray(shape, table, frozenset([table]))


class Memory:
    """Converts between the forms, and reads and writes single entries.

    `contents` gains the array behind each read-only table that this makes, which the loop must then be given.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.contents: dict[Table, Array | np.ndarray] = {}
        # By the `id` of a value. The value is kept too, so that no other object can take its `id`.
        self._tables: dict[int, tuple[Value, Table]] = {}

    def nodes(self, value: Value) -> np.ndarray:
        """The value as a node array."""
        graph = self.graph
        if isinstance(value, Invariant) and value.nodes is not None:
            value = value.nodes
        if isinstance(value, np.ndarray) and is_node_array(value):
            return value
        if (scalar := self.broadcast_scalar(value)) is not None:
            return np.broadcast_to(np.array(scalar, object), value.shape)
        if size(value) > MAX_SCALARS:
            raise Unsupported(f"an array of {size(value):,} values used whole (the limit is {MAX_SCALARS})")
        positions = flat_positions(value.shape)
        if isinstance(value, LazyArray):
            for table in value.tables:
                table.used_whole = True
            return map_to_nodes(lambda position: self.read(value, graph.constant(position)), positions)
        if isinstance(value, Invariant):
            return map_to_nodes(lambda position: self._input(value, position), positions)
        return map_to_nodes(lambda position: graph.constant(value.flat[position], value.dtype), positions)

    def _input(self, value: Invariant, position: int) -> Node:
        return self.graph.node("input", (), value.array.dtype, (value, position))

    def broadcast_scalar(self, value: Value) -> Node | None:
        """The node that fills the whole array, if the array is a broadcast scalar."""
        if isinstance(value, Invariant):
            if value.nodes is not None:
                return self.broadcast_scalar(value.nodes)
            return self._input(value, 0) if size(value) == 1 else None
        if isinstance(value, LazyArray) or value.size == 0:
            return None
        # NumPy gives a broadcast axis a stride of 0.
        if any(stride != 0 and length > 1 for stride, length in zip(value.strides, value.shape, strict=True)):
            return None
        return value.flat[0] if is_node_array(value) else self.graph.constant(value.flat[0], value.dtype)

    def lazy(self, value: Value) -> LazyArray:
        """The value in the form that can be read at an index that depends on data."""
        if isinstance(value, LazyArray):
            return value
        if (scalar := self.broadcast_scalar(value)) is not None:
            return LazyArray(value.shape, lambda _: scalar, frozenset())
        if is_node_array(value) or size(value) <= _MAX_READ_BY_SELECTS:
            options = list(self.nodes(value).flat)
            return LazyArray(value.shape, lambda index: self.graph.select(index, options), frozenset())
        return view_of(self._read_only_table(value), value.shape)

    def _read_only_table(self, value: np.ndarray | Invariant) -> Table:
        """The one table that holds a constant or an invariant."""
        if id(value) in self._tables:
            _, table = self._tables[id(value)]
            return table
        if isinstance(value, Invariant):
            table = Table(size(value), np.dtype(value.array.dtype), value.per_run)
            self.contents[table] = value.array
        else:
            bounds = Range(int(value.min()), int(value.max())) if value.dtype.kind in "iub" else None
            table = Table(value.size, value.dtype, per_run=False, range=bounds)
            self.contents[table] = value
        self._tables[id(value)] = value, table
        return table

    def read(self, value: Value, index: Node) -> Node:
        """The entry at a flat index that is in range."""
        graph = self.graph
        if index.is_constant and isinstance(value, np.ndarray):
            entry = value.flat[int(index.detail)]
            return entry if is_node_array(value) else graph.constant(entry, value.dtype)
        array = self.lazy(value)
        if isinstance(array.base, Table):
            table = array.base
            table.dynamically_indexed |= not index.is_constant
            result = graph.node("load", (index,), table.dtype, table, table.range)
        else:
            result = array.base(index)
        for write in array.writes:
            if write.flat_index is index:
                result = write.value
            else:
                result = graph.where(graph.apply("eq", write.flat_index, index), write.value, result)
        return result

    def write(self, value: Value, index: Node, entry: Node, condition: Node) -> Value:
        """The array with `entry` at a flat index that is in range, if `condition` holds."""
        graph = self.graph
        if isinstance(value, LazyArray) or size(value) > _MAX_WRITTEN_BY_SELECTS:
            array = self.lazy(value)
            for table in array.tables:
                table.dynamically_indexed |= not index.is_constant
            write = Write(index, graph.where(condition, entry, self.read(array, index)))
            return dataclasses.replace(array, writes=(*array.writes, write))

        def new_entry(position: int, old_entry: Node) -> Node:
            is_target = graph.apply("and", condition, graph.apply("eq", index, position))
            return graph.where(is_target, entry, old_entry)

        return map_to_nodes(new_entry, flat_positions(value.shape), self.nodes(value))
