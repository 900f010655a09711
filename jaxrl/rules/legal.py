"""Keeping to the legal actions. Every built-in agent does so through `masked`."""

import chex
import jax.numpy as jnp
from jax import Array


def masked(values: Array, legal: Array | None) -> Array:
    """Action values or logits, [..., action], with −∞ for the illegal actions.

    A maximum, a softmax and every exploration rule then leave those out. `legal` has the same shape, or is None if all
    actions are legal.
    """
    if legal is None:
        return values
    chex.assert_equal_shape([values, legal])
    chex.assert_type(legal, bool)
    return jnp.where(legal, values, -jnp.inf)


def greedy_action(values: Array, legal: Array | None) -> Array:
    """argmaxₐ over the legal actions, and the first if several tie."""
    return jnp.argmax(masked(values, legal), axis=-1)
