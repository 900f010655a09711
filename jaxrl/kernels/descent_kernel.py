"""All of a perceptron's gradient steps on a series of minibatches, as one Hopper kernel.

A block of threads takes one run. From the first step to the last, its weights stay in registers and its moments in
shared memory. The loss and the optimiser are the caller's own functions, which `entrywise` applies to each sample and
to each weight.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.kernels import entrywise
from jaxrl.kernels.descent_parts import SplitObjective, entries_of
from jaxrl.kernels.descents import Descent, Objective, StepRule
from jaxrl.kernels.entrywise import Entrywise
from jaxrl.kernels.graph import BOOL, Unsupported
from jaxrl.kernels.packed import Columns, Packed, in_blocks
from jaxrl.kernels.tensor_cores import (
    BY_COLUMN,
    BY_ROW,
    MATRIX,
    Activation,
    BackwardTiles,
    ForwardTiles,
    Network,
    Ref,
    activation_named,
    load,
    store,
    zeros,
)

# The fewest that the tensor cores take, which leaves the most registers for the weights.
_BLOCK_ROWS = 64
# Wider weights and their gradients would not fit in registers.
_WIDEST = 32
# A longer minibatch is better shared out among many blocks of threads, as `perceptron_kernels` does.
_MOST_ROWS = 1024
_MOST_SAMPLE_ENTRIES = 256


class _State(NamedTuple):
    """What the steps change: the arrays of a `Packed`, and moments that are scalars or lists like that one."""

    parameters: list[Any]
    moments: Any


class _Data(NamedTuple):
    """What the steps read.

    Attributes:
        inputs: the perceptron's, [minibatch, block, row, width].
        samples: the entries that the loss reads, each [minibatch, block, row].
        shares: each row's share of its minibatch's mean, which is 0 for padding, [block, row].
        loss_scalars, rule_scalars: what the two functions closed over.
    """

    inputs: Any
    samples: Any
    shares: Any
    loss_scalars: list[Any]
    rule_scalars: list[Any]


class _Records(NamedTuple):
    """`metrics` are each [row], to be summed. `squared_norms` is [minibatch]."""

    metrics: dict[str, Any]
    squared_norms: Any


def descend(objective: Objective, rule: StepRule, parameters: Any, moments: Any, minibatches: Any) -> Descent:
    """Replaces `descents.descend`. It must be called under one `vmap`, over the runs."""
    leaves = jax.tree.leaves(minibatches)
    steps, rows = leaves[0].shape[:2]
    sample_entries = sum(leaf.size for leaf in leaves) // (steps * rows)
    if not rule.is_elementwise or rows > _MOST_ROWS or sample_entries > _MOST_SAMPLE_ENTRIES:
        raise Unsupported("an optimiser or a minibatch that the descent kernel does not take")
    split = SplitObjective.of(objective, parameters, minibatches)
    layers, extras = split.split(parameters)
    columns = Columns.of(layers, _WIDEST, len(extras))
    activation = activation_named(split.activation)
    _, ungroup = rule.grouped(parameters)

    def pack(tree: Any) -> list[Array]:
        return list(columns.pack(*split.split(tree)))

    def unpack(arrays: list[Array]) -> Any:
        return split.join(*columns.unpack(Packed(*arrays)))

    state = _State(pack(parameters), _map_lists(lambda arrays: pack(ungroup(arrays)), moments))
    step, rule_scalars = entrywise.trace(functools.partial(_step, rule), state.parameters, jnp.float32(0), state)
    outputs = [jnp.float32(0)] * columns.outputs
    loss_arguments = outputs, list(extras), entries_of(minibatches, batch_axes=2)
    loss, loss_scalars = entrywise.trace(split.gradients_and_metrics, *loss_arguments)
    *_, samples = loss.without_unread(*loss_arguments)

    def input_blocks(minibatch: Any) -> Array:
        return in_blocks(columns.input_rows(split.inputs(parameters, minibatch)), _BLOCK_ROWS, "edge")

    # Padding repeats a real sample, whose loss is as finite as any.
    sample_blocks = jax.vmap(functools.partial(in_blocks, block_rows=_BLOCK_ROWS, mode="edge"))
    data = _Data(
        jax.vmap(input_blocks)(minibatches),
        jax.tree.map(sample_blocks, samples),
        in_blocks(jnp.full(rows, 1 / rows, jnp.float32), _BLOCK_ROWS),
        loss_scalars,
        rule_scalars,
    )
    state, records = _of_one_run(_Kernel(activation, columns, loss, step), state, data)
    moments = _map_lists(lambda arrays: rule.grouped(unpack(arrays))[0], state.moments)
    metrics = {name: by_row.sum() / steps for name, by_row in records.metrics.items()}
    return Descent(unpack(state.parameters), moments, metrics, records.squared_norms)


def _map_lists(function: Callable[[list[Array]], list[Array]], moments: Any) -> Any:
    def is_list(node: object) -> bool:
        return isinstance(node, list)

    return jax.tree.map(lambda node: function(node) if is_list(node) else node, moments, is_leaf=is_list)


def _step(rule: StepRule, gradients: list[Array], squared_norm: Array, state: _State) -> _State:
    changes, moments = rule.changes(gradients, squared_norm, state.parameters, state.moments)
    return _State(jax.tree.map(jnp.add, state.parameters, changes), moments)


# The packed parameters, and each row's metrics so far.
_Carry = tuple[list[Array], dict[str, Array]]


class _Sums(NamedTuple):
    """What a minibatch's blocks add up. `d_outputs` is [row, width], and its rows sum to the offsets' gradient."""

    d_middle: Array
    d_ends: Array
    d_outputs: Array
    metrics: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The work of one run. `loss` is `SplitObjective.gradients_and_metrics`, and `step` is `_step`."""

    activation: Activation
    columns: Columns
    loss: Entrywise
    step: Entrywise

    @property
    def metric_names(self) -> list[str]:
        _, metrics = self.loss.results
        return list(metrics)

    def __call__(
        self,
        state_refs: _State,
        data: _Data,
        records: _Records,
        moment_refs: Any,
        tiles: ForwardTiles,
        backward_tiles: BackwardTiles,
    ) -> None:
        network = Network(self.activation, self.columns, tiles)
        steps, blocks = data.inputs.shape[:2]
        loss_scalars = [ref[...] for ref in data.loss_scalars]
        rule_scalars = [ref[...] for ref in data.rule_scalars]

        def take_step(minibatch: Array, carry: _Carry) -> _Carry:
            arrays, metrics = carry
            parameters = Packed(*arrays)
            network.set_weights(parameters)

            def add_block(block: Array, sums: _Sums) -> _Sums:
                inputs = load(data.inputs.at[minibatch, block])
                sample = jax.tree.map(lambda ref: load(ref.at[minibatch, block], BY_ROW), data.samples)
                shares = load(data.shares.at[block], BY_ROW)
                activations = network.activations(inputs)
                outputs = network.outputs(activations, parameters.offsets)
                d_outputs, row_metrics = self._loss_of_rows(network, loss_scalars, outputs, sample, shares)
                # Extras do not pass through the weights.
                d_products = d_outputs
                if self.columns.extras:
                    d_products = jnp.where(network.column_numbers() < self.columns.first_extra, d_outputs, 0.0)
                so_far = sums.d_middle, sums.d_ends
                d_weights = network.add_gradients(backward_tiles, activations, d_products.astype(jnp.bfloat16), so_far)
                return _Sums(*d_weights, sums.d_outputs + d_outputs, jax.tree.map(jnp.add, sums.metrics, row_metrics))

            no_outputs = zeros((_BLOCK_ROWS, self.columns.width))
            no_sums = _Sums(zeros(parameters.middle.shape), zeros(parameters.ends.shape), no_outputs, metrics)
            sums = lax.fori_loop(0, blocks, add_block, no_sums)
            gradients = [sums.d_middle, sums.d_ends, sums.d_outputs.sum(axis=0)]
            squared_norm = _squared_norm(Packed(*gradients))
            records.squared_norms[minibatch] = squared_norm
            moments = jax.tree.map(lambda ref: ref[...], moment_refs)
            arrays, moments = self.step(rule_scalars, gradients, squared_norm, _State(arrays, moments))
            _store_all(moment_refs, moments)
            return arrays, sums.metrics

        network.start()
        arrays, moments = jax.tree.map(_load_any, state_refs)
        _store_all(moment_refs, moments)
        no_metrics = dict.fromkeys(self.metric_names, zeros((_BLOCK_ROWS,), BY_ROW))
        last = lax.fori_loop(0, steps, take_step, (arrays, no_metrics))
        jax.tree.map(store, (state_refs.parameters, records.metrics), last)
        jax.tree.map(lambda ref, on_chip: store(ref, _with_layout(on_chip[...])), state_refs.moments, moment_refs)

    def _loss_of_rows(
        self, network: Network, scalars: list[Array], outputs: Array, sample: Any, shares: Array
    ) -> tuple[Array, dict[str, Array]]:
        """The gradient of the minibatch's loss with respect to `outputs`, [row, width], and each row's metrics."""
        column_numbers = network.column_numbers()
        used = range(self.columns.first_output, self.columns.used)
        by_column = [jnp.where(column_numbers == column, outputs, 0.0).sum(axis=1) for column in used]
        results = self.loss(scalars, by_column[: self.columns.outputs], by_column[self.columns.outputs :], sample)
        gradients, metrics = jax.tree.map(lambda result: result * shares, results)
        d_outputs = zeros(outputs.shape)
        for column, gradient in zip(used, gradients, strict=True):
            d_outputs = jnp.where(
                column_numbers == column, lax.broadcast_in_dim(gradient, outputs.shape, (0,)), d_outputs
            )
        return d_outputs, metrics


def _load_any(ref: Ref) -> Array:
    """A scalar, or an array of a `Packed`."""
    return ref[...] if ref.shape == () else load(ref, MATRIX if len(ref.shape) == 2 else BY_COLUMN)


def _with_layout(value: Array) -> Array:
    return value if value.ndim == 0 else plgpu.layout_cast(value, MATRIX if value.ndim == 2 else BY_COLUMN)


def _store_all(refs: Any, values: Any) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[...] = value


def _squared_norm(gradient: Packed) -> Array:
    """Row by row first, so that the warps add up their sums only once."""
    by_row = jnp.square(gradient.middle).sum(axis=1) + jnp.square(gradient.ends).sum(axis=1)
    return by_row.sum() + jnp.square(gradient.offsets).sum()


def _of_one_run(kernel: _Kernel, state: _State, data: _Data) -> tuple[_State, _Records]:
    """Under the `vmap` over runs, the descents of all runs become one kernel."""

    @jax.custom_batching.custom_vmap
    def of_one_run(state: _State, data: _Data) -> tuple[_State, _Records]:
        with_run_axis = jax.tree.map(lambda leaf: leaf[None], (state, data))
        return jax.tree.map(lambda leaf: leaf[0], _launch(kernel, *with_run_axis))

    @of_one_run.def_vmap
    def of_all_runs(runs: int, is_batched: list[Any], state: _State, data: _Data) -> tuple[Any, Any]:
        def with_run_axis(leaf: Array, has_it: bool) -> Array:
            return leaf if has_it else jnp.broadcast_to(leaf, (runs, *leaf.shape))

        result = _launch(kernel, *jax.tree.map(with_run_axis, [state, data], is_batched))
        return result, jax.tree.map(lambda _: True, result)

    return of_one_run(state, jax.tree.map(lambda leaf: leaf.astype(jnp.int32) if leaf.dtype == BOOL else leaf, data))


def _launch(kernel: _Kernel, state: _State, data: _Data) -> tuple[_State, _Records]:
    """Every array has a first axis over the runs."""
    runs, steps = data.inputs.shape[:2]
    width = kernel.columns.width
    # As references, the weights and moments change in place. XLA would otherwise copy them.
    state_refs = jax.tree.map(jax.new_ref, state)
    by_row = jax.ShapeDtypeStruct((runs, _BLOCK_ROWS), jnp.float32)
    record_types = _Records(
        dict.fromkeys(kernel.metric_names, by_row), jax.ShapeDtypeStruct((runs, steps), jnp.float32)
    )

    moment_types = jax.tree.map(lambda leaf: plgpu.SMEM(leaf.shape[1:], leaf.dtype), state.moments)

    def body(data_refs: _Data, record_refs: _Records, *tiles: Any) -> None:
        run = lax.axis_index("run")
        kernel(*jax.tree.map(lambda ref: ref.at[run], (state_refs, data_refs, record_refs)), *tiles)

    (records,) = plgpu.kernel(
        body,
        out_type=[record_types],
        scratch_types=[moment_types, ForwardTiles.types(_BLOCK_ROWS, width), BackwardTiles.types(_BLOCK_ROWS, width)],
        grid=(runs,),
        grid_names=("run",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(data)
    return jax.tree.map(lambda ref: ref[...], state_refs), records
