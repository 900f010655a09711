"""A multilayer perceptron on a batch. `tensor_cores` and `warp_perceptron` have kernels that may replace it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels.parts import replaceable

# The weights, [input, unit], and the biases, [unit], of each layer.
Layers = Sequence[tuple[Array, Array]]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu, "swish": jax.nn.swish}


@replaceable
def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """[batch, input] to [batch, output], with a linear last layer. Integers, [batch], stand for one-hot inputs."""
    (weights, biases), *later_layers = layers
    products = _one_hot_product(weights, inputs) if inputs.ndim == 1 else inputs @ weights
    outputs = products + biases[None]
    for weights, biases in later_layers:
        outputs = ACTIVATIONS[activation](outputs) @ weights + biases[None]
    return outputs


def _one_hot_product(weights: Array, indices: Array) -> Array:
    """one_hot(indices) @ weights, which is weights[indices]."""
    # A lookup's gradient is a scatter, which a GPU sums in an order that varies. So only a CPU uses the lookup.
    return lax.platform_dependent(
        cpu=lambda: weights.at[indices].get(mode="clip"),
        default=lambda: jax.nn.one_hot(indices, len(weights), dtype=weights.dtype) @ weights,
    )
