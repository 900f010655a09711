"""Neural networks: a multilayer perceptron, a convolutional network, and any Flax Linen module."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.approximators.protocols import Function
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Discrete, Space, leaf_spaces
from jaxrl.core.structs import struct
from jaxrl.kernels import perceptrons

# The standard deviation of a normal distribution cut off at ±2.
_TRUNCATED_STD = 0.87962566


@struct
class NetworkFunction(Function):
    """`apply(weights, inputs)` takes a batch of encoded observations, or of discrete states as their numbers."""

    weights: Any
    apply: Callable[[Any, Any], Array] = fields.static()
    space: Space = fields.static()
    rescale: bool = fields.static(False)

    def __call__(self, obs: Any) -> Array:
        return self.on_batch(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], obs))[0]

    def on_batch(self, observations: Any) -> Array:
        # Discrete states stay as numbers: to look up a row of weights is cheaper than a product with a one-hot vector.
        if not isinstance(self.space, Discrete):
            observations = jax.vmap(lambda obs: self.space.encode(obs, self.rescale))(observations)
        return self.apply(self.weights, observations)

    def gradient(self, obs: Any, output: Array | int) -> "NetworkFunction":
        """∇θ f(obs)[output]"""
        return jax.grad(lambda function: function(obs)[output])(self)

    def add_gradient(self, obs: Any, output: Array | int, amount: ArrayLike) -> "NetworkFunction":
        return optax.tree.add_scale(self, amount, self.gradient(obs, output))

    def squared_gradient_norm(self, obs: Any, output: Array | int) -> Array:
        return optax.tree.norm(self.gradient(obs, output), squared=True)


def has_network(tree: Any) -> bool:
    def is_network(node: Any) -> bool:
        return isinstance(node, NetworkFunction)

    return any(map(is_network, jax.tree.leaves(tree, is_network)))


def _is_batch_of_states(inputs: Any) -> bool:
    """Whether these are the numbers of discrete states. All other observations have been encoded as floats."""
    return not isinstance(inputs, dict) and jnp.issubdtype(inputs.dtype, jnp.integer)


@dataclasses.dataclass(frozen=True)
class Perceptron:
    """The `apply` of an `MLP`."""

    activation: str

    def __call__(self, layers: perceptrons.Layers, inputs: Any) -> Array:
        if not _is_batch_of_states(inputs):
            inputs = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(inputs)], axis=1)
        return perceptrons.perceptron(self.activation, layers, inputs)


def layer_norm_field() -> Any:
    return fields.static(None, "Normalise each hidden layer's sums. By default only `pqn` does.", fields.Flag())


@struct
class MLP:
    """Fully connected layers over all of an observation's entries, initialised as Flax's `Dense` is.

    Without `layer_norm` it is plain JAX and not Linen, so that GPU kernels can replace it.
    """

    width: int = fields.whole(64, "Units in each hidden layer.", 1, 8192, static=True)
    depth: int = fields.whole(2, "Hidden layers.", 1, 64, static=True)
    activation: str = fields.static(
        "tanh", "The hidden layers' nonlinearity.", fields.OneOf(tuple(perceptrons.ACTIVATIONS))
    )
    rescale: bool = fields.flag(False, "Map each input's usual range on to −1 to 1.")
    layer_norm: bool | None = layer_norm_field()
    # An agent's default gives way to `Conv` where the observations hold an image.
    is_default: bool = fields.data(False, static=True)

    def __call__(self, outputs: int) -> Any:
        """The Linen module that it is with `layer_norm`."""
        from jaxrl.approximators.modules import NormalisedPerceptronModule

        return NormalisedPerceptronModule(self.width, self.depth, self.activation, outputs)

    def init(self, key: Array, space: Space, outputs: int) -> NetworkFunction:
        if self.layer_norm:
            return dataclasses.replace(Network(self).init(key, space, outputs), rescale=self.rescale)
        sizes = [space.size, *[self.width] * self.depth, outputs]
        shapes = list(itertools.pairwise(sizes))
        # One draw for all the layers, since each draw costs compilation time.
        count = sum(rows * columns for rows, columns in shapes)
        noise = jax.random.truncated_normal(key, -2, 2, (count,)) / _TRUNCATED_STD
        layers = []
        for rows, columns in shapes:
            weights, noise = jnp.split(noise, [rows * columns])
            layers.append((weights.reshape(rows, columns) / rows**0.5, jnp.zeros(columns)))
        return NetworkFunction(layers, Perceptron(self.activation), space, self.rescale)


@dataclasses.dataclass(frozen=True)
class LinenModule:
    """The `apply` of a Linen module. `states` is their number, if observations are discrete."""

    make: Callable[[int], Any]
    states: int
    outputs: int

    def __call__(self, weights: Any, inputs: Any) -> Array:
        if _is_batch_of_states(inputs):
            inputs = jax.nn.one_hot(inputs, self.states)
        return self.make(self.outputs).apply({"params": weights}, inputs)


@struct
class Network:
    """A Flax Linen module of your own, which maps a batch of observations to [batch, output].

    It gets floats in the observation's shape, or a dict of them. Discrete parts are one-hot, and boxes of whole
    numbers are scaled to −1 to 1.
    """

    make: Callable[[int], Any] = fields.static(meaning="Gives the module, from the number of outputs.")

    def init(self, key: Array, space: Space, outputs: int) -> NetworkFunction:
        batch = jax.tree.map(lambda leaf: leaf[None], space.encode(space.example))  # type: ignore[arg-type]
        result, variables = self.make(outputs).init_with_output(key, batch)
        if result.shape != (1, outputs) or set(variables) != {"params"}:
            raise InputError(
                f"The module must give [batch, {outputs}] and have only parameters, "
                f"but it gives {list(result.shape)} and has {sorted(variables)}."
            )
        return NetworkFunction(variables["params"], LinenModule(self.make, space.size, outputs), space)


@struct
class Conv:
    """3×3 convolutions over each image, [height, width] or [height, width, channel], and then a dense layer.

    In a dict observation, the other parts join at the dense layer.
    """

    channels: int = fields.whole(16, "Feature maps in each convolution.", 1, 1024, static=True)
    depth: int = fields.whole(
        1, "Convolutions. Each halves an image that is over 16 pixels across.", 1, 16, static=True
    )
    width: int = fields.whole(64, "Units in the dense layer.", 1, 8192, static=True)
    layer_norm: bool | None = layer_norm_field()

    def __call__(self, outputs: int) -> Any:
        """The Linen module. So this object can be the `make` of a `Network`."""
        from jaxrl.approximators.modules import ConvolutionalModule

        return ConvolutionalModule(self.channels, self.depth, self.width, outputs, bool(self.layer_norm))

    def init(self, key: Array, space: Space, outputs: int) -> NetworkFunction:
        if not any(isinstance(part, Box) and len(part.shape) in (2, 3) for part in leaf_spaces(space)):
            raise InputError("conv needs an image: a box of two or three dimensions. Use approximator=mlp here.")
        return dataclasses.replace(Network(self).init(key, space, outputs), rescale=True)
