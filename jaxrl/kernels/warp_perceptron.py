"""A multilayer perceptron inside a lane program, shared out among the threads of a warp.

A lane is normally one thread, which would take too long over a network. So each lane gets a whole warp. Its threads
all run the lane's step alike, except that thread t computes hidden units t, t + 32, and so on.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxrl.kernels.graph import INDEX, Node, Range, Unsupported
from jaxrl.kernels.interpreter import Interpreter
from jaxrl.kernels.invariants import Invariant
from jaxrl.kernels.perceptrons import ACTIVATIONS, Layers
from jaxrl.kernels.values import Value, from_entries, from_invariant

WARP_SIZE = 32
_MAX_INPUTS = 64
_MAX_UNITS = 128
_MAX_OUTPUTS = 32

# Its operands are one row of inputs, then each layer's weights and biases. Its result is shaped like the last biases.
PERCEPTRON = Primitive("warp_perceptron")
PERCEPTRON.def_abstract_eval(lambda inputs, *parameters, activation: parameters[-1])


def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """Replaces `perceptrons.perceptron` on a batch of one row, with a primitive that only `expand` can evaluate."""
    *hidden_sizes, output_size = (len(biases) for _, biases in layers)
    ends_fit = inputs.size <= _MAX_INPUTS and output_size <= _MAX_OUTPUTS
    hidden_layers_fit = all(units % WARP_SIZE == 0 and units <= _MAX_UNITS for units in hidden_sizes)
    if len(inputs) > 1 or not ends_fit or not hidden_layers_fit:
        raise Unsupported("a network that a warp cannot share")
    return PERCEPTRON.bind(inputs[0], *jax.tree.leaves(layers), activation=activation)[None]


class _Layer(NamedTuple):
    """A layer's sizes, and where its weights, [input, unit], and biases, [unit], begin among its run's parameters."""

    inputs: int
    units: int
    weights_start: int
    biases_start: int


def _layout(parameters: Sequence[Value]) -> list[_Layer]:
    """The layers, when their weights and biases are flattened and laid end to end."""
    layers = []
    start = 0
    for weights, biases in zip(parameters[::2], parameters[1::2], strict=True):
        inputs, units = weights.shape
        biases_start = start + inputs * units
        layers.append(_Layer(inputs, units, start, biases_start))
        start = biases_start + math.prod(biases.shape)
    return layers


def expand(
    runs: int, copies: int, interpreter: Interpreter, inputs: Value, *parameters: Value, activation: str
) -> Value:
    """The interpreter's rule for `PERCEPTRON`, [output].

    Each `copies` consecutive lanes belong to one run. They have the same parameters, which are stored once.
    """
    arrays = tuple(each.invariant for each in parameters if each.invariant is not None and each.invariant.per_run)
    if len(arrays) < len(parameters):
        raise Unsupported("a network whose weights are not the run's own")
    graph = interpreter.memory
    add = functools.partial(graph.apply, "add")
    multiply = functools.partial(graph.apply, "mul")
    dtype = parameters[0].dtype
    size = sum(parameter.size for parameter in parameters)
    if runs * size >= 2**31:
        raise Unsupported("more weights than an int32 can number")

    def end_to_end(*arrays: Array) -> Array:
        return jnp.concatenate([array[::copies].reshape(runs, -1) for array in arrays], axis=1)

    # One flat table holds the parameters of all runs, and each lane knows where those of its run begin.
    all_parameters = graph.read_only(Invariant(end_to_end, arrays), runs * size, dtype)
    run_starts = Invariant.given(jnp.arange(runs * copies, dtype=INDEX) // copies * size, per_run=True)
    run_start = from_invariant(graph, run_starts, (), INDEX).item()
    thread = graph.node("thread_in_warp", (), INDEX, bounds=Range(0, WARP_SIZE - 1))

    def address(dynamic_offset: Node | int, static_offset: int) -> Node:
        return add(add(run_start, dynamic_offset), static_offset)

    def load(dynamic_offset: Node | int, static_offset: int) -> Node:
        return graph.load(all_parameters, address(dynamic_offset, static_offset))

    def activate(sums: list[Node]) -> list[Node]:
        jaxpr = jax.make_jaxpr(ACTIVATIONS[activation])(jax.ShapeDtypeStruct((len(sums),), dtype))
        (activations,) = interpreter.run(jaxpr, [from_entries(graph, (len(sums),), dtype, sums)])
        return activations.nodes()

    def first_layer_sum(layer: _Layer, first_unit: int) -> Node:
        """Σᵢ xᵢ · W[i, first_unit + thread]. Every thread has all the inputs."""
        if inputs.shape == ():
            # A scalar input stands for a one-hot vector, so it picks a row of the weights.
            hot_row = graph.clamp(graph.convert(inputs.item(), INDEX), 0, layer.inputs - 1)
            return load(add(thread, multiply(hot_row, layer.units)), layer.weights_start + first_unit)
        terms = []
        for row, value in enumerate(inputs.nodes()):
            weight = load(thread, layer.weights_start + row * layer.units + first_unit)
            terms.append(multiply(graph.convert(value, dtype), weight))
        return functools.reduce(add, terms)

    def middle_layer_sum(layer: _Layer, first_unit: int, hidden: list[Node]) -> Node:
        """Σᵢ hᵢ · W[i, first_unit + thread], where each hᵢ is fetched from the thread that computed it."""
        column_start = address(thread, layer.weights_start + first_unit)
        return graph.node("warp_dot", (all_parameters, column_start, *hidden), dtype, layer.units)

    def output_unit(layer: _Layer, unit: int, hidden: list[Node]) -> Node:
        """Σᵢ hᵢ · W[i, unit] + b[unit]. Each thread sums over its hidden units, and the warp adds those sums."""
        terms = []
        for slot, value in enumerate(hidden):
            first_row = slot * WARP_SIZE
            weight = load(multiply(thread, layer.units), layer.weights_start + first_row * layer.units + unit)
            terms.append(multiply(value, weight))
        total = graph.node("warp_sum", (functools.reduce(add, terms),), dtype)
        return add(total, load(0, layer.biases_start + unit))

    *hidden_layers, output_layer = _layout(parameters)
    # This thread's activations in the latest layer: those of units thread, thread + 32, and so on.
    hidden: list[Node] = []
    for depth, layer in enumerate(hidden_layers):
        sums = []
        for first_unit in range(0, layer.units, WARP_SIZE):
            total = first_layer_sum(layer, first_unit) if depth == 0 else middle_layer_sum(layer, first_unit, hidden)
            sums.append(add(total, load(thread, layer.biases_start + first_unit)))
        hidden = activate(sums)
    outputs = [output_unit(output_layer, unit, hidden) for unit in range(output_layer.units)]
    return from_entries(graph, (len(outputs),), dtype, outputs)
