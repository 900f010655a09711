"""The text of LLVM's instructions, on scalars or on vectors with an element for each lane."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.kernels.graph import BOOL, COMPARISONS, Node

_INTRINSICS = {
    "abs": "fabs", "ceil": "ceil", "floor": "floor", "fma": "fma", "round": "round", "round_to_even": "roundeven",
    "sqrt": "sqrt", "population_count": "ctpop",
}  # fmt: skip
# The functions of C's maths library.
_LIBRARY = {
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "exp", "exp2", "expm1",
    "log", "log1p", "log2", "pow", "sin", "sinh", "tan", "tanh",
}  # fmt: skip
_INSTRUCTIONS = {
    "add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor", "shift_left": "shl",
    "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr",
}  # fmt: skip


class Type(NamedTuple):
    """A scalar type such as "i32", in a vector of `lanes` if that is more than 1."""

    scalar: str
    lanes: int = 1

    @classmethod
    def of(cls, dtype: np.dtype[Any], lanes: int = 1) -> "Type":
        if dtype.kind == "f":
            return cls("float" if dtype.itemsize == 4 else "double", lanes)
        return cls("i1" if dtype == BOOL else f"i{8 * dtype.itemsize}", lanes)

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    def holding(self, scalar: str) -> "Type":
        return Type(scalar, self.lanes)

    @property
    def suffix(self) -> str:
        """As it appears in the name of an intrinsic."""
        scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.scalar, self.scalar)
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


class Operand(NamedTuple):
    """A register or a constant. It prints with its type."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(kind: Type, value: Any) -> Operand:
    is_float = kind.scalar in ("float", "double")
    text = f"0x{struct.pack('>d', value).hex()}" if is_float else str(int(value))
    return Operand(kind, text if kind.lanes == 1 else f"splat ({kind.scalar} {text})")


def vector(scalar: str, values: Sequence[int]) -> Operand:
    return Operand(Type(scalar, len(values)), f"<{', '.join(f'{scalar} {value}' for value in values)}>")


class Function:
    """The body of a function, as it is written, and the declarations that it needs."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.block = "entry"
        self.declarations: dict[str, None] = {}

    def reserve(self, kind: Type) -> tuple[Operand, int]:
        """A register whose instruction is written later, and the number of its line."""
        self.lines.append("")
        return Operand(kind, f"%v{len(self.lines)}"), len(self.lines) - 1

    def emit(self, kind: Type, instruction: str) -> Operand:
        register, line = self.reserve(kind)
        self.lines[line] = f"{register.name} = {instruction}"
        return register

    def new_label(self, purpose: str) -> str:
        return f"{purpose}{len(self.lines)}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, condition: Operand, if_true: str, if_false: str) -> None:
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}")

    def call(self, kind: Type, name: str, *args: Operand, attributes: str = "") -> Operand:
        self.declarations[f"declare {kind} @{name}({', '.join(str(arg.type) for arg in args)}) {attributes}"] = None
        instruction = f"call {kind} @{name}({', '.join(map(str, args))})"
        if kind.scalar != "void":
            return self.emit(kind, instruction)
        self.lines.append(instruction)
        return Operand(kind, "")

    def binary(self, instruction: str, left: Operand, right: Operand | int) -> Operand:
        right = right if isinstance(right, Operand) else constant(left.type, right)
        kind = left.type.holding("i1") if "cmp" in instruction else left.type
        return self.emit(kind, f"{instruction} {left}, {right.name}")

    def cast(self, instruction: str, value: Operand, scalar: str) -> Operand:
        kind = value.type.holding(scalar)
        return value if kind == value.type else self.emit(kind, f"{instruction} {value} to {kind}")

    def select(self, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def extract(self, value: Operand, lane: int) -> Operand:
        return self.emit(Type(value.type.scalar), f"extractelement {value}, i32 {lane}")

    def pack(self, scalars: Sequence[Operand]) -> Operand:
        result = Operand(Type(scalars[0].type.scalar, len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def shuffle(self, first: Operand, second: Operand, positions: Sequence[int]) -> Operand:
        kind = Type(first.type.scalar, len(positions))
        return self.emit(kind, f"shufflevector {first}, {second}, {vector('i32', positions)}")

    def _concatenated(self, pieces: Sequence[Operand]) -> Operand:
        if len(pieces) == 1:
            return pieces[0]
        left, right = self._concatenated(pieces[: len(pieces) // 2]), self._concatenated(pieces[len(pieces) // 2 :])
        return self.shuffle(left, right, range(2 * left.type.lanes))

    def transposed(self, rows: Sequence[Operand]) -> list[Operand]:
        """The columns of many short rows. Both sizes are powers of 2.

        Each square of the matrix is transposed where it lies, since shuffles over short distances are the cheapest.
        """
        width = rows[0].type.lanes
        half = width // 2
        vectors = [self._concatenated(rows[first::width]) for first in range(width)]
        squares = range(0, len(rows), width)
        low = [square + column + side for square in squares for column in range(half) for side in (0, len(rows))]
        high = [position + half for position in low]
        for _ in range(width.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.shuffle(left, right, positions) for left, right in pairs for positions in (low, high)]
        return vectors

    def splat(self, value: Operand, lanes: int) -> Operand:
        """The value in every lane."""
        if value.type.lanes == lanes:
            return value
        kind = Type(value.type.scalar, lanes)
        if not value.name.startswith("%"):
            return Operand(kind, f"splat ({value})")
        first = self.emit(kind, f"insertelement {kind} poison, {value}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def any(self, flags: Operand) -> Operand:
        if flags.type.lanes == 1:
            return flags
        return self.call(Type("i1"), f"llvm.vector.reduce.or.{flags.type.suffix}", flags)


def arithmetic(function: Function, node: Node, args: Sequence[Operand]) -> Operand:
    """A scalar operation of the graph, in each lane of its arguments. Each rounds as IEEE 754 says, in any width."""
    op = node.op
    first = args[0]
    kind = first.type
    source = node.args[0].dtype
    # LLVM's integers have no sign. Its instructions do.
    prefix = {"f": "f", "i": "s"}.get(source.kind, "u")
    if op in COMPARISONS:
        if prefix == "f":
            return function.binary("fcmp une" if op == "ne" else f"fcmp o{op}", *args)
        return function.binary(f"icmp {op}" if op in ("eq", "ne") else f"icmp {prefix}{op}", *args)
    if op in _INSTRUCTIONS:
        return function.binary(f"f{op}" if prefix == "f" else _INSTRUCTIONS[op], *args)
    if op in _INTRINSICS:
        return function.call(kind, f"llvm.{_INTRINSICS[op]}.{kind.suffix}", *args)
    if op in _LIBRARY:
        return _library_call(function, f"{op}f" if source == np.float32 else op, args)
    match op:
        case "div" | "rem":
            return function.binary(prefix + op, *args)
        case "min" | "max" if prefix == "f":
            # This gives the second if either is NaN, in one instruction. LLVM's own takes several, over signed zeros.
            extreme = function.select(function.binary("fcmp olt" if op == "min" else "fcmp ogt", *args), *args)
            extreme = function.call(kind, f"llvm.arithmetic.fence.{kind.suffix}", extreme)
            return function.select(function.binary("fcmp uno", first, first), first, extreme)
        case "min" | "max":
            return function.call(kind, f"llvm.{prefix}{op}.{kind.suffix}", *args)
        case "neg":
            return function.emit(kind, f"fneg {first}")
        case "clz":
            return function.call(kind, f"llvm.ctlz.{kind.suffix}", first, constant(Type("i1"), False))
        case "mulhi":
            bits = 8 * source.itemsize
            left, right = (function.cast("sext" if prefix == "s" else "zext", arg, f"i{2 * bits}") for arg in args)
            return function.cast(
                "trunc", function.binary("lshr", function.binary("mul", left, right), bits), kind.scalar
            )
        case "select_n":
            condition, if_false, if_true = args
            return function.select(condition, if_true, if_false)
        case "bitcast_convert_type":
            return function.cast("bitcast", first, Type.of(node.dtype).scalar)
        case "convert_element_type":
            return function.cast(_conversion(source, node.dtype), first, Type.of(node.dtype).scalar)
    raise NotImplementedError(op)


def _conversion(source: np.dtype[Any], target: np.dtype[Any]) -> str:
    narrows = target.itemsize < source.itemsize
    if source.kind == "f":
        return {"i": "fptosi", "u": "fptoui", "f": "fptrunc" if narrows else "fpext"}[target.kind]
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if narrows:
        return "trunc"
    return "sext" if source.kind == "i" else "zext"


def _library_call(function: Function, name: str, args: Sequence[Operand]) -> Operand:
    kind = args[0].type
    if kind.lanes == 1:
        return function.call(kind, name, *args, attributes="nobuiltin nounwind willreturn memory(none)")
    by_lane = [[function.extract(arg, lane) for arg in args] for lane in range(kind.lanes)]
    return function.pack([_library_call(function, name, scalars) for scalars in by_lane])
