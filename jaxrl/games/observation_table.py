"""A policy that lists its probabilities for each observation of a small game, of whatever form."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.rules.sampling import mixed


def as_words(value: Any) -> Array:
    """An observation's entries, end to end, as uint32. Equal numbers give equal words."""

    def words(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf.astype(jnp.uint32)
        return jnp.where(leaf == 0, 0, lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32))

    return jnp.concatenate([words(jnp.ravel(leaf)) for leaf in jax.tree.leaves(value)])


def hashed(words: Any, salt: Any = 0) -> Any:
    """From [..., entry] to [...], in JAX or in NumPy."""
    offsets = mixed(mixed(np.arange(1, words.shape[-1] + 1, dtype=np.uint32)) + salt)
    return mixed(words + offsets.reshape((1,) * (words.ndim - 1) + (-1,))).sum(axis=-1, dtype=np.uint32)


class ObservationIndex(NamedTuple):
    """Gives each of some observations a row. `hashes` are theirs, in ascending order, and all differ."""

    hashes: Any
    salt: Any

    @classmethod
    def of(cls, words: np.ndarray) -> tuple["ObservationIndex", np.ndarray]:
        """For observations as words, [observation, entry]. Also gives the row of each."""
        different = len(np.unique(words, axis=0))
        for salt in map(np.uint32, itertools.count()):
            hashes, rows = np.unique(hashed(words, salt), return_inverse=True)
            if len(hashes) == different:
                break
        return cls(hashes, salt), rows

    def row(self, value: Any) -> Array:
        """For an observation that it has."""
        return jnp.searchsorted(jnp.asarray(self.hashes)[:-1], hashed(as_words(value), self.salt))


class ObservationTable(NamedTuple):
    """`weights` are [row, action]."""

    rows: ObservationIndex
    weights: Any

    def __call__(self, value: Any) -> Array:
        return jnp.asarray(self.weights)[self.rows.row(value)]
