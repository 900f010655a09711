"""A perceptron with two hidden layers of 64 as a pair of Hopper kernels, forward and backward.

    hidden1 = f(inputs · weights1 + bias1)
    hidden2 = f(hidden1 · weights2 + bias2)
    outputs = hidden2 · weights3 + bias3

One block takes 128 rows through the whole network, so activations never leave the chip. The backward kernel computes
them again rather than load them. Products take bfloat16 operands and sum in float32. A tile is a matrix in shared
memory, laid out as the tensor cores need it. `d_x` is the gradient of the loss with respect to x.

The inputs gain a column of ones, so that bias1 is one more row of weights1. The same column sums bias2's gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.indices import Shape
from jaxrl.kernels.perceptrons import Layers

# A Pallas reference to memory. Pallas has several classes for these, with no common type.
Ref = Any

BLOCK_ROWS = 128
HIDDEN = 64
# Inputs and outputs are padded with zeros to this many columns.
IO_WIDTH = 16
# The widest swizzle that operands of `IO_WIDTH` columns allow. Both operands of a product must agree.
_SWIZZLE_BYTES = 32


class Activation(NamedTuple):
    """f, and f′(x) as a function of f(x)."""

    function: Callable[[Array], Array]
    derivative_from_output: Callable[[Array], Array]


ACTIVATIONS = {
    "tanh": Activation(jnp.tanh, lambda output: 1 - output * output),
    "relu": Activation(lambda x: jnp.maximum(x, 0.0), lambda output: jnp.where(output > 0, 1.0, 0.0)),
}


class _Parameters(NamedTuple):
    """The network as the kernels take it, in arrays or in references to them. bias3 is added outside the kernels."""

    bias2: Any  # [HIDDEN]
    weights1_transposed: Any  # [HIDDEN, IO_WIDTH], with bias1 in the column that meets the inputs' ones
    weights2: Any  # [HIDDEN, HIDDEN]
    weights3: Any  # [HIDDEN, IO_WIDTH]

    @property
    def matrices(self) -> tuple[Any, Any, Any]:
        return self.weights1_transposed, self.weights2, self.weights3


def _matmul(left: Ref | Array, right: Ref) -> Array:
    """left · right on the tensor cores. `right` is a tile, and `left` a tile or an array in registers."""

    def accumulate(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _transpose(tile: Ref) -> Ref:
    return tile.transpose((1, 0))


def _store_tile(tile: Ref, value: Array) -> None:
    """Put a value where the tensor cores can read it."""
    tile[...] = value.astype(jnp.bfloat16)
    plgpu.commit_smem()


def _load_tiles(sources: Sequence[Ref], tiles: Sequence[Ref]) -> None:
    """Copy each matrix from global memory to where the tensor cores can read it."""
    for source, tile in zip(sources, tiles, strict=True):
        tile[...] = plgpu.load(source, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.bfloat16)  # type: ignore[call-arg]
    plgpu.commit_smem()


def _hidden_layers(
    activation: Activation, inputs: Ref, weights1_transposed: Ref, weights2: Ref, bias2_ref: Ref
) -> tuple[Array, Array]:
    """hidden1 and hidden2, each [BLOCK_ROWS, HIDDEN], from three tiles and a bias in global memory."""
    bias2 = plgpu.load(bias2_ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)  # type: ignore[call-arg]
    hidden1 = activation.function(_matmul(inputs, _transpose(weights1_transposed))).astype(jnp.bfloat16)
    sums2 = _matmul(hidden1, weights2) + lax.broadcast_in_dim(bias2, (BLOCK_ROWS, HIDDEN), (1,))
    hidden2 = activation.function(sums2).astype(jnp.bfloat16)
    return hidden1, hidden2


def _forward_kernel(
    activation: Activation,
    parameters: _Parameters,
    row_refs: Sequence[Ref],
    result_refs: Sequence[Ref],
    tiles: Sequence[Ref],
) -> None:
    """One block's outputs, without bias3."""
    (inputs_ref,) = row_refs
    (outputs_ref,) = result_refs
    inputs, weights1_transposed, weights2, weights3 = tiles
    _load_tiles([inputs_ref, *parameters.matrices], tiles)
    _, hidden2 = _hidden_layers(activation, inputs, weights1_transposed, weights2, parameters.bias2)
    outputs_ref[...] = _matmul(hidden2, weights3)


def _backward_kernel(
    activation: Activation,
    parameters: _Parameters,
    row_refs: Sequence[Ref],
    result_refs: Sequence[Ref],
    tiles: Sequence[Ref],
) -> None:
    """One block's gradients of the parameters, and of the inputs if there is a fifth result to hold that."""
    inputs_ref, d_outputs_ref = row_refs
    d_weights1_transposed, d_weights2, d_bias2, d_weights3, *optional_results = result_refs
    *operand_tiles, hidden1, hidden2, d_sums2_tile = tiles
    inputs, weights1_transposed, weights2, weights3, d_outputs = operand_tiles

    def through_activation(hidden: Ref, d_hidden: Array) -> Array:
        """The gradient with respect to a layer's sums, where hidden = f(sums)."""
        return (d_hidden * activation.derivative_from_output(hidden[...].astype(jnp.float32))).astype(jnp.bfloat16)

    _load_tiles([inputs_ref, *parameters.matrices, d_outputs_ref], operand_tiles)
    hidden1[...], hidden2[...] = _hidden_layers(activation, inputs, weights1_transposed, weights2, parameters.bias2)
    plgpu.commit_smem()

    d_weights3[...] = _matmul(_transpose(hidden2), d_outputs)
    d_sums2 = through_activation(hidden2, _matmul(d_outputs, _transpose(weights3)))
    _store_tile(d_sums2_tile, d_sums2)

    d_weights2[...] = _matmul(_transpose(hidden1), d_sums2_tile)
    # Only one column of this is used: that of the inputs' ones, which sums over the rows.
    d_bias2[...] = _matmul(_transpose(d_sums2_tile), inputs)
    d_sums1 = through_activation(hidden1, _matmul(d_sums2, _transpose(weights2)))
    # hidden2 is no longer needed, so its tile is reused.
    d_sums1_tile = hidden2
    _store_tile(d_sums1_tile, d_sums1)

    d_weights1_transposed[...] = _matmul(_transpose(d_sums1_tile), inputs)
    if optional_results:
        (d_inputs,) = optional_results
        d_inputs[...] = _matmul(d_sums1, weights1_transposed)


def _launch(
    body: Callable[..., None],
    activation: str,
    parameters: _Parameters,
    row_blocks: Sequence[Array],
    result_shapes: Sequence[Shape],
    scratch_tiles: int,
) -> list[Array]:
    """Runs `body` on each block of rows, and gives its results, each [block, *shape].

    `row_blocks` are the inputs and any further arrays like them, each [block, BLOCK_ROWS, IO_WIDTH]. `body` is given
    empty tiles for the inputs, the three weight matrices and the further arrays, and then `scratch_tiles` more, each
    the size of a hidden layer.
    """
    input_blocks, *further_blocks = row_blocks
    block_count = len(input_blocks)
    tile_shapes = [
        (BLOCK_ROWS, IO_WIDTH),
        *(matrix.shape for matrix in parameters.matrices),
        *[(BLOCK_ROWS, IO_WIDTH)] * len(further_blocks),
        *[(BLOCK_ROWS, HIDDEN)] * scratch_tiles,
    ]
    # A bfloat16 has two bytes.
    transforms = (plgpu.TilingTransform((8, _SWIZZLE_BYTES // 2)), plgpu.SwizzleTransform(_SWIZZLE_BYTES))

    def kernel(parameter_refs: _Parameters, all_row_refs: Sequence[Ref], *results_and_tiles: Ref) -> None:
        all_result_refs = results_and_tiles[: len(result_shapes)]
        tiles = results_and_tiles[len(result_shapes) :]
        row_refs = [ref.at[lax.axis_index("block")] for ref in all_row_refs]
        result_refs = [ref.at[lax.axis_index("block")] for ref in all_result_refs]
        body(ACTIVATIONS[activation], parameter_refs, row_refs, result_refs, tiles)

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((block_count, *shape), jnp.float32) for shape in result_shapes],
        scratch_types=[plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms) for shape in tile_shapes],
        grid=(block_count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(parameters, row_blocks)


def _pad_columns(matrix: Array) -> Array:
    """[row, column] to bfloat16, [row, IO_WIDTH]."""
    return jnp.pad(matrix, ((0, 0), (0, IO_WIDTH - matrix.shape[1]))).astype(jnp.bfloat16)


def _split_into_blocks(rows: Array) -> Array:
    """[row, column] to [block, BLOCK_ROWS, IO_WIDTH], padded with zeros."""
    missing_rows = -len(rows) % BLOCK_ROWS
    return jnp.pad(_pad_columns(rows), ((0, missing_rows), (0, 0))).reshape(-1, BLOCK_ROWS, IO_WIDTH)


def _kernel_operands(layers: Layers, inputs: Array) -> tuple[_Parameters, Array]:
    """The parameters, and the inputs in blocks with their column of ones."""
    (weights1, bias1), (weights2, bias2), (weights3, _) = layers
    weights1_transposed = _pad_columns(jnp.concatenate([weights1, bias1[None]]).T)
    parameters = _Parameters(bias2, weights1_transposed, weights2, _pad_columns(weights3))
    with_ones = jnp.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
    return parameters, _split_into_blocks(with_ones)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    parameters, input_blocks = _kernel_operands(layers, inputs)
    shapes = [(BLOCK_ROWS, IO_WIDTH)]
    (outputs,) = _launch(_forward_kernel, activation, parameters, [input_blocks], shapes, scratch_tiles=0)
    _, bias3 = layers[-1]
    return outputs.reshape(-1, IO_WIDTH)[: len(inputs), : len(bias3)] + bias3[None]


class _Residuals(NamedTuple):
    """What the forward pass saves for the backward pass."""

    layers: Layers
    inputs: Array
    # () for yes and None for no. A bool would be traced, whereas these two are part of the pytree's structure.
    wants_d_inputs: tuple[()] | None


def _vjp_forward(activation: str, layers: Any, inputs: Any) -> tuple[Array, _Residuals]:
    """Each array comes wrapped, with a flag `perturbed` that says whether its gradient is wanted."""
    wants_d_inputs = () if inputs.perturbed else None
    layers, inputs = custom_vjp_primal_tree_values((layers, inputs))
    return _perceptron(activation, layers, inputs), _Residuals(layers, inputs, wants_d_inputs)


def _vjp_backward(activation: str, residuals: _Residuals, d_outputs: Any) -> tuple[Layers | None, Array | None]:
    """The gradients of the layers and of the inputs. None stands for zero."""
    if isinstance(d_outputs, SymbolicZero):
        return None, None
    inputs = residuals.inputs
    parameters, input_blocks = _kernel_operands(residuals.layers, inputs)
    row_blocks = [input_blocks, _split_into_blocks(d_outputs)]
    parameter_shapes = [(HIDDEN, IO_WIDTH), (HIDDEN, HIDDEN), (HIDDEN, IO_WIDTH), (HIDDEN, IO_WIDTH)]
    shapes = list(parameter_shapes)
    if residuals.wants_d_inputs is not None:
        shapes.append((BLOCK_ROWS, IO_WIDTH))
    results = _launch(_backward_kernel, activation, parameters, row_blocks, shapes, scratch_tiles=3)

    sums_over_blocks = [result.sum(axis=0) for result in results[: len(parameter_shapes)]]
    d_weights1_transposed, d_weights2, d_bias2, d_weights3 = sums_over_blocks
    ones_column = inputs.shape[1]
    d_layers = [
        (d_weights1_transposed[:, :ones_column].T, d_weights1_transposed[:, ones_column]),
        (d_weights2, d_bias2[:, ones_column]),
        (d_weights3[:, : d_outputs.shape[1]], d_outputs.sum(axis=0)),
    ]
    if residuals.wants_d_inputs is None:
        return d_layers, None
    d_input_blocks = results[-1]
    return d_layers, d_input_blocks.reshape(-1, IO_WIDTH)[: len(inputs), :ones_column].astype(inputs.dtype)


_perceptron.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)


def _has_supported_layers(layers: Layers) -> bool:
    if len(layers) != 3:
        return False
    (weights1, _), (weights2, _), (weights3, _) = layers
    # The inputs must leave room for the column of ones.
    ends_fit = weights1.shape[0] < IO_WIDTH and weights3.shape[1] <= IO_WIDTH
    return ends_fit and weights2.shape == (HIDDEN, HIDDEN) and weights1.dtype == jnp.float32


def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """Replaces `perceptrons.perceptron`: [batch, input], or integers for one-hot inputs, to [batch, output]."""
    if not (_has_supported_layers(layers) and activation in ACTIVATIONS and len(inputs) >= BLOCK_ROWS // 2):
        raise Unsupported("a network or a batch that the tensor cores' kernels do not take")
    if inputs.ndim == 1:
        weights1, _ = layers[0]
        inputs = jax.nn.one_hot(inputs, len(weights1))
    return _perceptron(activation, list(layers), inputs)
