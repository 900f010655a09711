"""Two uses of `custom_vmap`, by which a search that is written for one position runs well on many."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_batching.custom_vmap
def largest_in_batch(count: Array) -> Array:
    """`count`, or under `vmap` the largest of the batch.

    It is for the length of a loop whose spare iterations do nothing. With a length that differs along the batch,
    `vmap` would select between the old and the new value of everything that the loop carries, at each iteration.
    """
    return count


@largest_in_batch.def_vmap
def _largest(size: int, is_batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return largest_in_batch(counts.max()), False


def pooled(function: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    """`function(shared, rows)` gives a result for each row. Under `vmap`, it now gets the whole batch's rows at once.

    That is not possible along an axis on which `shared` differs, and there `vmap` does as usual.
    """
    result: Any = jax.custom_batching.custom_vmap(function)

    @result.def_vmap
    def on_batch(size: int, is_batched: list[Any], shared: Any, rows: Any) -> tuple[Array, bool]:
        shared_flags, row_flags = is_batched
        rows = jax.tree.map(lambda leaf, has_axis: leaf if has_axis else _repeated(leaf, size), rows, row_flags)
        if any(jax.tree.leaves(shared_flags)):
            leaves, structure = jax.tree.flatten(shared)
            axes = [0 if has_axis else None for has_axis in jax.tree.leaves(shared_flags)]
            batched = jax.vmap(lambda leaves, rows: function(jax.tree.unflatten(structure, leaves), rows), (axes, 0))
            return batched(leaves, rows), True
        values = result(shared, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), rows))
        return values.reshape(size, -1, *values.shape[1:]), True

    return result


def _repeated(array: Array, times: int) -> Array:
    return jnp.broadcast_to(array, (times, *array.shape))
