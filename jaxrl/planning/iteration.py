"""Value iteration, policy iteration and policy evaluation, as pure functions of one MDP."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.arrays import max_over_last_axis
from jaxrl.core.mdp import MDP
from jaxrl.planning.chains import MAX_DENSE_STATES, MAX_UNROLLED_TERMS, Backups, utilities

_MAX_IMPROVEMENTS = 1000
# `_improve_by_backups` stops after this many sweeps without a change of action.
_PATIENCE = 4


class Answer(NamedTuple):
    """What a planner finds: U, Q and the policy's actions."""

    values: Array  # [state]
    q: Array  # [state, action]
    policy: Array  # [state]
    settled: Array  # whether the planner finished, even if some values are infinite


def bellman_operator(mdp: MDP, backups: Backups) -> Callable[[Array], Array]:
    """U ↦ maxₐ Q, for finite U."""
    _, actions, outcomes = backups.weights.shape
    rewards = jnp.where(mdp.available | mdp.terminal[:, None], backups.reward, -jnp.inf)
    if actions * outcomes > MAX_UNROLLED_TERMS:
        return lambda values: jnp.max(rewards + backups.discounted_next(values), axis=1)

    def backup_of(action: int) -> Callable[[Array], Array]:
        """U ↦ Q(·, action)"""
        reward = rewards[:, action]
        discounted_next = jax.tree.map(lambda array: array[:, action], backups).unrolled_discounted_next()
        return lambda values: reward + discounted_next(values)

    by_action = [backup_of(action) for action in range(actions)]
    return lambda values: functools.reduce(jnp.maximum, (backup(values) for backup in by_action))


def _action_values(mdp: MDP, backups: Backups, values: Array) -> Array:
    """Q, [state, action], from U, [state]. An unavailable action has −∞."""
    return jnp.where(mdp.available, backups(values), -jnp.inf)


def value_iteration(mdp: MDP, tolerance: float | Array) -> Answer:
    """U(s) ← maxₐ Σ P(s′ | s, a) · (R(s, a, s′) + γ U(s′)), until U is provably within `tolerance`.

    If a sweep changes U by between `low` and `high`, the error left lies between γ / (1 − γ) times those
    (MacQueen, 1966). That proves nothing at γ = 1 and takes long near it, so there policy iteration finishes the work.
    """
    backups = Backups.of(mdp)
    operator = bellman_operator(mdp, backups)
    dtype = backups.reward.dtype
    max_sweeps = min(max(200, 4 * len(mdp.start)), 10_000)
    # γ / (1 − γ), with more for any steps that take no time, of which `mdp.depth` can come in a row.
    horizon = (mdp.depth + mdp.discount) / (1 - jnp.asarray(mdp.discount, dtype))
    # The end of an episode acts as one more state, whose value no sweep changes, so the error's bounds must be centred
    # on 0. The same holds if some steps take no time.
    is_centred_on_zero = (mdp.depth > 0) | jnp.any(mdp.terminal) | jnp.any(mdp.terminated & (mdp.probabilities > 0))

    class Sweep(NamedTuple):
        number: Array
        values: Array
        # This sweep changed every value by centre ± radius.
        centre: Array
        radius: Array

    def unfinished(sweep: Sweep) -> Array:
        is_first = sweep.number == 0
        has_sweeps_left = sweep.number < max_sweeps
        # At γ = 1 there is no bound, so the size of the change itself is used.
        error = sweep.radius * jnp.where(jnp.isinf(horizon), 1, horizon)
        return is_first | (has_sweeps_left & (error > tolerance))

    def advance(sweep: Sweep) -> Sweep:
        values = operator(sweep.values)
        low = jnp.min(values - sweep.values)
        high = jnp.max(values - sweep.values)
        centre = jnp.where(is_centred_on_zero, 0, (low + high) / 2)
        return Sweep(sweep.number + 1, values, centre, jnp.maximum(high - centre, centre - low))

    zero = jnp.zeros((), dtype)
    first = Sweep(jnp.zeros((), jnp.int32), jnp.zeros(len(mdp.start), dtype), zero, zero)
    last = lax.while_loop(unfinished, advance, first)
    within_tolerance = last.radius * horizon <= tolerance
    values = last.values + jnp.where(within_tolerance, last.centre * horizon, 0)
    q = _action_values(mdp, backups, values)
    greedy_policy = jnp.argmax(q, axis=1).astype(jnp.int32)
    # Policy iteration does nothing to an answer that has settled.
    return _iterate_policy(mdp, Answer(values, q, greedy_policy, settled=within_tolerance))


def policy_iteration(mdp: MDP, tolerance: float | Array) -> Answer:
    """Evaluate the policy exactly and make it greedy, until it no longer changes. It needs no tolerance."""
    values = jnp.zeros(len(mdp.start))
    q = _action_values(mdp, Backups.of(mdp), values)
    greedy_policy = jnp.argmax(q, axis=1).astype(jnp.int32)
    return _iterate_policy(mdp, Answer(values, q, greedy_policy, settled=jnp.zeros((), bool)))


def policy_evaluation(mdp: MDP, policy: Array) -> Answer:
    """U(s) = Σ P(s′ | s, π(s)) · (R(s, π(s), s′) + γ U(s′)), for actions [state] or probabilities [state, action]."""
    backups = Backups.of(mdp)
    values = utilities(backups.under_policy(policy))
    likeliest_actions = policy if policy.ndim == 1 else jnp.argmax(policy, axis=1)
    return Answer(values, _action_values(mdp, backups, values), likeliest_actions, jnp.ones((), bool))


def _greedy(backups: Backups, q: Array, policy: Array) -> tuple[Array, Array]:
    """The policy with each action changed for one that is better by more than rounding; and whether any was."""
    current = q[jnp.arange(len(policy)), policy]
    scale = max_over_last_axis(jnp.abs(backups.reward)) + jnp.where(jnp.isfinite(current), jnp.abs(current), 0)
    rounding = float(jnp.finfo(q.dtype).eps) ** 0.75
    better = max_over_last_axis(q) > current + rounding * scale
    return jnp.where(better, jnp.argmax(q, axis=1).astype(jnp.int32), policy), jnp.any(better)


def _improve_by_backups(mdp: MDP, backups: Backups, q: Array, policy: Array, enabled: Array) -> Array:
    """If `enabled`, go on improving a policy with one backup in place of each exact evaluation, until it is stable.

    Along a corridor of states, each change of action reveals only the next one. An exact evaluation for each would
    take too long.
    """

    class Sweep(NamedTuple):
        number: Array
        last_change: Array
        q: Array
        policy: Array

    def advance(last: Sweep) -> Sweep:
        values = jnp.where(mdp.terminal, 0, last.q[jnp.arange(len(policy)), last.policy])
        q = _action_values(mdp, backups, values)
        new_policy, changed = _greedy(backups, q, last.policy)
        return Sweep(last.number + 1, jnp.where(changed, last.number, last.last_change), q, new_policy)

    def unfinished(last: Sweep) -> Array:
        return enabled & (last.number < len(policy)) & (last.number - last.last_change < _PATIENCE)

    zero = jnp.zeros((), jnp.int32)
    return lax.while_loop(unfinished, advance, Sweep(zero, zero, q, policy)).policy


def _iterate_policy(mdp: MDP, answer: Answer) -> Answer:
    """Policy iteration from `answer.policy`, unless the answer has settled.

    A policy that never ends has infinite utilities, among which no action looks better. So the first rounds use a
    discount just below 1, and the true one takes over once they are stable. An action changes only for one that is
    strictly better, which is why a tie never leads into a loop.
    """
    first_discount = jnp.minimum(mdp.discount, 1 - float(jnp.finfo(answer.values.dtype).eps) ** 0.5)

    class Round(NamedTuple):
        number: Array
        discount: Array
        answer: Answer

    def improve(last: Round) -> Round:
        backups = Backups.of(mdp, last.discount)
        values = utilities(backups.under_policy(last.answer.policy))
        q = _action_values(mdp, backups, values)
        policy, changed = _greedy(backups, q, last.answer.policy)
        if len(policy) > MAX_DENSE_STATES:
            policy = _improve_by_backups(mdp, backups, q, policy, enabled=changed)
        settled = ~changed & (last.discount == mdp.discount)
        return Round(
            number=last.number + 1,
            discount=jnp.where(changed, last.discount, mdp.discount),
            answer=Answer(values, q, policy, settled),
        )

    def unfinished(last: Round) -> Array:
        return ~last.answer.settled & (last.number < _MAX_IMPROVEMENTS)

    return lax.while_loop(unfinished, improve, Round(jnp.zeros((), jnp.int32), first_discount, answer)).answer
