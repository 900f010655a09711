"""Undiscounted returns within a time limit: a policy's, and the least and the most that any policy can expect."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.mdp import MDP
from jaxrl.planning import chains
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import bellman_operator, choices

# Squaring costs states³ for each doubling of the steps, which beyond this is more than taking the steps one by one.
_MAX_SQUARED_STATES = 16
# Relative to the largest return.
_TOLERANCE = 1e-10
_STEPS_BETWEEN_CHECKS = 16
# Under a longer time limit, it pays to leave out the states that the policy never reaches, which may converge slowly.
LONG_LIMIT = 10_000
# `return_bounds` extrapolates after this many sweeps.
_MAX_SWEEPS = 1000


class _Progress(NamedTuple):
    steps: Array
    totals: Array  # the expected sum of the first `steps` rewards, [state]
    increment: Array  # what the last of those steps added, [state]
    converged: Array  # whether every later step will add the same


def _no_progress(zeros: Array) -> _Progress:
    return _Progress(jnp.zeros((), jnp.int32), zeros, zeros, jnp.zeros((), bool))


def _finite_horizon_values(rewards: Array, discounted_next: Callable[[Array], Array], limit: Array) -> Array:
    """V, [state], after `limit` rounds of V ← rewards + discounted_next(V), from 0.

    `discounted_next` must be linear and a non-expansion. Then if one more round would change the increment by at most
    δ, repeating that increment for the n rounds that remain is off by at most δ n². So the work ends early once
    episodes have ended or the chain has mixed.
    """

    def advance(last: _Progress) -> _Progress:
        count = jnp.minimum(_STEPS_BETWEEN_CHECKS, limit - last.steps).astype(jnp.int32)
        before = lax.fori_loop(1, count, lambda _, totals: rewards + discounted_next(totals), last.totals)
        totals = rewards + discounted_next(before)
        increment = totals - before
        scale = jnp.max(jnp.abs(totals))
        remaining = (limit - last.steps - count).astype(totals.dtype)
        is_steady = jnp.max(jnp.abs(discounted_next(increment) - increment)) * remaining**2 <= _TOLERANCE * scale
        # An increment that is only rounding error must not be multiplied by the rounds that remain.
        is_rounding = jnp.max(jnp.abs(increment)) <= 4 * jnp.finfo(totals.dtype).eps * scale
        return _Progress(last.steps + count, totals, jnp.where(is_rounding, 0, increment), is_steady | is_rounding)

    def unfinished(last: _Progress) -> Array:
        return (last.steps < limit) & ~last.converged

    last = lax.while_loop(unfinished, advance, _no_progress(jnp.zeros_like(rewards)))
    return last.totals + (limit - last.steps) * last.increment


def expected_return(mdp: MDP, policy: Array, limit: Array, may_be_long: bool) -> Array:
    """The expected sum of the rewards of an episode that is cut short after `limit` steps.

    `policy` is actions, [state], or their probabilities, [state, action]. `may_be_long` is false if the limit is known
    not to pass `LONG_LIMIT`, and there is then less to compile.
    """
    backups = Backups.of(mdp, 1.0)
    chain = backups.under_policy(policy)
    if len(mdp.start) <= _MAX_SQUARED_STATES and mdp.instant is None:
        return mdp.start_value(chains.dense_returns(chain.successors, chain.weights, chain.leak, chain.reward, limit))
    is_counted = jnp.ones(len(mdp.start), bool)
    if may_be_long:
        is_long = limit > LONG_LIMIT
        is_counted = chains.reachable(chain, (mdp.start > 0) & is_long) | ~is_long
    rewards = jnp.where(is_counted, chain.reward, 0)

    def expectation_over(transitions: Array | bool) -> Callable[[Array], Array]:
        """V ↦ Σ P(s′ | s) V(s′), over only the flagged transitions, [state, action, outcome]."""
        weights = jnp.where(transitions & is_counted[:, None, None], backups.weights, 0)
        return dataclasses.replace(backups, weights=weights).under_policy(policy).unrolled_discounted_next()

    if mdp.instant is None:
        return mdp.start_value(_finite_horizon_values(rewards, expectation_over(True), limit))
    instant = mdp.instant

    def values_within_limit(rewards: Array, transitions: Array | bool) -> Array:
        """As `_finite_horizon_values` over the flagged transitions, of which the instant ones use up no time."""
        after_instant = expectation_over(transitions & instant)
        after_timed = expectation_over(transitions & ~instant)

        def add_instant_moves(values: Array) -> Array:
            """`values`, summed along the at most `mdp.depth` instant transitions that follow each state."""
            return lax.fori_loop(0, mdp.depth, lambda _, total: values + after_instant(total), values)

        def discounted_next(values: Array) -> Array:
            return add_instant_moves(after_timed(values))

        return _finite_horizon_values(add_instant_moves(rewards), discounted_next, limit)

    # The limit is applied only at states that the agent sees, so an agent's step that begins in time counts in full.
    # All that it earns on its way through inner states is therefore credited to the state where it begins.
    visible_states = len(policy)
    is_visible = jnp.arange(len(rewards)) < visible_states
    enters_inner_state = mdp.successors >= visible_states
    step_rewards = values_within_limit(rewards, enters_inner_state)
    return mdp.start_value(values_within_limit(jnp.where(is_visible, step_rewards, 0), True))


def return_bounds(mdp: MDP, limit: Array) -> Array:
    """[lower, upper]: every policy's expected return within `limit` steps lies between them."""
    if mdp.instant is not None:
        return jnp.array([-jnp.inf, jnp.inf])

    def bound(sign: Array) -> Array:
        """The upper bound for a sign of 1, and the lower for −1, by value iteration on sign · reward."""
        signed_mdp = dataclasses.replace(mdp, rewards=sign * mdp.rewards)
        operator = bellman_operator(choices(signed_mdp, 1.0))

        def sweep(last: _Progress) -> _Progress:
            totals = operator(last.totals)
            increment = totals - last.totals
            is_steady = jnp.max(jnp.abs(increment - last.increment)) <= _TOLERANCE * jnp.max(jnp.abs(totals))
            return _Progress(last.steps + 1, totals, increment, is_steady)

        def unfinished(last: _Progress) -> Array:
            return (last.steps < jnp.minimum(limit, _MAX_SWEEPS)) & ~last.converged

        last = lax.while_loop(unfinished, sweep, _no_progress(jnp.zeros(len(mdp.start))))
        # No later sweep can add more to any state than the last one added to some state.
        return sign * (mdp.start_value(last.totals) + (limit - last.steps) * jnp.max(last.increment, initial=0))

    return lax.map(bound, jnp.array([-1.0, 1.0]))
