"""A perceptron inside a lane program, shared out among a team of threads.

One thread would take too long over a network. So each lane gets a whole warp, whose members all run the lane's
step alike, except that member m computes hidden units m, m + 32, and so on.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from jaxrl.kernels.graph import INDEX, Node, Unsupported
from jaxrl.kernels.interpreter import Interpreter
from jaxrl.kernels.perceptrons import ACTIVATIONS, Layers
from jaxrl.kernels.values import Invariant, Value

TEAM = 32
_MOST_INPUTS, _MOST_UNITS, _MOST_OUTPUTS = 64, 128, 32

PERCEPTRON = Primitive("team_perceptron")
PERCEPTRON.def_abstract_eval(lambda inputs, *leaves, activation: leaves[-1])


def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """Stands in for `perceptrons.perceptron` on one row, as an operation that only `expand` can evaluate."""
    *hidden, outputs = (len(biases) for _, biases in layers)
    narrow = inputs.size <= _MOST_INPUTS and outputs <= _MOST_OUTPUTS
    if len(inputs) > 1 or not narrow or any(units % TEAM or units > _MOST_UNITS for units in hidden):
        raise Unsupported("a network that a team cannot share")
    return PERCEPTRON.bind(inputs[0], *jax.tree.leaves(layers), activation=activation)[None]


def expand(copies: int, interpreter: Interpreter, inputs: Value, *leaves: Any, activation: str) -> np.ndarray:
    """The outputs as nodes. Each `copies` consecutive lanes have the same weights, which are stored once."""
    if not all(isinstance(leaf, Invariant) and leaf.per_run for leaf in leaves):
        raise Unsupported("a network whose weights are not the run's own")
    memory, graph = interpreter.memory, interpreter.graph
    lanes = len(leaves[0].array)
    packed = jnp.concatenate([leaf.array[::copies].reshape(lanes // copies, -1) for leaf in leaves], axis=1)
    if packed.size >= 2**31:
        raise Unsupported("more weights than an int32 can number")
    weights = memory.indexed(Invariant(packed.ravel(), False))
    own = memory.cells(Invariant(jnp.arange(lanes, dtype=INDEX) // copies * packed.shape[1], True)).item()
    add, multiply = (functools.partial(graph.apply, op) for op in ("add", "mul"))
    member = graph.node("member", (), INDEX, within=(0, TEAM - 1))
    starts = np.cumsum([0, *(np.prod(leaf.shape) for leaf in leaves)]).tolist()

    def entry(leaf: int, varying: Node | int, fixed: int) -> Node:
        return memory.read(weights, add(add(own, varying), starts[leaf] + fixed))

    def activated(sums: list[Node]) -> list[Node]:
        function = jax.make_jaxpr(ACTIVATIONS[activation])(jax.ShapeDtypeStruct((len(sums),), packed.dtype))
        return list(memory.cells(interpreter.run(function, [np.array(sums, object)])[0]))

    def first_layer(unit: int) -> Node:
        rows, units = leaves[0].shape
        if inputs.shape == ():
            row = graph.clamp(graph.convert(memory.cells(inputs).item(), INDEX), 0, rows - 1)
            return entry(0, add(member, multiply(row, units)), unit)
        values = (graph.convert(value, packed.dtype) for value in memory.cells(inputs))
        return functools.reduce(
            add, (multiply(value, entry(0, member, row * units + unit)) for row, value in enumerate(values))
        )

    def middle_layer(leaf: int, held: list[Node], unit: int) -> Node:
        top = add(add(own, member), starts[leaf] + unit)
        return graph.node("team_dot", (top, *held), packed.dtype, (weights.base, leaves[leaf].shape[1]))

    def last_layer(held: list[Node], output: int) -> Node:
        leaf, outputs = len(leaves) - 2, leaves[-1].shape[0]
        terms = (
            multiply(value, entry(leaf, multiply(member, outputs), slot * TEAM * outputs + output))
            for slot, value in enumerate(held)
        )
        return add(graph.node("team_sum", (functools.reduce(add, terms),), packed.dtype), entry(leaf + 1, 0, output))

    held: list[Node] = []
    for leaf in range(0, len(leaves) - 2, 2):
        layer = functools.partial(middle_layer, leaf, held) if leaf else first_layer
        held = activated(
            [add(layer(unit), entry(leaf + 1, member, unit)) for unit in range(0, leaves[leaf].shape[1], TEAM)]
        )
    return np.array([last_layer(held, output) for output in range(leaves[-1].shape[0])], object)
