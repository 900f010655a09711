"""Repeating a step under plain XLA. Any step runs this way, on any device, so the other ways are held to this one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.structs import with_leaves
from jaxrl.core.training_only import is_buffer
from jaxrl.kernels.program import Repetition


def repeat(repetition: Repetition) -> Any:
    """`vmap` over the step as written."""
    step, params, per_run, carry, steps, is_done = repetition

    def step_unless_done(params: Any, before: Any) -> Any:
        after = step(params, before)
        return after if is_done is None else _unless(is_done(params, before), before, after)

    axes = with_leaves(params, [0 if flag else None for flag in per_run])
    return lax.fori_loop(0, steps, lambda _, carry: jax.vmap(step_unless_done, (axes, 0))(params, carry), carry)


def _unless(is_done: Array, before: Any, after: Any) -> Any:
    """A run that is done waits for the others of its batch, by throwing each step's result away.

    Putting a buffer back would copy it, and is not needed: the same step, taken again, writes the same values there.
    """

    def choose(old: Any, new: Any) -> Any:
        return new if is_buffer(new) else jnp.where(is_done, old, new)

    return jax.tree.map(choose, before, after, is_leaf=is_buffer)
