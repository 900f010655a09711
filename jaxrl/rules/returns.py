"""Returns and advantages along a rollout. Arrays are [time, ...]."""

import chex
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl.core.experience import Transition
from jaxrl.rules.temporal_difference import td_target

# (δ, w), which stands for the map from a later advantage A to δ + w · A.
_Backup = tuple[Array, Array]


def generalised_advantages(steps: Transition, values: Array, next_values: Array, trace_decay: ArrayLike) -> Array:
    """Aₜ = δₜ + γ λ Aₜ₊₁ within an episode, with δₜ = rₜ + γ U(s′ₜ) − U(sₜ) (Schulman and others, 2016).

    `next_values` are of the true successors, so an episode cut short by the time limit still counts what lay ahead.
    """
    chex.assert_equal_shape([values, next_values])
    errors = td_target(steps, next_values) - values
    weights = jnp.where(steps.ended, 0, steps.discount * trace_decay)

    def back_up(later_advantage: Array, backup: _Backup) -> tuple[Array, Array]:
        error, weight = backup
        advantage = error + weight * later_advantage
        return advantage, advantage

    def compose(later: _Backup, earlier: _Backup) -> _Backup:
        later_error, later_weight = later
        error, weight = earlier
        return error + weight * later_error, weight * later_weight

    # On an accelerator each step of a loop is a kernel or two, so a tree of few levels is faster.
    return lax.platform_dependent(
        cpu=lambda: lax.scan(back_up, jnp.zeros_like(errors[0]), (errors, weights), reverse=True)[1],
        default=lambda: lax.associative_scan(compose, (errors, weights), reverse=True)[0],
    )


def lambda_returns(steps: Transition, next_values: Array, trace_decay: ArrayLike) -> Array:
    """Gₜ = rₜ + γ ((1 − λ) U(s′ₜ) + λ Gₜ₊₁), with U(s′ₜ) alone after the last step of an episode or of the rollout."""
    # G is A + U for any U(sₜ) that equals U(s′ₜ₋₁) within an episode, so the states themselves need no values.
    values = jnp.concatenate([jnp.zeros_like(next_values[:1]), next_values[:-1]])
    return generalised_advantages(steps, values, next_values, trace_decay) + values


def first_episode(ended: Array) -> Array:
    """Whether each step belongs to the first episode."""
    return ended.cumsum(axis=0) == ended


def backed_up_returns(steps: Transition, values: Array, trace_decays: Array) -> Array:
    """Gₜ = (1 − λₜ) vₜ + λₜ (rₜ + γ Gₜ₊₁), where vₜ is the value that a look-ahead from sₜ found.

    Where no later step tells the rest of the episode, Gₜ is vₜ.
    """
    chex.assert_equal_shape([steps.reward, values, trace_decays])
    is_cut = steps.truncated.at[-1].set(~steps.terminated[-1])

    def back_up(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, value, decay = step
        result = (1 - decay) * value + decay * (reward + discount * later)
        return result, result

    by_step = steps.reward, steps.discount, values, jnp.where(is_cut, 0, trace_decays)
    return lax.scan(back_up, jnp.zeros_like(values[0]), by_step, reverse=True)[1]
