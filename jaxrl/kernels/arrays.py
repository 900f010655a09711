"""Array operations written as scalar ones. A node array is a NumPy array with a graph node for each entry."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxrl.kernels.graph import BOOL, FOLDS, Graph, Node, full_range
from jaxrl.kernels.values import LazyArray, Memory, Shape, Value, map_to_nodes

# The parameters of a jaxpr equation.
Params = dict[str, Any]

ELEMENTWISE = {
    *FOLDS, "abs", "acos", "add_any", "asin", "atan", "atan2", "bitcast_convert_type", "ceil", "clamp", "cos",
    "cosh", "div", "erf", "erf_inv", "exp", "exp2", "expm1", "floor", "integer_pow", "is_finite", "log", "log1p",
    "logistic", "one_minus_square", "pow", "rem", "round", "rsqrt", "shift_right_arithmetic", "sign", "sin",
    "sinh", "sqrt", "square", "tan", "tanh",
}  # fmt: skip
# These two give the scalar operation with which each primitive combines entries.
REDUCTIONS = {
    "reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and",
    "reduce_or": "or", "reduce_xor": "xor",
}  # fmt: skip
CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


def _broadcast(shape: Shape, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """As `lax.broadcast_in_dim`: the array's axes become `axes` of the result."""
    new_axes = [axis for axis in range(len(shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(array, new_axes), shape)


def _pad(shape: Shape, params: Params, array: np.ndarray, filler: np.ndarray) -> np.ndarray:
    """As `lax.pad`, in which negative padding drops entries."""
    sources = []
    targets = []
    for length, padded_length, (before, _, gap) in zip(array.shape, shape, params["padding_config"], strict=True):
        positions = before + np.arange(length) * (gap + 1)
        in_range = (positions >= 0) & (positions < padded_length)
        sources.append(in_range)
        targets.append(positions[in_range])
    result = np.broadcast_to(filler, shape).copy()
    result[np.ix_(*targets)] = array[np.ix_(*sources)]
    return result


def _reshape(shape: Shape, params: Params, array: np.ndarray) -> np.ndarray:
    return array.transpose(params["dimensions"] or range(array.ndim)).reshape(shape)


def _slice(shape: Shape, params: Params, array: np.ndarray) -> np.ndarray:
    strides = params["strides"] or (1,) * array.ndim
    # The ellipsis keeps the result an array even if it has no axes.
    index: Any = (*map(slice, params["start_indices"], params["limit_indices"], strides), ...)
    return array[index]


def _unstack(shape: Shape, params: Params, array: np.ndarray) -> list[np.ndarray]:
    axis = params["axis"]
    return [part.reshape(shape) for part in np.split(array, array.shape[axis], axis)]


# The primitives that only move entries. Each function takes the output's shape, the parameters and the operands,
# which are all constants or all node arrays.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda shape, params, array: _broadcast(shape, array, params["broadcast_dimensions"]),
    "concatenate": lambda shape, params, *arrays: np.concatenate(arrays, params["dimension"]),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda shape, params, array: np.flip(array, params["dimensions"]),
    "slice": _slice,
    "split": lambda shape, params, array: np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "squeeze": lambda shape, params, array: array.reshape(shape),
    "stack": lambda shape, params, *arrays: np.stack(arrays, params["axis"]),
    "tile": lambda shape, params, array: np.tile(array, params["reps"]),
    "transpose": lambda shape, params, array: array.transpose(params["permutation"]),
    "unstack": _unstack,
}


def iota(shape: Shape, dtype: DTypeLike, axis: int) -> np.ndarray:
    return _broadcast(shape, np.arange(shape[axis], dtype=dtype), [axis])


def scalar_operation(graph: Graph, name: str, params: Params, dtype: DTypeLike, *args: Node) -> Node:
    """One entry of an elementwise primitive, in terms of the fewer operations that back ends implement."""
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
        case "sign" if operand.dtype.kind == "f":
            # The sign of NaN and of −0 is the number itself, where Mosaic's is ±1 and 0.
            nonzero = graph.apply("gt", graph.apply("abs", operand), 0)
            return graph.where(nonzero, graph.apply("sign", operand), operand)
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


def elementwise(memory: Memory, operation: Callable[..., Node], operands: Sequence[Value], shape: Shape) -> Value:
    """`operation` on each entry. If an operand is lazy so is the result, so that only the entries read are computed."""
    scalars = [memory.broadcast_scalar(operand) for operand in operands]
    if all(scalar is not None for scalar in scalars):
        return np.broadcast_to(np.array(operation(*scalars), object), shape)
    share_flat_index = all(
        scalar is not None or operand.shape == shape for scalar, operand in zip(scalars, operands, strict=True)
    )
    any_lazy = any(isinstance(operand, LazyArray) for operand in operands)
    if not (share_flat_index and any_lazy):
        return map_to_nodes(operation, *map(memory.nodes, operands))
    lazy_operands = [memory.lazy(operand) for operand in operands]

    @functools.cache
    def entry_at(index: Node) -> Node:
        return operation(*(memory.read(operand, index) for operand in lazy_operands))

    return LazyArray(shape, entry_at, frozenset().union(*(operand.tables for operand in lazy_operands)))


def merge_writes(memory: Memory, condition: Node, if_true: Value, if_false: Value) -> Value | None:
    """A select between two versions of one table, as that table with the writes of each made conditional.

    This avoids rewriting every entry. None if the two are not versions of one table.
    """
    if not (isinstance(if_true, LazyArray) and isinstance(if_false, LazyArray) and if_true.base is if_false.base):
        return None
    in_common = 0
    for true_write, false_write in zip(if_true.writes, if_false.writes, strict=False):
        if true_write != false_write:
            break
        in_common += 1
    result: Value = dataclasses.replace(if_true, writes=if_true.writes[:in_common])
    for version, is_chosen in (if_true, condition), (if_false, memory.graph.apply("not", condition)):
        for write in version.writes[in_common:]:
            result = memory.write(result, write.flat_index, write.value, is_chosen)
    return result


def _apply_along(function: Callable[[list[Node]], Node], nodes: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`function` of the entries along `axes`, for each position on the others."""
    axes_last = np.moveaxis(nodes, axes, range(-len(axes), 0))
    shape = axes_last.shape[: axes_last.ndim - len(axes)]
    results = [function(list(axes_last[(*position, ...)].flat)) for position in np.ndindex(shape)]
    return np.array(results, object).reshape(shape)


def _identity_element(op: str, dtype: np.dtype[Any]) -> float:
    """What a reduction of no entries gives."""
    low, high = full_range(dtype) or (-np.inf, np.inf)
    all_bits_set = -1 if low < 0 else high
    return {"mul": 1, "max": low, "min": high, "and": all_bits_set}.get(op, 0)


def reduce(graph: Graph, op: str, nodes: np.ndarray, axes: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """The entries along `axes` combined by `op`, from first to last."""
    identity = graph.constant(_identity_element(op, np.dtype(dtype)), dtype)
    combine = functools.partial(graph.apply, op)
    return _apply_along(lambda row: functools.reduce(combine, row or [identity]), nodes, axes)


def cumulative(graph: Graph, op: str, nodes: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    """As `lax.cumsum`, with `op` in place of addition."""
    reversed_axes = (axis,) if reverse else ()
    combine = np.frompyfunc(functools.partial(graph.apply, op), 2, 1)
    return np.flip(combine.accumulate(np.flip(nodes, reversed_axes), axis), reversed_axes)


def arg_extreme(graph: Graph, largest: bool, nodes: np.ndarray, axes: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """argmax if `largest`, else argmin: the first position of the extreme, or of the first NaN, as in JAX."""

    def position_in(row: list[Node]) -> Node:
        best = row[0]
        best_position = graph.constant(0, dtype)
        for position, value in enumerate(row[1:], 1):
            keep_best = graph.apply("ge" if largest else "le", best, value)
            if value.dtype.kind == "f":
                best_is_nan = graph.apply("ne", best, best)
                keep_best = graph.apply("or", keep_best, best_is_nan)
            best = graph.where(keep_best, best, value)
            best_position = graph.where(keep_best, best_position, graph.constant(position, dtype))
        return best_position

    return _apply_along(position_in, nodes, axes)


def dot_general(
    graph: Graph, left: np.ndarray, right: np.ndarray, dimensions: lax.DotDimensionNumbers, dtype: DTypeLike
) -> np.ndarray:
    """As `lax.dot_general` on node arrays, with the result as [batch, left's free axes, right's free axes]."""
    (left_contracting, right_contracting), (left_batch, right_batch) = dimensions

    def as_matrices(nodes: np.ndarray, batch: Sequence[int], contracting: Sequence[int]) -> np.ndarray:
        """[batch, free, contracting]"""
        free = [axis for axis in range(nodes.ndim) if axis not in (*batch, *contracting)]
        shape = [math.prod(nodes.shape[axis] for axis in axes) for axes in (batch, free, contracting)]
        nodes = map_to_nodes(lambda node: graph.convert(node, dtype), nodes)
        return nodes.transpose(*batch, *free, *contracting).reshape(shape)

    rows = as_matrices(left, left_batch, left_contracting)
    columns = as_matrices(right, right_batch, right_contracting)
    times, plus = ("and", "or") if dtype == BOOL else ("mul", "add")
    products = map_to_nodes(functools.partial(graph.apply, times), rows[:, :, None], columns[:, None])
    return reduce(graph, plus, products, [3], dtype)
