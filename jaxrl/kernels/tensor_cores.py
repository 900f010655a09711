"""A perceptron with two hidden layers of 64 as a pair of Hopper kernels, forward and backward.

One block takes 128 rows through the whole network, so activations never leave the chip. The backward kernel computes
them again rather than load them. Products take bfloat16 operands and sum in float32.

The inputs gain a column of ones, which carries the first bias. The same column sums the second bias's gradient.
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
from jaxrl.kernels.perceptrons import Layers

ROWS, HIDDEN, EDGE = 128, 64, 16
_SWIZZLE = 32  # The widest that the narrow operands allow. Both operands of a product must agree.


class Activation(NamedTuple):
    value: Callable[[Array], Array]
    slope_from_value: Callable[[Array], Array]


ACTIVATIONS = {
    "tanh": Activation(jnp.tanh, lambda value: 1 - value * value),
    "relu": Activation(lambda x: jnp.maximum(x, 0.0), lambda value: jnp.where(value > 0, 1.0, 0.0)),
}


def _product(left: Any, right: Any) -> Array:
    def accumulate(total: Any) -> Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _flipped(tile: Any) -> Any:
    return tile.transpose((1, 0))


def _publish(tile: Any, value: Array) -> None:
    """Put a value where the tensor cores can read it."""
    tile[...] = value.astype(jnp.bfloat16)
    plgpu.commit_smem()


def _hidden_layers(
    activation: Activation, sources: Sequence[Any], bias: Any, tiles: Sequence[Any]
) -> tuple[Array, Array]:
    """Copies each source to its tile. The first three are the inputs, the first weights flipped, and the second."""
    for source, tile in zip(sources, tiles, strict=True):
        tile[...] = plgpu.load(source, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.bfloat16)  # type: ignore[call-arg]
    plgpu.commit_smem()
    inputs, first, second = tiles[:3]
    offsets = plgpu.load(bias, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)  # type: ignore[call-arg]
    lower = activation.value(_product(inputs, _flipped(first))).astype(jnp.bfloat16)
    upper = activation.value(_product(lower, second) + lax.broadcast_in_dim(offsets, (ROWS, HIDDEN), (1,)))
    return lower, upper.astype(jnp.bfloat16)


def _forward_kernel(activation: Activation, bias: Any, *refs: Any) -> None:
    sources, outputs, tiles = refs[:4], refs[4], refs[5:]
    outputs[...] = _product(_hidden_layers(activation, sources, bias, tiles)[1], tiles[3])


def _backward_kernel(activation: Activation, bias: Any, *refs: Any) -> None:
    """The gradients of the weights, and of the inputs if there is a result to hold that."""
    sources, tiles = refs[:5], refs[-8:-3]
    d_first, d_second, d_bias, d_third, *d_inputs = refs[5:-8]
    inputs, first, second, third, d_outputs = tiles
    lower, upper, d_hidden = refs[-3:]

    def through(layer: Any, gradient: Array) -> Array:
        return (gradient * activation.slope_from_value(layer[...].astype(jnp.float32))).astype(jnp.bfloat16)

    lower[...], upper[...] = _hidden_layers(activation, sources, bias, tiles)
    plgpu.commit_smem()
    d_third[...] = _product(_flipped(upper), d_outputs)
    d_upper = through(upper, _product(d_outputs, _flipped(third)))
    _publish(d_hidden, d_upper)
    d_second[...] = _product(_flipped(lower), d_hidden)
    d_bias[...] = _product(_flipped(d_hidden), inputs)
    d_lower = through(lower, _product(d_upper, _flipped(second)))
    # The upper layer's tile is free by now.
    _publish(upper, d_lower)
    d_first[...] = _product(_flipped(upper), inputs)
    for result in d_inputs:
        result[...] = _product(d_lower, first)


def _launch(
    body: Any, activation: str, weights: Sequence[Array], blocks: Sequence[Array], results: Sequence[Any], spare: int
) -> list[Array]:
    """`blocks` and the results have a leading axis of blocks. `body` gets the bias, the inputs, and then the rest."""
    count, transforms = len(blocks[0]), (plgpu.TilingTransform((8, _SWIZZLE // 2)), plgpu.SwizzleTransform(_SWIZZLE))
    tiles = [(ROWS, EDGE), *(each.shape for each in weights[1:]), *[(ROWS, EDGE)] * (len(blocks) - 1)]

    def kernel(weights: Sequence[Any], blocks: Sequence[Any], *refs: Any) -> None:
        inputs, *others = (ref.at[lax.axis_index("block")] for ref in (*blocks, *refs[: len(results)]))
        body(ACTIVATIONS[activation], weights[0], inputs, *weights[1:], *others, *refs[len(results) :])

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((count, *shape), jnp.float32) for shape in results],
        scratch_types=[
            plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms) for shape in tiles + [(ROWS, HIDDEN)] * spare
        ],
        grid=(count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(weights, blocks)


def _widened(array: Array) -> Array:
    return jnp.pad(array, ((0, 0), (0, EDGE - array.shape[1]))).astype(jnp.bfloat16)


def _in_blocks(rows: Array) -> Array:
    return jnp.pad(_widened(rows), ((0, -len(rows) % ROWS), (0, 0))).reshape(-1, ROWS, EDGE)


def _operands(layers: Layers, inputs: Array) -> tuple[list[Array], Array]:
    (first, first_bias), (second, second_bias), (third, _) = layers
    weights = [second_bias, _widened(jnp.concatenate([first, first_bias[None]]).T), second, _widened(third)]
    return weights, _in_blocks(jnp.pad(inputs, ((0, 0), (0, 1)), constant_values=1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    weights, blocks = _operands(layers, inputs)
    (outputs,) = _launch(_forward_kernel, activation, weights, [blocks], [(ROWS, EDGE)], 0)
    last_bias = layers[2][1]
    return outputs.reshape(-1, EDGE)[: len(inputs), : len(last_bias)] + last_bias[None]


def _forward(activation: str, layers: Any, inputs: Any) -> tuple[Array, tuple[Layers, Array, tuple[()] | None]]:
    """What is saved must be arrays, so whether the inputs' gradient is wanted shows in its structure."""
    plain_layers, rows = custom_vjp_primal_tree_values((layers, inputs))
    return _perceptron(activation, plain_layers, rows), (plain_layers, rows, () if inputs.perturbed else None)


def _gradients(activation: str, saved: tuple[Layers, Array, Any], d_outputs: Any) -> tuple[Any, Array | None]:
    if isinstance(d_outputs, SymbolicZero):
        return None, None
    layers, inputs, for_inputs = saved
    weights, blocks = _operands(layers, inputs)
    ones_column = inputs.shape[1]
    shapes = [(HIDDEN, EDGE), (HIDDEN, HIDDEN), (HIDDEN, EDGE), (HIDDEN, EDGE)]
    if for_inputs is not None:
        shapes.append((ROWS, EDGE))
    by_block = _launch(_backward_kernel, activation, weights, [blocks, _in_blocks(d_outputs)], shapes, 3)
    first, second, second_bias, third = (array.sum(axis=0) for array in by_block[:4])
    d_layers = [
        (first[:, :ones_column].T, first[:, ones_column]),
        (second, second_bias[:, ones_column]),
        (third[:, : d_outputs.shape[1]], d_outputs.sum(axis=0)),
    ]
    if for_inputs is None:
        return d_layers, None
    return d_layers, by_block[4].reshape(-1, EDGE)[: len(inputs), :ones_column].astype(inputs.dtype)


_perceptron.defvjp(_forward, _gradients, symbolic_zeros=True)


def perceptron(activation: str, layers: Layers, inputs: Array) -> Array:
    """Stands in for `perceptrons.perceptron`."""
    shapes = [weights.shape for weights, _ in layers]
    fits = len(shapes) == 3 and shapes[1] == (HIDDEN, HIDDEN) and shapes[0][0] < EDGE and shapes[2][1] <= EDGE
    if not (fits and activation in ACTIVATIONS and layers[0][0].dtype == jnp.float32 and len(inputs) >= ROWS // 2):
        raise Unsupported("a network or a batch that the tensor cores' kernels do not take")
    rows = jax.nn.one_hot(inputs, shapes[0][0]) if inputs.ndim == 1 else inputs
    return _perceptron(activation, list(layers), rows)
