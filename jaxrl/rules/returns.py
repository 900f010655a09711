"""Returns and advantages along a rollout. Arrays are [time, ...]."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.protocols import Transition


def advantages(steps: Transition, values: Array, next_values: Array, trace_decay: float) -> Array:
    """Generalised advantage estimation: Aₜ = δₜ + γ λ Aₜ₊₁ within an episode, with δₜ = rₜ + γ U(s′ₜ) − U(sₜ).

    `next_values` are of the true successors, so an episode cut short by the time limit still counts what lay ahead.
    """

    def backward(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, weight = step
        return (error + weight * later,) * 2

    errors = steps.reward + steps.discount * next_values - values
    weights = jnp.where(steps.ended, 0, steps.discount * trace_decay)
    return lax.scan(backward, jnp.zeros_like(errors[0]), (errors, weights), reverse=True)[1]


def first_episode(ended: Array) -> Array:
    """Whether each step belongs to the first episode."""
    return ended.cumsum(axis=0) == ended
