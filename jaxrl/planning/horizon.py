"""Undiscounted returns within a time limit: a policy's, and the least and the most that any policy can expect."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.mdp import MDP
from jaxrl.planning import chains
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import bellman_operator

_TOLERANCE = 1e-10
_STEPS_BETWEEN_CHECKS = 16
# Under a longer limit, it pays to find the states that play no part.
LONG_LIMIT = 10_000
_MOST_SWEEPS = 1000


class _Progress(NamedTuple):
    steps: Array
    totals: Array  # the expected sum of the first `steps` rewards, [state]
    increment: Array  # what the last of those steps added, [state]
    settled: Array


def _start(totals: Array) -> _Progress:
    return _Progress(jnp.zeros((), jnp.int32), totals, totals, jnp.zeros((), bool))


def _totals(rewards: Array, ahead: Callable[[Array], Array], limit: Array) -> Array:
    """V after `limit` rounds of V ← rewards + ahead(V), from 0, where `ahead` is linear and enlarges nothing.

    If one more round would change the increment by at most δ, then repeating it for the n rounds that remain is off
    by at most δ n². So the work ends early once episodes have ended or the chain has mixed.
    """

    def advance(last: _Progress) -> _Progress:
        count = jnp.minimum(_STEPS_BETWEEN_CHECKS, limit - last.steps).astype(jnp.int32)
        before = lax.fori_loop(1, count, lambda _, totals: rewards + ahead(totals), last.totals)
        totals = rewards + ahead(before)
        increment = totals - before
        size = jnp.max(jnp.abs(totals))
        remaining = (limit - last.steps - count).astype(totals.dtype)
        is_steady = jnp.max(jnp.abs(ahead(increment) - increment)) * remaining**2 <= _TOLERANCE * size
        is_rounding = jnp.max(jnp.abs(increment)) <= 4 * jnp.finfo(totals.dtype).eps * size
        return _Progress(last.steps + count, totals, jnp.where(is_rounding, 0, increment), is_steady | is_rounding)

    last = lax.while_loop(lambda last: (last.steps < limit) & ~last.settled, advance, _start(jnp.zeros_like(rewards)))
    return last.totals + (limit - last.steps) * last.increment


def expected_return(mdp: MDP, policy: Array, limit: Array, may_be_long: bool) -> Array:
    """The expected sum of the rewards of an episode that is cut short after `limit` steps.

    `policy` is actions, [state], or their probabilities, [state, action]. If the limit is known not to pass
    `LONG_LIMIT`, there is less to compile.
    """
    backups = Backups.of(mdp, 1.0)
    chain = backups.following(policy)
    counted = jnp.ones(len(mdp.start), bool)
    if may_be_long:
        is_long = limit > LONG_LIMIT
        counted = chains.reachable(chain, (mdp.start > 0) & is_long) | ~is_long
    rewards = jnp.where(counted, chain.reward, 0)

    def through(kept: Array | bool) -> Callable[[Array], Array]:
        """V ↦ Σ P(s′ | s) V(s′) over the transitions that are kept."""
        weights = jnp.where(kept & counted[:, None, None], backups.weights, 0)
        return dataclasses.replace(backups, weights=weights).following(policy).finite_ahead()

    if mdp.instant is None:
        return mdp.start_value(_totals(rewards, through(True), limit))
    instant = mdp.instant

    def totals_in_time(rewards: Array, kept: Array | bool) -> Array:
        at_once = through(kept & instant)
        later = through(kept & ~instant)

        def with_instant_moves(values: Array) -> Array:
            return lax.fori_loop(0, mdp.depth, lambda _, found: values + at_once(found), values)

        return _totals(with_instant_moves(rewards), lambda values: with_instant_moves(later(values)), limit)

    # The limit is applied only at states that the agent sees. So a step that begins in time counts in full.
    is_seen = jnp.arange(len(rewards)) < len(policy)
    step_rewards = totals_in_time(rewards, mdp.successors >= len(policy))
    return mdp.start_value(totals_in_time(jnp.where(is_seen, step_rewards, 0), True))


def return_bounds(mdp: MDP, limit: Array) -> Array:
    """No policy's expected return is below the first of these two numbers or above the second."""
    if mdp.instant is not None:
        return jnp.array([-jnp.inf, jnp.inf])

    def extreme(sign: Array) -> Array:
        signed = dataclasses.replace(mdp, rewards=sign * mdp.rewards)
        operator = bellman_operator(signed, Backups.of(signed, 1.0))

        def sweep(last: _Progress) -> _Progress:
            totals = operator(last.totals)
            increment = totals - last.totals
            is_steady = jnp.max(jnp.abs(increment - last.increment)) <= _TOLERANCE * jnp.max(jnp.abs(totals))
            return _Progress(last.steps + 1, totals, increment, is_steady)

        def unfinished(last: _Progress) -> Array:
            return (last.steps < jnp.minimum(limit, _MOST_SWEEPS)) & ~last.settled

        last = lax.while_loop(unfinished, sweep, _start(jnp.zeros(len(mdp.start))))
        # No later sweep can add more to any state than the last one added to some state.
        return sign * (mdp.start_value(last.totals) + (limit - last.steps) * jnp.max(last.increment, initial=0))

    return lax.map(extreme, jnp.array([-1.0, 1.0]))
