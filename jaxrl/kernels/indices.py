"""Arithmetic on positions in arrays. A position that is known while tracing is a Python integer, and costs nothing."""

import math
from collections.abc import Sequence

from jaxrl.kernels.graph import Graph, Node, Range

Shape = tuple[int, ...]
Position = int | Node
# A position along each axis.
Index = tuple[Position, ...]


def as_node(graph: Graph, position: Position) -> Node:
    return position if isinstance(position, Node) else graph.constant(position)


def as_position(node: Node) -> Position:
    return int(node.detail) if node.is_constant else node


def split_constant(position: Position) -> tuple[Node | None, int]:
    """The part that depends on data, and the constant that is added to it."""
    if not isinstance(position, Node):
        return None, position
    if position.op == "add" and position.args[1].is_constant:
        return position.args[0], int(position.args[1].detail)
    return position, 0


def follows_a_loop(position: Position) -> bool:
    """Whether it is known, or a loop's counter but for a constant."""
    variable, _ = split_constant(position)
    return variable is None or variable.op == "counter"


def is_row_of_a_loop(position: Position) -> bool:
    """Whether it is the quotient of a loop's counter, as the row is in a pass over a flattened array."""
    return (
        isinstance(position, Node)
        and position.op == "div"
        and all(map(follows_a_loop, map(as_position, position.args)))
    )


def weighted_sum(graph: Graph, positions: Sequence[Position], weights: Sequence[int], offset: int = 0) -> Position:
    """Σ weight · position + offset. The constant is added last, so that neighbouring entries share the rest."""
    total = None
    for position, weight in zip(positions, weights, strict=True):
        variable, constant = split_constant(position)
        offset += weight * constant
        if variable is not None:
            term = graph.apply("mul", variable, weight)
            total = term if total is None else graph.apply("add", total, term)
    return int(offset) if total is None else as_position(graph.apply("add", total, offset))


def bounds(position: Position) -> Range:
    if not isinstance(position, Node):
        return Range(position, position)
    assert position.range is not None, "A position is an integer."
    return position.range


def clamp(graph: Graph, position: Position, length: int) -> Position:
    """The nearest position on an axis of this length."""
    if isinstance(position, Node):
        return as_position(graph.clamp(position, 0, length - 1))
    return min(max(position, 0), length - 1)


def divide(graph: Graph, position: Position, divisor: int) -> tuple[Position, Position]:
    """The quotient and the remainder, of a position that is not negative."""
    if not isinstance(position, Node):
        return divmod(position, divisor)
    quotient = graph.apply("div", position, divisor)
    return as_position(quotient), as_position(graph.apply("rem", position, divisor))


def ravel(graph: Graph, index: Index, shape: Shape) -> Position:
    """The flat position, in row-major order."""
    if (index, shape) in graph.raveled:
        return graph.raveled[index, shape]
    return weighted_sum(graph, index, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def unravel(graph: Graph, flat: Position, shape: Shape) -> Index:
    """The inverse of `ravel`."""
    reversed_index: list[Position] = []
    rest = flat
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            position: Position = 0
        elif math.prod(shape[:axis]) == 1:
            position = rest
        else:
            rest, position = divide(graph, rest, shape[axis])
        reversed_index.append(position)
    index = tuple(reversed(reversed_index))
    if any(isinstance(position, Node) for position in index):
        graph.raveled[index, shape] = flat
    return index


def reshaped(graph: Graph, index: Index, shape: Shape, other: Shape) -> Index:
    """The index in `other` of the same entry. Axes of the same length at either end need no arithmetic."""
    positions = [position for position, length in zip(index, shape, strict=True) if length > 1]
    lengths = [length for length in shape if length > 1]
    other_lengths = [length for length in other if length > 1]
    leading: list[Position] = []
    trailing: list[Position] = []
    for end, kept in (0, leading), (-1, trailing):
        while lengths and lengths[end] == other_lengths[end]:
            kept.append(positions.pop(end))
            del lengths[end], other_lengths[end]
    middle = unravel(graph, ravel(graph, tuple(positions), tuple(lengths)), tuple(other_lengths))
    in_order = iter([*leading, *middle, *reversed(trailing)])
    return tuple(next(in_order) if length > 1 else 0 for length in other)
