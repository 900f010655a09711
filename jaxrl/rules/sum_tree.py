"""Drawing places in proportion to their weights, at a cost that grows with the logarithm of their number."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_CHILDREN = 8


class SumTree(NamedTuple):
    """`levels` are [parent, child], from the root's children down to the weights. A parent is its children's sum."""

    levels: tuple[Array, ...]

    @classmethod
    def of_zeros(cls, size: int) -> "SumTree":
        levels: list[Array] = []
        while size > 1 or not levels:
            size = -(-size // _CHILDREN)
            levels.insert(0, jnp.zeros((size, _CHILDREN)))
        return cls(tuple(levels))

    @property
    def total(self) -> Array:
        return self.levels[0].sum()

    def weights(self, places: Array) -> Array:
        return jnp.asarray(self.levels[-1])[jnp.divmod(places, _CHILDREN)]

    def with_weights(self, places: Array, weights: Array) -> "SumTree":
        """A place that is given twice must have the same weight both times."""
        levels: list[Array] = []
        for level in reversed(self.levels):
            places, children = jnp.divmod(places, _CHILDREN)
            level = jnp.asarray(level).at[places, children].set(weights, mode="promise_in_bounds")
            # Sums are made afresh, since adding the changes would let rounding errors build up.
            weights = level[places].sum(axis=1)
            levels.insert(0, level)
        return SumTree(tuple(levels))

    def sample(self, key: Array, count: int) -> Array:
        """[count]. A place of weight 0 is never drawn."""
        places = jnp.zeros(count, jnp.int32)
        # Each level has its own random number, since a float has too few digits to tell a million places apart.
        for level, share in zip(self.levels, jax.random.uniform(key, (len(self.levels), count)), strict=True):
            weights = jnp.asarray(level)[places]
            cumulative = jnp.cumsum(weights, axis=1)
            is_past = (cumulative >= share[:, None] * cumulative.max(axis=1, keepdims=True)) & (weights > 0)
            places = places * _CHILDREN + jnp.argmax(is_past, axis=1).astype(jnp.int32)
        return places
