"""The graph's scalar operations as MLIR, for one thread of an NVIDIA GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math

from jaxrl.kernels.graph import BOOL, COMPARISONS, FLOAT, Node
from jaxrl.kernels.warp_perceptron import WARP_SIZE

_SAME_NAME = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "cos", "cosh", "erf", "exp", "exp2",
    "expm1", "floor", "fma", "log", "log1p", "log2", "round", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
# The operations that are one operation of MLIR, whatever the type.
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _SAME_NAME},
    "abs": math.absf, "and": arith.andi, "clz": math.ctlz, "neg": arith.negf, "or": arith.ori,
    "population_count": math.ctpop, "pow": math.powf, "round_to_even": math.roundeven, "shift_left": arith.shli,
    "shift_right_arithmetic": arith.shrsi, "shift_right_logical": arith.shrui, "xor": arith.xori,
}  # fmt: skip


def scalar_type(dtype: np.dtype[Any]) -> ir.Type:
    return ir.F32Type.get() if dtype == FLOAT else ir.IntegerType.get_signless(1 if dtype == BOOL else 32)


def constant(value: Any, dtype: np.dtype[Any]) -> ir.Value:
    # MLIR's integers have no sign.
    number = float(value) if dtype == FLOAT else int(np.asarray(value).astype(np.int32))
    return mgpu.c(number, scalar_type(dtype))


def index_constant(value: int) -> ir.Value:
    return mgpu.c(value, ir.IndexType.get())


def thread_number() -> ir.Value:
    """In its block, as an index."""
    return gpu.thread_id(gpu.Dimension.x)


def shuffle(mode: str, value: ir.Value, source: int) -> Any:
    """`value` as another thread of the warp has it: thread `source` for "idx", this thread XOR `source` for "bfly".

    It is written as assembly with no side effects, so that the compiler merges equal shuffles.
    """
    return llvm.inline_asm(value.type, [value], f"shfl.sync.{mode}.b32 $0, $1, {source}, 31, -1;", "=f,f")


def _warp_sum(value: ir.Value) -> ir.Value:
    """The sum over the warp, in every thread, by a butterfly reduction."""
    for bit in range(WARP_SIZE.bit_length() - 1):
        value = arith.addf(value, shuffle("bfly", value, 1 << bit))
    return value


def _float_remainder(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    """C's fmod, which Mosaic lacks. It is exact while the quotient is below 2⁴⁶."""
    remainder = math.absf(dividend)
    modulus = math.absf(divisor)
    is_smaller = arith.cmpf(arith.CmpFPredicate.OLT, remainder, modulus)
    # A large quotient is rounded, which can leave many multiples of the modulus. A second round removes those.
    for _ in range(2):
        # Mosaic's own division can be out by two units in the last place.
        quotient: Any = llvm.inline_asm(dividend.type, [remainder, modulus], "div.rn.f32 $0, $1, $2;", "=f,f,f")
        remainder = math.fma(arith.negf(math.floor(quotient)), modulus, remainder)
    is_negative = arith.cmpf(arith.CmpFPredicate.OLT, remainder, constant(0, FLOAT))
    remainder = arith.select(is_negative, arith.addf(remainder, modulus), remainder)
    return arith.select(is_smaller, dividend, math.copysign(remainder, dividend))


def _fusable(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The GPU's compiler may make one instruction of a product and a sum, as it does for XLA."""
    return functools.partial(operation, fastmath=arith.FastMathFlags.contract)


# For floats, signed integers and unsigned ones.
_BY_KIND: dict[str, tuple[Any, Any, Any]] = {
    "add": (_fusable(arith.addf), arith.addi, arith.addi),
    "sub": (_fusable(arith.subf), arith.subi, arith.subi),
    "mul": (_fusable(arith.mulf), arith.muli, arith.muli),
    "div": (arith.divf, arith.divsi, arith.divui),
    "rem": (_float_remainder, arith.remsi, arith.remui),
    "min": (arith.minimumf, arith.minsi, arith.minui),
    "max": (arith.maximumf, arith.maxsi, arith.maxui),
}


def _compare(op: str, kind: str, left: ir.Value, right: ir.Value) -> ir.Value:
    if kind == "f":
        return arith.cmpf(arith.CmpFPredicate["UNE" if op == "ne" else f"O{op.upper()}"], left, right)
    sign = "" if op in ("eq", "ne") else "s" if kind == "i" else "u"
    return arith.cmpi(arith.CmpIPredicate[sign + op], left, right)


def _convert(value: ir.Value, source: np.dtype[Any], target: np.dtype[Any]) -> ir.Value:
    if source == FLOAT:
        convert = arith.fptosi if target.kind == "i" else arith.fptoui
        return convert(scalar_type(target), value)
    if source == BOOL:
        value = arith.extui(ir.IntegerType.get_signless(32), value)
    if target == FLOAT:
        return (arith.sitofp if source.kind == "i" else arith.uitofp)(scalar_type(target), value)
    return value


def to_word(value: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
    """Everything in memory is an int32 word."""
    word = ir.IntegerType.get_signless(32)
    return arith.extui(word, value) if dtype == BOOL else arith.bitcast(word, value)


def from_word(word: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
    if dtype == BOOL:
        return _compare("ne", "i", word, constant(0, np.dtype(np.int32)))
    return arith.bitcast(scalar_type(dtype), word)


def arithmetic(node: Node, args: Sequence[ir.Value]) -> ir.Value:
    op = node.op
    if node.is_constant:
        return constant(node.detail, node.dtype)
    if op == "thread_in_warp":
        thread = arith.index_cast(scalar_type(node.dtype), thread_number())
        return arith.andi(thread, constant(WARP_SIZE - 1, node.dtype))
    source = node.args[0].dtype
    if op in COMPARISONS:
        return _compare(op, source.kind, *args)
    if op in _PLAIN:
        return _PLAIN[op](*args)
    if op in _BY_KIND:
        for_floats, for_signed, for_unsigned = _BY_KIND[op]
        return {"f": for_floats, "i": for_signed}.get(source.kind, for_unsigned)(*args)
    match op:
        case "mulhi":
            _, high = (arith.mulsi_extended if source.kind == "i" else arith.mului_extended)(*args)
            return high
        case "select_n":
            condition, if_false, if_true = args
            return arith.select(condition, if_true, if_false)
        case "bitcast_convert_type":
            return arith.bitcast(scalar_type(node.dtype), args[0])
        case "convert_element_type":
            return _convert(args[0], source, node.dtype)
        case "warp_sum":
            return _warp_sum(args[0])
    raise NotImplementedError(op)
