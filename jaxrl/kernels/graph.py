"""A graph of scalar operations that simplifies itself as it is built.

Equal operations become one node and constants fold. Each integer node knows its range, which removes most of the
wrapping and clamping that JAX puts around an index.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

MOST_NODES = 20_000
BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
Range = tuple[int, int]


class Unsupported(Exception):
    """The step cannot run as lanes, or not on this device. The message names the operation or the device."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value per run.

    `op` is the name of a `jax.lax` primitive, or one of: "constant" (`detail` is the value), "input" (`detail`
    is its key), "load" (`detail` is the table, `args` the index) and "entry" (the index in a pass over a table).
    `teams` adds "member", "team_dot" and "team_sum".
    """

    op: str
    args: tuple["Node", ...]
    dtype: np.dtype[Any]
    detail: Any = None
    range: Range | None = None

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def equals(self, value: int) -> bool:
        return self.is_constant and bool(self.detail == value)


def _shift_right(value: Any, amount: Any) -> Any:
    unsigned = np.dtype(f"uint{8 * value.dtype.itemsize}")
    return np.right_shift(value.astype(unsigned), amount.astype(unsigned))


def _multiply_high(first: Any, second: Any) -> Any:
    wide = np.uint64 if first.dtype.kind == "u" else np.int64
    return (first.astype(wide) * second.astype(wide)) >> wide(8 * first.dtype.itemsize)


COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
FOLDS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "mulhi": _multiply_high, "neg": np.negative,
    "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "shift_left": np.left_shift, "shift_right_logical": _shift_right,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda value: value,
}  # fmt: skip
_IDENTITIES = {"add": 0, "or": 0, "xor": 0, "mul": 1}


def fold(op: str, dtype: np.dtype[Any], *values: Any) -> np.ndarray | None:
    """`op` on constant arrays, or None where NumPy might not give JAX's answer."""
    arrays = [np.asarray(value) for value in values]
    saturates = op == "convert_element_type" and arrays[0].dtype.kind == "f" and dtype.kind in "iu"
    if op not in FOLDS or saturates or (op == "mulhi" and dtype.itemsize > 4):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(FOLDS[op](*arrays)).astype(dtype)


def full_range(dtype: np.dtype[Any]) -> Range | None:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else None


def _range_of(op: str, ranges: list[Range]) -> Range | None:
    """The values that an integer operation can give, were there no overflow."""
    if op == "convert_element_type":
        return ranges[0]
    if op == "select_n":
        return min(low for low, _ in ranges[1:]), max(high for _, high in ranges[1:])
    if len(ranges) != 2:
        return None
    (a, b), (c, d) = ranges
    if op in COMPARISONS:
        if op in ("eq", "ne") and b >= c and d >= a:
            return None
        outcomes = [int(COMPARISONS[op](x, y)) for x, y in ((a, d), (b, c))]
        return min(outcomes), max(outcomes)
    if op == "and" and max(a, c) >= 0:
        return 0, min(high for low, high in ranges if low >= 0)
    products = [a * c, a * d, b * c, b * d]
    return {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "mul": (min(products), max(products)),
        "min": (min(a, c), min(b, d)),
        "max": (max(a, c), max(b, d)),
    }.get(op)


def _shortcut(op: str, args: tuple[Node, ...], dtype: np.dtype[Any]) -> Node | None:
    """The argument that the operation would return unchanged, if any."""
    if op == "convert_element_type" and args[0].dtype == dtype:
        return args[0]
    if op == "select_n":
        which, *cases = args
        return cases[int(which.detail)] if which.is_constant else cases[0] if len(set(cases)) == 1 else None
    if len(args) != 2:
        return None
    if (op == "sub" and args[1].equals(0)) or (op == "div" and args[1].equals(1)):
        return args[0]
    for kept, other in args, args[::-1]:
        if op in _IDENTITIES and other.equals(_IDENTITIES[op]):
            return kept
        if op == "and" and dtype == BOOL and other.equals(True):
            return kept
        if kept.range and other.range:
            below, above = kept.range[1] <= other.range[0], kept.range[0] >= other.range[1]
            if (op == "min" and below) or (op == "max" and above):
                return kept
    return None


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def node(
        self, op: str, args: tuple[Node, ...], dtype: Any, detail: Any = None, within: Range | None = None
    ) -> Node:
        """The one node with this content, not simplified."""
        dtype = np.dtype(dtype)
        # Bytes tell 0.0 from −0.0, and let NaN equal itself.
        key = op, args, dtype, detail.tobytes() if op == "constant" else detail
        if key not in self._nodes:
            if len(self._nodes) >= MOST_NODES:
                raise Unsupported(f"a step of more than {MOST_NODES:,} scalar operations")
            self._nodes[key] = Node(op, args, dtype, detail, within or full_range(dtype))
        return self._nodes[key]

    def constant(self, value: Any, dtype: Any = INDEX) -> Node:
        scalar = np.asarray(value).astype(dtype)[()]
        exact = (int(scalar), int(scalar)) if full_range(np.dtype(dtype)) else None
        return self.node("constant", (), dtype, scalar, exact)

    def apply(self, op: str, *operands: Node | int, dtype: Any = None) -> Node:
        """A scalar operation. Python integers take the type of the last node among the operands."""
        typed = next(operand for operand in reversed(operands) if isinstance(operand, Node)).dtype
        args = tuple(each if isinstance(each, Node) else self.constant(each, typed) for each in operands)
        dtype = np.dtype(dtype or (BOOL if op in COMPARISONS else typed))
        if dtype == BOOL and op in ("min", "max"):
            op = "and" if op == "min" else "or"
        if all(arg.is_constant for arg in args):
            folded = fold(op, dtype, *(arg.detail for arg in args))
            if folded is not None:
                return self.constant(folded, dtype)
        if (same := _shortcut(op, args, dtype)) is not None:
            return same
        if op == "convert_element_type" and dtype == BOOL:
            return self.apply("ne", args[0], 0)
        limits, ranges = full_range(dtype), [arg.range for arg in args if arg.range]
        within = _range_of(op, ranges) if limits and len(ranges) == len(args) else None
        if within and limits and not limits[0] <= within[0] <= within[1] <= limits[1]:
            within = None
        if within and within[0] == within[1]:
            return self.constant(within[0], dtype)
        return self.node(op, args, dtype, within=within)

    def where(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        return self.apply("select_n", condition, if_false, if_true)

    def convert(self, value: Node, dtype: Any) -> Node:
        return self.apply("convert_element_type", value, dtype=dtype)

    def clamp(self, value: Node, low: Node | int, high: Node | int) -> Node:
        return self.apply("min", self.apply("max", value, low), high)

    def pick(self, index: Node, options: list[Node]) -> Node:
        """options[index], for an index that is in range."""
        picked = None
        for position, option in enumerate(options):
            if index.range and index.range[0] <= position <= index.range[1]:
                picked = option if picked is None else self.where(self.apply("eq", index, position), option, picked)
        return picked or options[0]
