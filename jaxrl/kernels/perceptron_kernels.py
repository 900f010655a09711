"""A batch's pass through a perceptron as a pair of Hopper kernels, forward and backward.

The backward kernel computes the activations again rather than load them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.indices import Shape
from jaxrl.kernels.packed import HIDDEN, Columns, Packed, in_blocks
from jaxrl.kernels.perceptrons import Layers
from jaxrl.kernels.tensor_cores import BackwardTiles, ForwardTiles, Network, Ref, activation_named, load, load_packed

_BLOCK_ROWS = 128
_WIDEST = 64


def _forward(network: Network, parameters: Packed, row_refs: Sequence[Ref], result_refs: Sequence[Ref]) -> None:
    (inputs,) = row_refs
    (outputs,) = result_refs
    outputs[...] = network.outputs(network.activations(load(inputs)), parameters.offsets)


def _backward(
    network: Network, _: Packed, row_refs: Sequence[Ref], result_refs: Sequence[Ref], tiles: BackwardTiles
) -> None:
    """One block's gradients of the weights, and of the inputs if there is a third result to hold that."""
    inputs, d_outputs = map(load, row_refs)
    d_middle, d_ends, *optional_results = result_refs
    d_middle[...], d_ends[...] = network.add_gradients(tiles, network.activations(inputs), d_outputs)
    if optional_results:
        (d_inputs,) = optional_results
        d_inputs[...] = network.d_inputs(tiles)


def _launch(
    body: Callable[..., None],
    activation: str,
    layers: Layers,
    rows: Sequence[Array],
    result_shapes: Sequence[Shape],
    *further_tiles: BackwardTiles,
) -> list[Array]:
    """Runs `body` on each block of `rows`, which are each [row, width], and gives its results, each [block, *shape]."""
    columns = Columns.of(layers, _WIDEST)
    row_blocks = [in_blocks(each, _BLOCK_ROWS) for each in rows]
    block_count = len(row_blocks[0])

    def kernel(parameter_refs: Packed, all_row_refs: Sequence[Ref], *results_and_tiles: Any) -> None:
        all_result_refs = results_and_tiles[: len(result_shapes)]
        tiles, *further = results_and_tiles[len(result_shapes) :]
        block = lax.axis_index("block")
        network = Network(activation_named(activation), columns, tiles)
        parameters = load_packed(parameter_refs)
        network.start()
        network.set_weights(parameters)
        row_refs = [ref.at[block] for ref in all_row_refs]
        body(network, parameters, row_refs, [ref.at[block] for ref in all_result_refs], *further)

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((block_count, *shape), jnp.float32) for shape in result_shapes],
        scratch_types=[ForwardTiles.types(_BLOCK_ROWS, columns.width), *further_tiles],
        grid=(block_count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(columns.pack(layers), row_blocks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    columns = Columns.of(layers, _WIDEST)
    (outputs,) = _launch(_forward, activation, layers, [columns.input_rows(inputs)], [(_BLOCK_ROWS, columns.width)])
    return outputs.reshape(-1, columns.width)[: len(inputs), columns.first_output : columns.first_extra]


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
    layers, inputs, wants_d_inputs = residuals
    columns = Columns.of(layers, _WIDEST)
    d_output_rows = columns.padded(d_outputs, columns.first_output)
    rows = [columns.input_rows(inputs), d_output_rows.astype(jnp.bfloat16)]
    shapes = [(HIDDEN, HIDDEN), (HIDDEN, columns.width)]
    if wants_d_inputs is not None:
        shapes.append((_BLOCK_ROWS, columns.width))
    tiles = BackwardTiles.types(_BLOCK_ROWS, columns.width)
    d_middle, d_ends, *optional_results = _launch(_backward, activation, layers, rows, shapes, tiles)

    d_layers, _ = columns.unpack(Packed(d_middle.sum(axis=0), d_ends.sum(axis=0), d_output_rows.sum(axis=0)))
    if wants_d_inputs is None:
        return d_layers, None
    (d_inputs,) = optional_results
    return d_layers, d_inputs.reshape(-1, columns.width)[: len(inputs), : columns.inputs].astype(inputs.dtype)


_perceptron.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)


def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """Replaces `perceptrons.perceptron`: [batch, input], or integers for one-hot inputs, to [batch, output]."""
    # Each raises `Unsupported` now, and not when the gradient is traced.
    Columns.of(layers, _WIDEST)
    activation_named(activation)
    if len(inputs) < _BLOCK_ROWS // 2:
        raise Unsupported("a batch too small for the tensor cores")
    return _perceptron(activation, list(layers), inputs)
