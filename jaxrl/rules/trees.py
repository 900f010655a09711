"""Arithmetic on pytrees of parameters."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def zeros_like(tree: T) -> T:
    return jax.tree.map(jnp.zeros_like, tree)


def scaled(tree: T, factor: Any) -> T:
    return jax.tree.map(lambda leaf: factor * leaf, tree)


def added(tree: T, other: T, factor: Any = 1) -> T:
    """tree + factor · other"""
    return jax.tree.map(lambda first, second: first + factor * second, tree, other)


def squared_norm(tree: Any) -> Array:
    return sum((jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(tree)), jnp.zeros(()))


def where(condition: Array, if_true: T, if_false: T) -> T:
    """Under `vmap`, `lax.cond` would compute both sides too, and copy more."""
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)
