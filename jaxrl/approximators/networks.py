"""Neural networks: a multilayer perceptron, and any Flax Linen module."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Space
from jaxrl.core.structs import struct
from jaxrl.kernels import perceptrons
from jaxrl.rules import trees

# The standard deviation of a normal distribution cut off at ±2.
_TRUNCATED_SPREAD = 0.87962566


@struct
class NetworkFunction:
    """`apply(weights, inputs)` takes observation vectors, [batch, input], or states, [batch]."""

    weights: Any
    apply: Callable[[Any, Array], Array] = fields.static()
    space: Space = fields.static()
    rescale: bool = fields.static(False)

    def __call__(self, obs: Array) -> Array:
        return self.on_batch(jnp.asarray(obs)[None])[0]

    def on_batch(self, observations: Array) -> Array:
        if self.rescale and isinstance(self.space, Box):
            observations = jax.vmap(self.space.normalise)(observations)
        return self.apply(self.weights, observations)

    def slope(self, obs: Array, output: Array | int) -> "NetworkFunction":
        return jax.grad(lambda function: function(obs)[output])(self)

    def add_gradient(self, obs: Array, output: Array | int, amount: Array | float) -> "NetworkFunction":
        return trees.added(self, self.slope(obs, output), amount)

    def sensitivity(self, obs: Array, output: Array | int) -> Array:
        return trees.squared_norm(self.slope(obs, output))

    @property
    def regions(self) -> int:
        return 1

    def region(self, obs: Array) -> int:
        return 0


def has_network(tree: Any) -> bool:
    def is_network(node: Any) -> bool:
        return isinstance(node, NetworkFunction)

    return any(map(is_network, jax.tree.leaves(tree, is_network)))


@dataclasses.dataclass(frozen=True)
class Perceptron:
    activation: str

    def __call__(self, layers: perceptrons.Layers, inputs: Array) -> Array:
        return perceptrons.perceptron(self.activation, layers, inputs)


@struct
class MLP:
    """Fully connected layers, started as Flax's `Dense` starts them."""

    width: int = fields.whole(64, "Units in each hidden layer.", 1, 8192, static=True)
    depth: int = fields.whole(2, "Hidden layers.", 1, 64, static=True)
    activation: str = fields.static(
        "tanh", "The hidden layers' nonlinearity.", fields.OneOf(tuple(perceptrons.ACTIVATIONS))
    )
    rescale: bool = fields.flag(False, "Map each input's usual range on to −1 to 1.")

    def init(self, key: Array, space: Space, outputs: int) -> NetworkFunction:
        sizes = [space.size, *[self.width] * self.depth, outputs]
        shapes = list(itertools.pairwise(sizes))
        # One draw for all the layers, since each draw costs compilation time.
        noise = (
            jax.random.truncated_normal(key, -2, 2, (sum(rows * columns for rows, columns in shapes),))
            / _TRUNCATED_SPREAD
        )
        layers = []
        for rows, columns in shapes:
            drawn, noise = noise[: rows * columns], noise[rows * columns :]
            layers.append((drawn.reshape(rows, columns) / rows**0.5, jnp.zeros(columns)))
        return NetworkFunction(layers, Perceptron(self.activation), space, self.rescale)


@dataclasses.dataclass(frozen=True)
class LinenModule:
    make: Callable[[int], Any]
    inputs: int
    outputs: int

    def __call__(self, weights: Any, inputs: Array) -> Array:
        rows = jax.nn.one_hot(inputs, self.inputs) if inputs.ndim == 1 else inputs
        return self.make(self.outputs).apply({"params": weights}, rows)


@struct
class Network:
    """A Flax Linen module of your own, which maps [batch, input] to [batch, output]."""

    make: Callable[[int], Any] = fields.static(meaning="Gives the module, from the number of outputs.")

    def init(self, key: Array, space: Space, outputs: int) -> NetworkFunction:
        result, variables = self.make(outputs).init_with_output(key, jnp.zeros((1, space.size)))
        if result.shape != (1, outputs) or set(variables) != {"params"}:
            raise InputError(
                f"The module must give [batch, {outputs}] and have only parameters, "
                f"but it gives {list(result.shape)} and has {sorted(variables)}."
            )
        return NetworkFunction(variables["params"], LinenModule(self.make, space.size, outputs), space)
