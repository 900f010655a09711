"""Repeating a step in GPU kernels. Each public function is a `program.Repeat`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.structs import with_leaves
from jaxrl.kernels import mosaic, parts, tensor_cores, warp_perceptron, xla
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.perceptrons import perceptron
from jaxrl.kernels.program import Step, build
from jaxrl.kernels.rollouts import RolloutStep, rollout

# A shorter rollout would not repay the copying of its weights.
_SHORTEST_ROLLOUT = 4


def repeat_whole(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
    """The whole loop as one kernel."""
    return mosaic.run(build(step, params, per_run, carry), count)


def repeat_in_parts(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
    """`vmap` over the step, with a kernel for each rollout and for each batch's pass through a perceptron."""
    return _repeat_with({perceptron: tensor_cores.perceptron, rollout: _rollout}, step, params, per_run, carry, count)


def repeat_with_rollouts(step: Step, params: Any, per_run: tuple[bool, ...], carry: Any, count: Array) -> Any:
    """`vmap` over the step, with a kernel for each rollout. It needs no tensor cores."""
    return _repeat_with({rollout: _rollout}, step, params, per_run, carry, count)


def _repeat_with(stand_ins: Mapping[parts.Function, parts.Function], *arguments: Any) -> Any:
    with parts.replacing(stand_ins) as used:
        result = xla.repeat_vmapped(*arguments)
    if not used:
        raise Unsupported("no rollout or network that a kernel takes")
    return result


def _rollout(step: RolloutStep, params: Any, states: Any, length: int) -> tuple[Any, Any]:
    """Stands in for `rollouts.rollout` under the `vmap` over runs."""
    if length < _SHORTEST_ROLLOUT:
        raise Unsupported("a short rollout")

    @jax.custom_batching.custom_vmap
    def of_one_run(params: Any, states: Any) -> tuple[Any, Any]:
        with parts.replacing({}):
            return rollout(step, params, states, length)

    @of_one_run.def_vmap
    def _(runs: int, batched: list[Any], params: Any, states: Any) -> tuple[Any, Any]:
        result = _rollouts(step, params, tuple(jax.tree.leaves(batched[0])), states, length)
        return result, jax.tree.map(lambda _: True, result)

    return of_one_run(params, states)


def _rollouts(step: RolloutStep, params: Any, per_run: tuple[bool, ...], states: Any, length: int) -> tuple[Any, Any]:
    """As one kernel, with a lane for each copy of each run. `states` are [run, copy, ...]."""
    runs, copies = jax.tree.leaves(states)[0].shape[:2]
    flagged = list(zip(jax.tree.leaves(params), per_run, strict=True))
    of_lanes = with_leaves(params, [jnp.repeat(leaf, copies, axis=0) if flag else leaf for leaf, flag in flagged])
    states = jax.tree.map(lambda leaf: leaf.reshape(runs * copies, *leaf.shape[2:]), states)
    places = jnp.tile(jnp.arange(copies, dtype=jnp.int32), runs)
    axes = with_leaves(params, [0 if flag else None for flag in per_run])
    with parts.replacing({}):
        record = jax.eval_shape(jax.vmap(step, (axes, 0, 0)), of_lanes, states, places)[1]
    blank = jax.tree.map(lambda leaf: jnp.zeros((runs * copies, length, *leaf.shape[1:]), leaf.dtype), record)

    def recording(params: Any, carry: tuple[Any, Array, Array, Any]) -> tuple[Any, Array, Array, Any]:
        state, time, place, records = carry
        state, record = step(params, state, place)
        records = jax.tree.map(lambda rows, row: rows.at[time].set(row, mode="clip"), records, record)
        return state, time + 1, place + copies, records

    with parts.replacing({perceptron: warp_perceptron.perceptron}) as used:
        rules = {warp_perceptron.PERCEPTRON: functools.partial(warp_perceptron.expand, copies)}
        program = build(recording, of_lanes, per_run, (states, jnp.zeros_like(places), places, blank), rules)
    states, _, _, records = mosaic.run(program, jnp.int32(length), warp_perceptron.TEAM if used else 1)
    states, records = jax.tree.map(lambda leaf: leaf.reshape(runs, copies, *leaf.shape[1:]), (states, records))
    return states, jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), records)
