"""The parts of PPO's objective (Schulman and others, 2017).

Arrays are [batch], or scalars for one sample. ρ = π(a | s) / π_old(a | s).
"""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def clipped_surrogate(log_ratio: Array, advantage: Array, clip: ArrayLike) -> Array:
    """The mean of min(ρ A, clip(ρ, 1 − c, 1 + c) A), which is to be maximised."""
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - clip, 1 + clip)
    return jnp.mean(jnp.minimum(ratio * advantage, clipped_ratio * advantage))


def approximate_kl(log_ratio: Array) -> Array:
    """The mean of ρ − 1 − log ρ: an unbiased estimate of KL(π_old ‖ π) that is never negative."""
    return jnp.mean(jnp.exp(log_ratio) - 1 - log_ratio)


def standardised(advantage: Array) -> Array:
    """With mean 0 and standard deviation 1. A single advantage is left as it is, since it would always become 0."""
    chex.assert_rank(advantage, 1)
    if len(advantage) == 1:
        return advantage
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8)
