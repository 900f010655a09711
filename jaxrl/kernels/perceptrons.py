"""A multilayer perceptron on a batch. `tensor_cores` and `teams` have kernels that may stand in for it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels.parts import replaceable

Layers = Sequence[tuple[Array, Array]]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu, "swish": jax.nn.swish}


@replaceable
def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """[batch, input] to [batch, output], through (weights, biases) pairs. Inputs of shape [batch] stand for one-hot."""
    (weights, biases), *later = layers
    outputs = (_rows(weights, inputs) if inputs.ndim == 1 else inputs @ weights) + biases[None]
    for weights, biases in later:
        outputs = ACTIVATIONS[activation](outputs) @ weights + biases[None]
    return outputs


def _rows(weights: Array, numbers: Array) -> Array:
    # A lookup's gradient is a scatter, which a GPU sums in an order that varies. There the product is cheap.
    return lax.platform_dependent(
        cpu=lambda: weights.at[numbers].get(mode="clip"),
        default=lambda: jax.nn.one_hot(numbers, len(weights), dtype=weights.dtype) @ weights,
    )
