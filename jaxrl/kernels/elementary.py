"""Elementary functions as polynomials, in float32.

A CPU's maths library takes one number at a time, while these run in all lanes at once. They are within 3 units in the
last place. The coefficients are Taylor's, on an interval small enough for that.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.kernels.graph import FLOAT, INDEX, Graph, Loop, Node, Unsupported

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Beyond this, three floats hold too few digits of π/2 to reduce an angle.
_LARGEST_ANGLE = 1e5

# Giles (2010), "Approximating the erfinv function": the single-precision polynomials that XLA also uses.
_ERF_INV_CENTRE = (
    1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087, -4.39150654e-06, -3.5233877e-06,
    3.43273939e-07, 2.81022636e-08,
)  # fmt: skip
_ERF_INV_TAIL = (
    2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773, -0.00367342844, 0.00134934322,
    0.000100950558, -0.000200214257,
)  # fmt: skip


def _polynomial(graph: Graph, x: Node, coefficients: Sequence[float]) -> Node:
    """c₀ + c₁ x + c₂ x² + ..., by Horner's rule."""
    total = graph.constant(coefficients[-1], FLOAT)
    for coefficient in reversed(coefficients[:-1]):
        total = graph.apply("fma", total, x, coefficient)
    return total


def _reduced(graph: Graph, x: Node, period: float, terms: int) -> tuple[Node, Node]:
    """The integer k nearest to x / period, and x − k · period. The period is the sum of `terms` floats."""
    multiples = graph.apply("round_to_even", graph.apply("mul", x, 1 / period))
    for _ in range(terms):
        term = float(np.float32(period))
        x = graph.apply("fma", multiples, -term, x)
        period -= term
    # To add 1.5 · 2²³ leaves a small integer in the low bits, which is cheaper than a conversion that saturates.
    shift = np.float32(1.5 * 2**_MANTISSA_BITS)
    return graph.apply("sub", _bits(graph, graph.apply("add", multiples, float(shift))), int(shift.view(np.int32))), x


def _bits(graph: Graph, x: Node) -> Node:
    return graph.apply("bitcast_convert_type", x, dtype=INDEX)


def _from_bits(graph: Graph, bits: Node) -> Node:
    return graph.apply("bitcast_convert_type", bits, dtype=FLOAT)


def _power_of_two(graph: Graph, exponent: Node) -> Node:
    return _from_bits(graph, graph.apply("shift_left", graph.apply("add", exponent, _EXPONENT_BIAS), _MANTISSA_BITS))


def _exp_parts(graph: Graph, x: Node) -> tuple[Node, Node]:
    """k and p, such that exp(x) = 2ᵏ (1 + p)."""
    exponent, rest = _reduced(graph, x, math.log(2), terms=2)
    series = _polynomial(graph, rest, [1 / math.factorial(power) for power in range(2, 8)])
    return exponent, graph.apply("fma", graph.apply("mul", rest, rest), series, rest)


def _limited(graph: Graph, x: Node, low: float, high: float) -> Node:
    """NaN stays NaN."""
    x = graph.where(graph.apply("lt", x, low), graph.constant(low, FLOAT), x)
    return graph.where(graph.apply("gt", x, high), graph.constant(high, FLOAT), x)


def exp(graph: Graph, x: Node) -> Node:
    exponent, fraction = _exp_parts(graph, _limited(graph, x, -105, 89))
    # In two factors, so that the result can overflow or underflow while neither of them does.
    half = graph.apply("shift_right_arithmetic", exponent, 1)
    scale = _power_of_two(graph, half)
    partial = graph.apply("fma", fraction, scale, scale)
    return graph.apply("mul", partial, _power_of_two(graph, graph.apply("sub", exponent, half)))


def tanh(graph: Graph, x: Node) -> Node:
    """m / (m + 2), where m = exp(2x) − 1."""
    exponent, fraction = _exp_parts(graph, _limited(graph, graph.apply("add", x, x), -20, 20))
    scale = _power_of_two(graph, exponent)
    less_one = graph.apply("fma", fraction, scale, graph.apply("sub", scale, 1))
    return graph.apply("div", less_one, graph.apply("add", less_one, 2))


def log(graph: Graph, x: Node) -> Node:
    """k log 2 + 2 artanh(f / (f + 2)), where x = 2ᵏ (1 + f) and 1 + f is between √½ and √2."""
    bits = _bits(graph, x)
    from_root_half = graph.apply("sub", bits, int(np.float32(math.sqrt(0.5)).view(np.int32)))
    exponent = graph.apply("shift_right_arithmetic", from_root_half, _MANTISSA_BITS)
    mantissa = _from_bits(graph, graph.apply("sub", bits, graph.apply("shift_left", exponent, _MANTISSA_BITS)))
    ratio = graph.apply("div", graph.apply("sub", mantissa, 1), graph.apply("add", mantissa, 1))
    series = _polynomial(graph, graph.apply("mul", ratio, ratio), [2 / odd for odd in range(1, 10, 2)])
    result = graph.apply("fma", graph.convert(exponent, FLOAT), math.log(2), graph.apply("mul", ratio, series))
    result = graph.where(graph.apply("lt", x, np.inf), result, x)
    unless_positive = graph.where(
        graph.apply("eq", x, 0), graph.constant(-np.inf, FLOAT), graph.constant(np.nan, FLOAT)
    )
    return graph.where(graph.apply("gt", x, 0), result, unless_positive)


def log1p(graph: Graph, x: Node) -> Node:
    """log(u) + (x − (u − 1)) / u, where u is 1 + x as rounded. The second term makes up for that rounding."""
    rounded = graph.apply("add", x, 1)
    correction = graph.apply("div", graph.apply("sub", x, graph.apply("sub", rounded, 1)), rounded)
    result = log(graph, rounded)
    is_finite = graph.apply("lt", graph.apply("abs", result), np.inf)
    return graph.where(is_finite, graph.apply("add", result, correction), result)


def _sine(name: str, quarter_turns: int, graph: Graph, x: Node) -> Node:
    """sin(x + quarter_turns · π/2). `name` is the library's function for that, which takes the largest angles."""
    quadrant, angle = _reduced(graph, x, math.pi / 2, terms=3)
    quadrant = graph.apply("add", quadrant, quarter_turns)
    square = graph.apply("mul", angle, angle)
    sine_series = _polynomial(graph, square, [(-1) ** term / math.factorial(2 * term + 1) for term in range(1, 5)])
    sine = graph.apply("fma", graph.apply("mul", square, angle), sine_series, angle)
    cosine = _polynomial(graph, square, [(-1) ** term / math.factorial(2 * term) for term in range(5)])
    result = graph.where(graph.apply("ne", graph.apply("and", quadrant, 1), 0), cosine, sine)
    result = graph.where(graph.apply("ne", graph.apply("and", quadrant, 2), 0), graph.apply("neg", result), result)

    if_large = Loop(graph.constant(1), running=graph.apply("gt", graph.apply("abs", x), _LARGEST_ANGLE))
    corrected = if_large.carry(result)
    # It takes the angle from the loop, or else it would be computed before the loop, always.
    corrected.next = graph.node(name, (if_large.carry(x).current,), FLOAT)
    return corrected.final


def erf_inv(graph: Graph, x: Node) -> Node:
    """x · p(w), where w = −log(1 − x²), with one polynomial p for the centre and another for the tails."""
    if x.dtype != FLOAT:
        raise Unsupported(f"the operation 'erf_inv' on {x.dtype}, as in a normal draw")
    w = graph.apply("neg", graph.apply("log1p", graph.apply("neg", graph.apply("mul", x, x))))
    centre = _polynomial(graph, graph.apply("sub", w, 2.5), _ERF_INV_CENTRE)
    tail = _polynomial(graph, graph.apply("sub", graph.apply("sqrt", w), 3), _ERF_INV_TAIL)
    factor = graph.where(graph.apply("lt", w, 5), centre, tail)
    is_at_an_end = graph.apply("eq", graph.apply("abs", x), 1)
    return graph.apply("mul", graph.where(is_at_an_end, graph.constant(np.inf, FLOAT), factor), x)


# For a target whose own are slow, by the name of the operation.
FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": exp,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "sin": functools.partial(_sine, "sin", 0),
    "cos": functools.partial(_sine, "cos", 1),
}
