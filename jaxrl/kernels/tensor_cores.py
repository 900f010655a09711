"""The forward and backward passes of a packed perceptron on Hopper's tensor cores, for use inside a kernel.

A block of rows goes through the whole network, so activations never leave the chip. Products take bfloat16 operands and
sum in float32. A tile is a matrix in shared memory, laid out as the tensor cores need it. `d_x` is the gradient of the
loss with respect to x.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.indices import Shape
from jaxrl.kernels.packed import HIDDEN, Columns, Packed

# A Pallas reference to memory. Pallas has several classes for these, with no common type.
Ref = Any

# How a block's threads share out a matrix, a number for each of its rows, and a number for each of its columns.
MATRIX = plgpu.Layout.WGMMA
BY_ROW = MATRIX.reduce(1)
BY_COLUMN = MATRIX.reduce(0)
# The widest swizzle that operands of 16 columns allow. Both operands of a product must agree.
_SWIZZLE_BYTES = 32


class Activation(NamedTuple):
    """f, and the gradient with respect to x from f(x) and the gradient with respect to that."""

    function: Callable[[Array], Array]
    backward: Callable[[Array, Array], Array]


_ACTIVATIONS = {
    "tanh": Activation(jnp.tanh, lambda output, d_output: d_output * (1 - output * output)),
    "relu": Activation(lambda x: jnp.maximum(x, 0.0), lambda output, d_output: jnp.where(output > 0, d_output, 0.0)),
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name}, which the tensor cores' kernels do not take")
    return _ACTIVATIONS[name]


def load(ref: Ref, layout: Any = MATRIX) -> Array:
    """From global memory."""
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]


def store(ref: Ref, value: Array) -> None:
    """To global memory."""
    if value.ndim == 1 and hasattr(plgpu, "store"):
        # From jax 0.12, a plain store must fill whole cache lines, which a vector of 16 does not.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def load_packed(refs: Packed) -> Packed:
    return Packed(load(refs.middle), load(refs.ends), load(refs.offsets, BY_COLUMN))


def zeros(shape: Shape, layout: Any = MATRIX) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def _tile(rows: int, columns: int) -> Any:
    # A bfloat16 has two bytes.
    transforms = (plgpu.TilingTransform((8, _SWIZZLE_BYTES // 2)), plgpu.SwizzleTransform(_SWIZZLE_BYTES))
    return plgpu.SMEM((rows, columns), jnp.bfloat16, transforms=transforms)


def _transpose(tile: Ref) -> Ref:
    return tile.transpose((1, 0))


def _products(*pairs: tuple[Ref | Array, Ref], plus: Array | None = None) -> Array:
    """The sum of left · right over the pairs. `right` is a tile, and `left` a tile or an array in registers."""

    def accumulate(accumulator: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)

    left, right = pairs[0]
    first = zeros((left.shape[0], right.shape[1])) if plus is None else plus
    return pl.run_state(accumulate)(plgpu.ACC.init(first))


class ForwardTiles(NamedTuple):
    """`ones` is 1 in the column of bias2 and 0 elsewhere. A product with it adds that bias, or sums its gradient."""

    middle: Ref
    ends: Ref
    ones: Ref

    @classmethod
    def types(cls, rows: int, width: int) -> "ForwardTiles":
        return cls(_tile(HIDDEN, HIDDEN), _tile(HIDDEN, width), _tile(rows, width))


class BackwardTiles(NamedTuple):
    """The operands of the weights' gradients, which are products over the rows."""

    inputs: Ref
    d_outputs: Ref
    hidden1: Ref
    hidden2: Ref
    d_sums1: Ref
    d_sums2: Ref

    @classmethod
    def types(cls, rows: int, width: int) -> "BackwardTiles":
        return cls(*[_tile(rows, width)] * 2, *[_tile(rows, HIDDEN)] * 4)


class Activations(NamedTuple):
    """Of one block of rows, in bfloat16."""

    inputs: Array
    hidden1: Array
    hidden2: Array


class Network(NamedTuple):
    """A network inside a kernel. Call `start` once, and `set_weights` before a pass."""

    activation: Activation
    columns: Columns
    tiles: ForwardTiles

    def column_numbers(self) -> Array:
        """[row, width]"""
        return plgpu.broadcasted_iota(jnp.int32, self.tiles.ones.shape, 1, layout=MATRIX)

    def start(self) -> None:
        is_bias2 = self.column_numbers() == self.columns.bias2
        self.tiles.ones[...] = jnp.where(is_bias2, 1.0, 0.0).astype(jnp.bfloat16)

    def set_weights(self, parameters: Packed) -> None:
        self.tiles.middle[...] = parameters.middle.astype(jnp.bfloat16)
        self.tiles.ends[...] = parameters.ends.astype(jnp.bfloat16)
        plgpu.commit_smem()

    def activations(self, inputs: Array) -> Activations:
        middle, ends, ones = self.tiles
        sums1 = _products((inputs, _transpose(ends)))
        hidden1 = self.activation.function(sums1).astype(jnp.bfloat16)
        sums2 = _products((ones, _transpose(ends)), (hidden1, middle))
        hidden2 = self.activation.function(sums2).astype(jnp.bfloat16)
        return Activations(inputs, hidden1, hidden2)

    def outputs(self, activations: Activations, offsets: Array) -> Array:
        """[row, width]. Only the columns of the outputs and the extras mean anything."""
        products = _products((activations.hidden2, self.tiles.ends))
        return products + lax.broadcast_in_dim(offsets, products.shape, (1,))

    def add_gradients(
        self, tiles: BackwardTiles, activations: Activations, d_outputs: Array, so_far: tuple[Any, Any] = (None, None)
    ) -> tuple[Array, Array]:
        """This block's gradients of `middle` and of `ends`, added to any `so_far`.

        `d_outputs` is bfloat16, [row, width], and 0 outside the outputs' columns.
        """

        def d_sums(hidden: Ref, d_hidden: Array) -> Array:
            """The activations are read back from their tile, which frees their registers meanwhile."""
            return self.activation.backward(hidden[...].astype(jnp.float32), d_hidden).astype(jnp.bfloat16)

        middle, ends, ones = self.tiles
        inputs, hidden1, hidden2 = activations
        tiles.inputs[...] = inputs
        tiles.d_outputs[...] = d_outputs
        tiles.hidden1[...] = hidden1
        tiles.hidden2[...] = hidden2
        d_sums2 = d_sums(tiles.hidden2, _products((d_outputs, _transpose(ends))))
        tiles.d_sums2[...] = d_sums2
        tiles.d_sums1[...] = d_sums(tiles.hidden1, _products((d_sums2, _transpose(middle))))
        plgpu.commit_smem()

        d_middle, d_ends = so_far
        d_middle = _products((_transpose(tiles.hidden1), tiles.d_sums2), plus=d_middle)
        d_ends = _products(
            (_transpose(tiles.d_sums1), tiles.inputs),
            (_transpose(tiles.d_sums2), ones),
            (_transpose(tiles.hidden2), tiles.d_outputs),
            plus=d_ends,
        )
        return d_middle, d_ends

    def d_inputs(self, tiles: BackwardTiles) -> Array:
        """After `add_gradients`, [row, width]. Only the inputs' columns mean anything."""
        return _products((tiles.d_sums1, self.tiles.ends))
