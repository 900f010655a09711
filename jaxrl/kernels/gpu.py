"""Repeating a step in GPU kernels. With its card given, each public function is a `program.Repeat`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.structs import with_leaves
from jaxrl.kernels import descent_kernel, mosaic, parts, perceptron_kernels, warp_perceptron, xla
from jaxrl.kernels.cards import TARGET, Card
from jaxrl.kernels.descents import descend
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.perceptrons import perceptron
from jaxrl.kernels.program import Repetition, build
from jaxrl.kernels.rollouts import RolloutStep, rollout

# For XLA's compiler. A whole loop becomes one CUDA graph, whose independent kernels overlap and whose condition the
# host never has to read.
OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 1,
}
# A shorter rollout would not repay the copying of its weights.
_SHORTEST_ROLLOUT = 4


def repeat_whole(card: Card, repetition: Repetition) -> Any:
    """The whole loop as one kernel."""
    return mosaic.run(build(repetition, TARGET), card)


def repeat_in_parts(card: Card, repetition: Repetition) -> Any:
    """`vmap` over the step, with a kernel for each rollout, and for a perceptron's passes and gradient steps."""
    replacements: dict[parts.Function, parts.Function] = {
        descend: descent_kernel.descend,
        perceptron: perceptron_kernels.perceptron,
        rollout: functools.partial(_rollout, card),
    }
    return _repeat_with(replacements, repetition)


def repeat_with_rollouts(card: Card, repetition: Repetition) -> Any:
    """`vmap` over the step, with a kernel for each rollout. It needs no tensor cores."""
    return _repeat_with({rollout: functools.partial(_rollout, card)}, repetition)


def _repeat_with(replacements: Mapping[parts.Function, parts.Function], repetition: Repetition) -> Any:
    """`xla.repeat` with kernels in place of some parts, of which at least one must be used."""
    with parts.replacing(replacements) as used:
        result = xla.repeat(repetition)
    if not used:
        raise Unsupported("no rollout or network that a kernel takes")
    return result


def _rollout(card: Card, step: RolloutStep, params: Any, states: Any, length: int) -> tuple[Any, Any]:
    """Replaces `rollouts.rollout`. Under the `vmap` over runs, the rollouts of all runs become one kernel."""
    if length < _SHORTEST_ROLLOUT:
        raise Unsupported("a short rollout")

    @jax.custom_batching.custom_vmap
    def of_one_run(params: Any, states: Any) -> tuple[Any, Any]:
        with parts.replacing({}):
            return rollout(step, params, states, length)

    @of_one_run.def_vmap
    def of_all_runs(runs: int, is_batched: list[Any], params: Any, states: Any) -> tuple[Any, Any]:
        params_are_batched, _ = is_batched
        result = _rollout_kernel(card, step, params, tuple(jax.tree.leaves(params_are_batched)), states, length)
        return result, jax.tree.map(lambda _: True, result)

    return of_one_run(params, states)


class _RolloutCarry(NamedTuple):
    """What one environment keeps between the steps of its rollout."""

    state: Any
    time: Array
    call_number: Array  # time · environments + environment, from which the step derives its random keys
    records: Any  # [time, ...]


def _rollout_kernel(
    card: Card, step: RolloutStep, params: Any, per_run: tuple[bool, ...], states: Any, length: int
) -> tuple[Any, Any]:
    """The rollouts of all runs as one kernel, with a lane for each environment of each run.

    Takes `states`, [run, environment, ...]. Gives the last states, and the records, [run, time, environment, ...].
    """
    runs, environments = jax.tree.leaves(states)[0].shape[:2]
    lanes = runs * environments
    leaves_and_flags = zip(jax.tree.leaves(params), per_run, strict=True)
    lane_leaves = [jnp.repeat(leaf, environments, axis=0) if flag else leaf for leaf, flag in leaves_and_flags]
    lane_params = with_leaves(params, lane_leaves)
    lane_states = jax.tree.map(lambda leaf: leaf.reshape(lanes, *leaf.shape[2:]), states)
    call_numbers = jnp.tile(jnp.arange(environments, dtype=jnp.int32), runs)
    param_axes = with_leaves(params, [0 if flag else None for flag in per_run])
    with parts.replacing({}):
        _, record_shapes = jax.eval_shape(jax.vmap(step, (param_axes, 0, 0)), lane_params, lane_states, call_numbers)
    empty_records = jax.tree.map(lambda leaf: jnp.zeros((lanes, length, *leaf.shape[1:]), leaf.dtype), record_shapes)

    def step_and_record(params: Any, carry: _RolloutCarry) -> _RolloutCarry:
        state, record = step(params, carry.state, carry.call_number)
        records = jax.tree.map(lambda rows, row: rows.at[carry.time].set(row, mode="clip"), carry.records, record)
        return _RolloutCarry(state, carry.time + 1, carry.call_number + environments, records)

    with parts.replacing({perceptron: warp_perceptron.perceptron}) as used:
        lowerings = {warp_perceptron.PERCEPTRON: functools.partial(warp_perceptron.expand, runs, environments)}
        first = _RolloutCarry(lane_states, jnp.zeros_like(call_numbers), call_numbers, empty_records)
        program = build(Repetition(step_and_record, lane_params, per_run, first, length), TARGET, lowerings)
    threads_per_lane = warp_perceptron.WARP_SIZE if used else 1
    last = mosaic.run(program, card, threads_per_lane)

    def split_lanes(leaf: Array) -> Array:
        return leaf.reshape(runs, environments, *leaf.shape[1:])

    states = jax.tree.map(split_lanes, last.state)
    records = jax.tree.map(split_lanes, last.records)
    return states, jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), records)
