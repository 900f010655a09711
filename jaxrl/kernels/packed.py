"""A perceptron with two hidden layers of 64, laid out for the tensor cores.

    hidden1 = f(inputs · weights1 + bias1)
    hidden2 = f(hidden1 · weights2 + bias2)
    outputs = hidden2 · weights3 + bias3

The tensor cores take no matrix narrower than 16 columns, so the narrow parameters share one matrix, `ends`. Inputs and
outputs are as wide as it is, and each uses only its own columns:

    columns      | inputs     | 1     | 1     | outputs  | extras | padding
    ends         | weights1ᵀ  | bias1 | bias2 | weights3 | 0      | 0
    offsets      | 0          | 0     | 0     | bias3    | extras | 0
    input rows   | inputs     | 1     | 0     | 0        | 0      | 0

Extras are parameters beside the network's, such as a policy's standard deviations. They come out with the outputs.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.perceptrons import Layers

HIDDEN = 64
_NARROWEST = 16


class Packed(NamedTuple):
    """The parameters or their gradients, as arrays or as references to them."""

    middle: Any  # weights2, [HIDDEN, HIDDEN]
    ends: Any  # [HIDDEN, width]
    offsets: Any  # [width]


class Columns(NamedTuple):
    """How many of each kind there are."""

    inputs: int
    outputs: int
    extras: int = 0

    @classmethod
    def of(cls, layers: Layers, widest: int, extras: int = 0) -> "Columns":
        """Raises `Unsupported` unless the network has this form, and fits in the `widest` columns."""
        (weights1, _), *middle, (_, bias3) = layers
        columns = cls(len(weights1), len(bias3), extras)
        has_form = [weights.shape for weights, _ in middle] == [(HIDDEN, HIDDEN)]
        if not has_form or columns.width > widest or weights1.dtype != jnp.float32:
            raise Unsupported("a network that the tensor cores' kernels do not take")
        return columns

    @property
    def bias1(self) -> int:
        return self.inputs

    @property
    def bias2(self) -> int:
        return self.inputs + 1

    @property
    def first_output(self) -> int:
        return self.inputs + 2

    @property
    def first_extra(self) -> int:
        return self.first_output + self.outputs

    @property
    def used(self) -> int:
        return self.first_extra + self.extras

    @property
    def width(self) -> int:
        return _NARROWEST * math.ceil(self.used / _NARROWEST)

    def padded(self, array: Array, first: int = 0) -> Array:
        """[..., column] to [..., width], with the given columns from `first` on and zeros around them."""
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(first, self.width - first - array.shape[-1])])

    def pack(self, layers: Layers, extras: Array | None = None) -> Packed:
        (weights1, bias1), (weights2, bias2), (weights3, bias3) = layers
        ends = jnp.concatenate([weights1.T, bias1[:, None], bias2[:, None], weights3], axis=1)
        offsets = bias3 if extras is None else jnp.concatenate([bias3, extras])
        return Packed(weights2, self.padded(ends), self.padded(offsets, self.first_output))

    def unpack(self, packed: Packed) -> tuple[Layers, Array]:
        """The layers and the extras."""
        middle, ends, offsets = packed
        outputs = slice(self.first_output, self.first_extra)
        layers = [
            (ends[:, : self.inputs].T, ends[:, self.bias1]),
            (middle, ends[:, self.bias2]),
            (ends[:, outputs], offsets[outputs]),
        ]
        return layers, offsets[self.first_extra : self.used]

    def input_rows(self, inputs: Array) -> Array:
        """[row, input], or integers for one-hot inputs, to bfloat16, [row, width]."""
        if inputs.ndim == 1:
            inputs = jax.nn.one_hot(inputs, self.inputs)
        with_ones = jnp.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
        return self.padded(with_ones).astype(jnp.bfloat16)


def in_blocks(rows: Array, block_rows: int, mode: str = "constant") -> Array:
    """[row, ...] to [block, block_rows, ...]. The last block is padded as `jnp.pad` does in this mode."""
    padding = [(0, -len(rows) % block_rows)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, mode).reshape(-1, block_rows, *rows.shape[1:])
