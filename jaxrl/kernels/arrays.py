"""Array operations written as scalar ones."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.kernels.graph import BOOL, FOLDS, Graph, Node, full_range
from jaxrl.kernels.values import Indexed, Memory, Value, each

Shape = tuple[int, ...]
Params = dict[str, Any]

ELEMENTWISE = {
    *FOLDS, "abs", "acos", "add_any", "asin", "atan", "atan2", "bitcast_convert_type", "ceil", "clamp", "cos",
    "cosh", "div", "erf", "erf_inv", "exp", "exp2", "expm1", "floor", "integer_pow", "is_finite", "log", "log1p",
    "logistic", "one_minus_square", "pow", "rem", "round", "rsqrt", "shift_right_arithmetic", "sign", "sin",
    "sinh", "sqrt", "square", "tan", "tanh",
}  # fmt: skip
REDUCTIONS = {
    "reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and",
    "reduce_or": "or", "reduce_xor": "xor",
}  # fmt: skip
RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


def _broadcast(shape: Shape, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(array, [axis for axis in range(len(shape)) if axis not in axes]), shape)


def _pad(shape: Shape, array: np.ndarray, filler: np.ndarray, config: Sequence[Shape]) -> np.ndarray:
    result = np.broadcast_to(filler, shape).copy()
    targets = [low + np.arange(length) * (gap + 1) for length, (low, _, gap) in zip(array.shape, config, strict=True)]
    kept = [(target >= 0) & (target < length) for target, length in zip(targets, shape, strict=True)]
    result[np.ix_(*(target[keep] for target, keep in zip(targets, kept, strict=True)))] = array[np.ix_(*kept)]
    return result


def _slice(array: np.ndarray, params: Params) -> np.ndarray:
    strides = params["strides"] or (1,) * array.ndim
    index: Any = (*map(slice, params["start_indices"], params["limit_indices"], strides), ...)
    return array[index]


# Each takes the output's shape, the parameters and the operands, which are all constants or all cells.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda shape, p, x: _broadcast(shape, x, p["broadcast_dimensions"]),
    "concatenate": lambda shape, p, *xs: np.concatenate(xs, p["dimension"]),
    "pad": lambda shape, p, x, filler: _pad(shape, x, filler, p["padding_config"]),
    "reshape": lambda shape, p, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(shape),
    "rev": lambda shape, p, x: np.flip(x, p["dimensions"]),
    "slice": lambda shape, p, x: _slice(x, p),
    "split": lambda shape, p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda shape, p, x: x.reshape(shape),
    "stack": lambda shape, p, *xs: np.stack(xs, p["axis"]),
    "tile": lambda shape, p, x: np.tile(x, p["reps"]),
    "transpose": lambda shape, p, x: x.transpose(p["permutation"]),
    "unstack": lambda shape, p, x: [part.reshape(shape) for part in np.split(x, x.shape[p["axis"]], p["axis"])],
}


def iota(shape: Shape, dtype: Any, axis: int) -> np.ndarray:
    return _broadcast(shape, np.arange(shape[axis], dtype=dtype), [axis])


def scalar_operation(graph: Graph, name: str, params: Params, dtype: Any, *args: Node) -> Node:
    """One entry of an elementwise primitive, in terms of the fewer operations that back ends implement."""
    x = args[0]
    match name:
        case "add_any":
            return graph.apply("add", *args)
        case "clamp":
            return graph.clamp(args[1], args[0], args[2])
        case "square":
            return graph.apply("mul", x, x)
        case "one_minus_square":
            return graph.apply("mul", graph.apply("add", x, 1), graph.apply("sub", 1, x))
        case "integer_pow":
            factors = [x] * abs(params["y"])
            power = functools.reduce(functools.partial(graph.apply, "mul"), factors, graph.constant(1, dtype))
            return graph.apply("div", 1, power) if params["y"] < 0 else power
        case "is_finite":
            return graph.apply("lt", graph.apply("abs", x), graph.constant(np.inf, x.dtype))
        case "sign" if x.dtype.kind == "f":
            # The sign of NaN and of −0 is the number itself, where Mosaic's is ±1 and 0.
            nonzero = graph.apply("gt", graph.apply("abs", x), 0)
            return graph.where(nonzero, graph.apply("sign", x), x)
        case "pow":
            return graph.apply("pow", x, graph.convert(args[1], dtype))
        case "round":
            return graph.apply("round_to_even" if params["rounding_method"] else "round", x)
        case "select_n" if x.dtype != BOOL:
            return graph.pick(x, list(args[1:]))
        case "div" | "rem" if x.dtype.kind in "iu":
            return _divide(graph, name, *args)
        case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
            return _shift(graph, name, *args)
    return graph.apply(name, *args, dtype=dtype)


def _divide(graph: Graph, name: str, dividend: Node, divisor: Node) -> Node:
    """With XLA's results where a processor's are undefined: x / 0 has all bits set, x % 0 is x, and −2³¹ / −1 wraps."""
    by_zero = undefined = graph.apply("eq", divisor, 0)
    if divisor.dtype.kind == "i":
        lowest = graph.apply("eq", dividend, int(np.iinfo(dividend.dtype).min))
        overflows = graph.where(graph.apply("eq", divisor, -1), lowest, graph.constant(False, BOOL))
        undefined = graph.apply("or", by_zero, overflows)
    result = graph.apply(name, dividend, graph.where(undefined, graph.constant(1, divisor.dtype), divisor))
    return graph.where(by_zero, graph.constant(-1, divisor.dtype) if name == "div" else dividend, result)


def _shift(graph: Graph, name: str, value: Node, amount: Node) -> Node:
    """With XLA's result where a processor's is undefined: a shift by the width or more moves every bit out."""
    last = 8 * value.dtype.itemsize - 1
    within = graph.apply("and", graph.apply("ge", amount, 0), graph.apply("le", amount, last))
    shifted = graph.apply(name, value, graph.where(within, amount, graph.constant(last, amount.dtype)))
    return shifted if name == "shift_right_arithmetic" else graph.where(within, shifted, graph.constant(0, value.dtype))


def elementwise(memory: Memory, operation: Callable[..., Node], operands: Sequence[Value], shape: Shape) -> Value:
    """Cells, or with a table among the operands a formula, so that only the entries needed are computed."""
    scalars = [memory.uniform(operand) for operand in operands]
    if all(scalars):
        return np.broadcast_to(np.array(operation(*scalars), object), shape)
    aligned = all(scalar or operand.shape == shape for scalar, operand in zip(scalars, operands, strict=True))
    if not (aligned and any(isinstance(operand, Indexed) for operand in operands)):
        return each(operation, *map(memory.cells, operands))
    rules = [memory.indexed(operand) for operand in operands]
    formula = functools.cache(lambda index: operation(*(memory.read(rule, index) for rule in rules)))
    return Indexed(shape, formula, frozenset().union(*(rule.tables for rule in rules)))


def choose_version(memory: Memory, condition: Node, if_true: Value, if_false: Value) -> Value | None:
    """Between two versions of one table, the table with the writes of each made conditional."""
    if not (isinstance(if_true, Indexed) and isinstance(if_false, Indexed) and if_true.base is if_false.base):
        return None
    pairs = zip(if_true.writes, if_false.writes, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    result: Value = dataclasses.replace(if_true, writes=if_true.writes[:shared])
    for version, when in (if_true, condition), (if_false, memory.graph.apply("not", condition)):
        for index, entry in version.writes[shared:]:
            result = memory.write(result, index, entry, when)
    return result


def _along(function: Callable[[list[Node]], Node], cells: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`function` of the entries along `axes`, for each position on the others."""
    moved = np.moveaxis(cells, axes, range(-len(axes), 0))
    kept = moved.shape[: moved.ndim - len(axes)]
    return np.array([function(list(moved[(*at, ...)].flat)) for at in np.ndindex(kept)], object).reshape(kept)


def _neutral(op: str, dtype: np.dtype[Any]) -> Any:
    """What a reduction of no entries gives."""
    low, high = full_range(dtype) or (-np.inf, np.inf)
    return {"mul": 1, "max": low, "min": high, "and": -1 if low < 0 else high}.get(op, 0)


def reduce(graph: Graph, op: str, cells: np.ndarray, axes: Sequence[int], dtype: Any) -> np.ndarray:
    empty = graph.constant(_neutral(op, np.dtype(dtype)), dtype)
    return _along(lambda row: functools.reduce(functools.partial(graph.apply, op), row or [empty]), cells, axes)


def running(graph: Graph, op: str, cells: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    flipped = (axis,) if reverse else ()
    combine = np.frompyfunc(functools.partial(graph.apply, op), 2, 1)
    return np.flip(combine.accumulate(np.flip(cells, flipped), axis), flipped)


def arg_extreme(graph: Graph, largest: bool, cells: np.ndarray, axes: Sequence[int], dtype: Any) -> np.ndarray:
    """The first position of the extreme, or of the first NaN, as in JAX."""

    def position(row: list[Node]) -> Node:
        best, at = row[0], graph.constant(0, dtype)
        for index, value in enumerate(row[1:], 1):
            keep = graph.apply("ge" if largest else "le", best, value)
            if value.dtype.kind == "f":
                keep = graph.apply("or", keep, graph.apply("ne", best, best))
            best, at = graph.where(keep, best, value), graph.where(keep, at, graph.constant(index, dtype))
        return at

    return _along(position, cells, axes)


def dot_general(graph: Graph, left: np.ndarray, right: np.ndarray, numbers: Any, dtype: Any) -> np.ndarray:
    (left_summed, right_summed), (left_batch, right_batch) = numbers

    def arranged(cells: np.ndarray, batch: Sequence[int], summed: Sequence[int]) -> np.ndarray:
        """[batch, free, summed]"""
        free = [axis for axis in range(cells.ndim) if axis not in (*batch, *summed)]
        groups = [int(np.prod([cells.shape[axis] for axis in axes])) for axes in (batch, free, summed)]
        return each(lambda cell: graph.convert(cell, dtype), cells).transpose(*batch, *free, *summed).reshape(groups)

    rows, columns = arranged(left, left_batch, left_summed), arranged(right, right_batch, right_summed)
    times, plus = ("and", "or") if dtype == BOOL else ("mul", "add")
    products = each(functools.partial(graph.apply, times), rows[:, :, None], columns[:, None])
    return reduce(graph, plus, products, [3], dtype)
