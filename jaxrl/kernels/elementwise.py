"""Elementwise primitives, in terms of the fewer scalar operations that targets implement."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxrl.kernels import elementary, rearranging
from jaxrl.kernels.graph import BOOL, FOLDS, Graph, Node
from jaxrl.kernels.indices import Index, Shape
from jaxrl.kernels.values import Filled, Value, choose, computed

# The parameters of a jaxpr equation.
Params = dict[str, Any]

NAMES = {
    *FOLDS, "abs", "acos", "acosh", "add_any", "asin", "asinh", "atan", "atan2", "atanh", "bitcast_convert_type",
    "cbrt", "ceil", "clamp", "clz", "cos", "cosh", "div", "erf", "erf_inv", "exp", "exp2", "expm1", "floor",
    "integer_pow", "is_finite", "le_to", "log", "log1p", "log2", "logistic", "lt_to", "not", "one_minus_square",
    "population_count", "pow", "rem", "round", "rsqrt", "shift_right_arithmetic", "sign", "sin", "sinh", "sqrt",
    "square", "tan", "tanh",
}  # fmt: skip


def apply(name: str, params: Params, shape: Shape, dtype: DTypeLike, operands: Sequence[Value]) -> Value:
    """An elementwise primitive. Each operand has this shape, or none, or length 1 on some axes."""
    first, *others = operands
    memory = first.memory
    if name == "convert_element_type" and first.dtype == dtype:
        return first
    if name == "select_n" and isinstance(first, Filled) and len(others) == 2:
        if_false, if_true = others
        is_true = first.node if first.dtype == BOOL else memory.apply("gt", first.node, 0)
        return choose(is_true, if_true, if_false)
    operation: Callable[..., Node] = functools.partial(scalar_operation, memory, name, params, dtype)
    if all(isinstance(operand, Filled) for operand in operands):
        return Filled(memory, operation(*(operand.item() for operand in operands)), shape)
    operands = [rearranging.broadcast(operand, shape, range(len(operand.shape))) for operand in operands]

    def entry(index: Index) -> Node:
        return operation(*[operand.at(index) for operand in operands])

    return computed(shape, dtype, entry, operands)


def scalar_operation(graph: Graph, name: str, params: Params, dtype: DTypeLike, *args: Node) -> Node:
    """One entry of an elementwise primitive."""
    operand = args[0]
    match name:
        case "add_any":
            return graph.apply("add", *args)
        case "clamp":
            low, value, high = args
            return graph.clamp(value, low, high)
        case "square":
            return graph.apply("mul", operand, operand)
        case "one_minus_square":
            return graph.apply("mul", graph.apply("add", operand, 1), graph.apply("sub", 1, operand))
        case "integer_pow":
            return _integer_power(graph, operand, params["y"], dtype)
        case "is_finite":
            return graph.apply("lt", graph.apply("abs", operand), graph.constant(np.inf, operand.dtype))
        case "sign":
            # The sign of NaN and of −0 is the number itself.
            unless_positive = graph.where(graph.apply("lt", operand, 0), graph.constant(-1, dtype), operand)
            return graph.where(graph.apply("gt", operand, 0), graph.constant(1, dtype), unless_positive)
        case "logistic":
            return graph.apply("div", 1, graph.apply("add", graph.apply("exp", graph.apply("neg", operand)), 1))
        case "rsqrt":
            return graph.apply("div", 1, graph.apply("sqrt", operand))
        case "erf_inv":
            return elementary.erf_inv(graph, operand)
        case "neg" if operand.dtype.kind != "f":
            return graph.apply("sub", 0, operand)
        case "abs" if operand.dtype.kind != "f":
            return graph.apply("max", operand, graph.apply("sub", 0, operand))
        case "convert_element_type" if operand.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
            return _to_integer(graph, operand, np.dtype(dtype))
        case "le_to" | "lt_to":
            return graph.apply(name.removesuffix("_to"), *(_in_total_order(graph, arg) for arg in args))
        case "not":
            return graph.logical_not(operand)
        case "pow":
            base, exponent = args
            return graph.apply("pow", base, graph.convert(exponent, dtype))
        case "round":
            return graph.apply("round_to_even" if params["rounding_method"] else "round", operand)
        case "select_n" if operand.dtype != BOOL:
            selector, *cases = args
            return graph.select(selector, cases)
        case "div" | "rem" if operand.dtype.kind in "iu":
            return _integer_division(graph, name, *args)
        case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
            return _shift(graph, name, *args)
    return graph.apply(name, *args, dtype=dtype)


def _in_total_order(graph: Graph, value: Node) -> Node:
    """A float as an integer that is ordered as in a sort, with NaN beyond infinity."""
    if value.dtype.kind != "f":
        return value
    bits = graph.apply("bitcast_convert_type", value, dtype=f"int{8 * value.dtype.itemsize}")
    return graph.where(graph.apply("lt", bits, 0), graph.apply("xor", bits, np.iinfo(bits.dtype).max), bits)


def _to_integer(graph: Graph, value: Node, dtype: np.dtype[Any]) -> Node:
    """With XLA's results where a processor's are undefined: NaN gives 0, and the ends saturate."""
    limits = np.iinfo(dtype)
    highest = value.dtype.type(limits.max)
    if int(highest) > limits.max:
        highest = np.nextafter(highest, value.dtype.type(0))
    number = graph.where(graph.apply("eq", value, value), value, graph.constant(0, value.dtype))
    integer = graph.convert(graph.clamp(number, limits.min, float(highest)), dtype)
    return graph.where(graph.apply("gt", value, float(highest)), graph.constant(limits.max, dtype), integer)


def _integer_power(graph: Graph, base: Node, exponent: int, dtype: DTypeLike) -> Node:
    power = graph.constant(1, dtype)
    for _ in range(abs(exponent)):
        power = graph.apply("mul", power, base)
    return graph.apply("div", 1, power) if exponent < 0 else power


def _integer_division(graph: Graph, name: str, dividend: Node, divisor: Node) -> Node:
    """With XLA's results where a processor's are undefined: x / 0 has all bits set, x % 0 is x, and −2³¹ / −1 wraps."""
    by_zero = graph.apply("eq", divisor, 0)
    undefined = by_zero
    if divisor.dtype.kind == "i":
        is_lowest = graph.apply("eq", dividend, int(np.iinfo(dividend.dtype).min))
        overflows = graph.where(graph.apply("eq", divisor, -1), is_lowest, graph.constant(False, BOOL))
        undefined = graph.apply("or", by_zero, overflows)
    safe_divisor = graph.where(undefined, graph.constant(1, divisor.dtype), divisor)
    result = graph.apply(name, dividend, safe_divisor)
    result_by_zero = graph.constant(-1, divisor.dtype) if name == "div" else dividend
    return graph.where(by_zero, result_by_zero, result)


def _shift(graph: Graph, name: str, value: Node, amount: Node) -> Node:
    """With XLA's result where a processor's is undefined: a shift by the width or more moves every bit out."""
    top_bit = 8 * value.dtype.itemsize - 1
    in_range = graph.apply("and", graph.apply("ge", amount, 0), graph.apply("le", amount, top_bit))
    safe_amount = graph.where(in_range, amount, graph.constant(top_bit, amount.dtype))
    result = graph.apply(name, value, safe_amount)
    if name == "shift_right_arithmetic":
        return result
    return graph.where(in_range, result, graph.constant(0, value.dtype))
