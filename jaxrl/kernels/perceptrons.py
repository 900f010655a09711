"""A multilayer perceptron on a batch: by XLA, or where that is switched on and the shapes allow, by a GPU kernel."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

Layers = Sequence[tuple[Array, Array]]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu, "swish": jax.nn.swish}
_fused_calls: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("fused_calls", default=None)


@contextlib.contextmanager
def fusing() -> Iterator[list[int]]:
    """While this lasts, tracing uses the kernel where it can. The list gains the batch size of each such call."""
    calls: list[int] = []
    token = _fused_calls.set(calls)
    try:
        yield calls
    finally:
        _fused_calls.reset(token)


@dataclasses.dataclass(frozen=True)
class Perceptron:
    activation: str

    def __call__(self, layers: Layers, inputs: Array) -> Array:
        """[batch, input] to [batch, output], through (weights, biases) pairs."""
        if (calls := _fused_calls.get()) is not None:
            from jaxrl.kernels import tensor_cores

            if tensor_cores.fits(self.activation, layers, inputs):
                calls.append(len(inputs))
                return tensor_cores.perceptron(self.activation, layers, inputs)
        for weights, biases in layers[:-1]:
            inputs = ACTIVATIONS[self.activation](inputs @ weights + biases[None])
        weights, biases = layers[-1]
        return inputs @ weights + biases[None]
