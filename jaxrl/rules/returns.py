"""Returns and advantages along a rollout. Arrays are [time, ...]."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.protocols import Transition


def advantages(steps: Transition, values: Array, next_values: Array, trace_decay: float) -> Array:
    """Generalised advantage estimation: Aₜ = δₜ + γ λ Aₜ₊₁ within an episode, with δₜ = rₜ + γ U(s′ₜ) − U(sₜ).

    `next_values` are of the true successors, so an episode cut short by the time limit still counts what lay ahead.
    """

    def joined(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] + earlier[1] * later[0], earlier[1] * later[1]

    def backward(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, weight = step
        return (error + weight * later,) * 2

    errors = steps.reward + steps.discount * next_values - values
    weights = jnp.where(steps.ended, 0, steps.discount * trace_decay)
    # On an accelerator each step of a loop is a kernel or two, so a tree of few levels is faster.
    return lax.platform_dependent(
        cpu=lambda: lax.scan(backward, jnp.zeros_like(errors[0]), (errors, weights), reverse=True)[1],
        default=lambda: lax.associative_scan(joined, (errors, weights), reverse=True)[0],
    )


def first_episode(ended: Array) -> Array:
    """Whether each step belongs to the first episode."""
    return ended.cumsum(axis=0) == ended
