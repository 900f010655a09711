"""The forms that one run's array takes while a step is turned into lanes.

constant   a NumPy array, known now
cells      a NumPy array of nodes, each a register
Invariant  the same at every step, so computed before the loop by ordinary JAX
Indexed    known by a rule for reading one entry, so that a table is never copied
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.kernels.graph import Graph, Node, Range, Unsupported

MOST_CELLS = 256
# Up to this size, a chain of selects is cheaper than a load.
_FEW = 4


@dataclasses.dataclass(eq=False)
class Table:
    """A flat array in memory: one for each run, or one shared by all."""

    size: int
    dtype: np.dtype[Any]
    per_run: bool
    range: Range | None = None
    indexed: bool = False
    expanded: bool = False


@dataclasses.dataclass(eq=False)
class Invariant:
    """`array` has a leading run axis if `per_run`. `cells` is set where it only rearranges other values."""

    array: Any
    per_run: bool
    cells: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[self.per_run :]


@dataclasses.dataclass(frozen=True, eq=False)
class Indexed:
    """A table or a formula of the flat index, overlaid with pending (index, value) writes.

    Writes are forwarded to later reads and stored only when the step ends, which keeps `.at[]` pure.
    """

    shape: tuple[int, ...]
    base: Table | Callable[[Node], Node]
    tables: frozenset[Table]
    writes: tuple[tuple[Node, Node], ...] = ()


Value = np.ndarray | Invariant | Indexed


def is_cells(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def size(value: Value) -> int:
    return math.prod(value.shape)


def each(function: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
    """`function` over broadcast arrays, giving cells."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def stored(table: Table, shape: tuple[int, ...]) -> Indexed:
    return Indexed(shape, table, frozenset([table]))


class Memory:
    """Converts between the forms, and records which arrays the loop must be given."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sources: dict[Table, Any] = {}
        self._tables: dict[int, tuple[Value, Table]] = {}

    def cells(self, value: Value) -> np.ndarray:
        """Every entry as a node."""
        if isinstance(value, Invariant) and value.cells is not None:
            value = value.cells
        if isinstance(value, np.ndarray) and is_cells(value):
            return value
        if (only := self.uniform(value)) is not None:
            return np.broadcast_to(np.array(only, object), value.shape)
        if size(value) > MOST_CELLS:
            raise Unsupported(f"an array of {size(value):,} values used whole (the limit is {MOST_CELLS})")
        graph, positions = self.graph, np.arange(size(value)).reshape(value.shape)
        if isinstance(value, Indexed):
            for table in value.tables:
                table.expanded = True
            return each(lambda position: self.read(value, graph.constant(position)), positions)
        if isinstance(value, Invariant):
            return each(lambda position: graph.node("input", (), value.array.dtype, (value, position)), positions)
        return each(lambda position: graph.constant(value.flat[position], value.dtype), positions)

    def uniform(self, value: Value) -> Node | None:
        """The node that fills the whole array, if it is a broadcast scalar."""
        if isinstance(value, Invariant):
            if size(value) == 1 and value.cells is None:
                return self.graph.node("input", (), value.array.dtype, (value, 0))
            return None if value.cells is None else self.uniform(value.cells)
        if isinstance(value, Indexed) or value.size == 0:
            return None
        if any(stride and length > 1 for stride, length in zip(value.strides, value.shape, strict=True)):
            return None
        return value.flat[0] if is_cells(value) else self.graph.constant(value.flat[0], value.dtype)

    def indexed(self, value: Value) -> Indexed:
        """The value as a rule for reading one entry."""
        if isinstance(value, Indexed):
            return value
        if (only := self.uniform(value)) is not None:
            return Indexed(value.shape, lambda _: only, frozenset())
        if is_cells(value) or size(value) <= _FEW:
            options = list(self.cells(value).flat)
            return Indexed(value.shape, lambda index: self.graph.pick(index, options), frozenset())
        if id(value) not in self._tables:
            if isinstance(value, Invariant):
                source, table = value.array, Table(size(value), np.dtype(value.array.dtype), value.per_run)
            else:
                within = (int(value.min()), int(value.max())) if value.dtype.kind in "iub" else None
                source, table = value, Table(value.size, value.dtype, False, within)
            self._tables[id(value)], self.sources[table] = (value, table), source
        return stored(self._tables[id(value)][1], value.shape)

    def read(self, value: Value, index: Node) -> Node:
        """The entry at a flat index that is in range."""
        graph = self.graph
        if index.is_constant and isinstance(value, np.ndarray):
            entry = value.flat[int(index.detail)]
            return entry if is_cells(value) else graph.constant(entry, value.dtype)
        rule = self.indexed(value)
        if isinstance(table := rule.base, Table):
            table.indexed |= not index.is_constant
            result = graph.node("load", (index,), table.dtype, table, table.range)
        else:
            result = table(index)
        for position, written in rule.writes:
            result = written if position is index else graph.where(graph.apply("eq", position, index), written, result)
        return result

    def write(self, value: Value, index: Node, entry: Node, when: Node) -> Value:
        """The array with `entry` at a flat index that is in range, if `when` holds."""
        graph = self.graph
        if isinstance(value, Indexed) or size(value) > _FEW * _FEW:
            rule = self.indexed(value)
            for table in rule.tables:
                table.indexed |= not index.is_constant
            written = graph.where(when, entry, self.read(rule, index))
            return dataclasses.replace(rule, writes=(*rule.writes, (index, written)))

        def updated(position: int, old: Node) -> Node:
            return graph.where(graph.apply("and", when, graph.apply("eq", index, position)), entry, old)

        return each(updated, np.arange(size(value)).reshape(value.shape), self.cells(value))
