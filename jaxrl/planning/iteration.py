"""Value iteration, policy iteration and policy evaluation, as pure functions of one MDP."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.arrays import last_max
from jaxrl.core.mdp import MDP
from jaxrl.planning.chains import Backups, take, utilities

_MOST_IMPROVEMENTS, _MOST_UNROLLED = 1000, 32


class Answer(NamedTuple):
    values: Array  # [state]
    q: Array  # [state, action]
    policy: Array  # [state]
    converged: Array


def _bellman_operator(mdp: MDP, backups: Backups) -> Callable[[Array], Array]:
    """U ↦ maxₐ Q, for finite U."""
    _, actions, outcomes = backups.weights.shape
    rewards = jnp.where(mdp.available | mdp.terminal[:, None], backups.reward, -jnp.inf)
    if actions * outcomes > _MOST_UNROLLED:
        return lambda values: jnp.max(rewards + backups.ahead(values), axis=1)
    # With an array over states for each action and outcome, a sweep is one vectorised pass with no inner loops.
    successors, weights = (
        [jnp.unstack(each, axis=1) for each in jnp.unstack(array, axis=1)]
        for array in (backups.successors, backups.weights)
    )
    rewards_of = jnp.unstack(rewards, axis=1)

    def operator(values: Array) -> Array:
        def action_value(reward: Array, successors: Sequence[Array], weights: Sequence[Array]) -> Array:
            return sum((weight * take(values, at) for at, weight in zip(successors, weights, strict=True)), reward)

        return functools.reduce(jnp.maximum, map(action_value, rewards_of, successors, weights))

    return operator


def _action_values(mdp: MDP, backups: Backups, values: Array) -> Array:
    return jnp.where(mdp.available, backups(values), -jnp.inf)


def value_iteration(mdp: MDP, tolerance: float | Array) -> Answer:
    """U(s) ← maxₐ Σ P(s′ | s, a) · (R(s, a, s′) + γ U(s′)), until U is provably within `tolerance`.

    If a sweep changes U by between `low` and `high`, the error left lies between γ / (1 − γ) times those
    (MacQueen, 1966). That proves nothing at γ = 1 and takes long near it, so there policy iteration finishes the work.
    """
    backups = Backups.of(mdp)
    operator, dtype = _bellman_operator(mdp, backups), backups.reward.dtype
    most_sweeps = min(max(200, 4 * len(mdp.start)), 10_000)
    horizon = (mdp.depth + mdp.discount) / (1 - jnp.asarray(mdp.discount, dtype))
    # The end of an episode is one more state, which no sweep changes. Instant steps spoil the two-sided bound too.
    ends = (mdp.depth > 0) | jnp.any(mdp.terminal) | jnp.any(mdp.terminated & (mdp.probabilities > 0))

    class Sweep(NamedTuple):
        number: Array
        values: Array
        centre: Array
        spread: Array

    def unsettled(sweep: Sweep) -> Array:
        return (sweep.number < most_sweeps) & (sweep.spread * jnp.where(jnp.isinf(horizon), 1, horizon) > tolerance)

    def advance(sweep: Sweep) -> Sweep:
        values = operator(sweep.values)
        low, high = jnp.min(values - sweep.values), jnp.max(values - sweep.values)
        centre = jnp.where(ends, 0, (low + high) / 2)
        return Sweep(sweep.number + 1, values, centre, jnp.maximum(high - centre, centre - low))

    zero = jnp.zeros((), dtype)
    first = Sweep(jnp.zeros((), jnp.int32), jnp.zeros(len(mdp.start), dtype), zero, zero)
    last = lax.while_loop(lambda sweep: (sweep.number == 0) | unsettled(sweep), advance, first)
    proved = last.spread * horizon <= tolerance
    values = last.values + jnp.where(proved, last.centre * horizon, 0)
    q = _action_values(mdp, backups, values)
    return _improve(mdp, Answer(values, q, jnp.argmax(q, axis=1).astype(jnp.int32), proved))


def policy_iteration(mdp: MDP, tolerance: float | Array) -> Answer:
    """Evaluate the policy exactly and make it greedy, until it no longer changes. It needs no tolerance."""
    values = jnp.zeros(len(mdp.start))
    q = _action_values(mdp, Backups.of(mdp), values)
    return _improve(mdp, Answer(values, q, jnp.argmax(q, axis=1).astype(jnp.int32), jnp.zeros((), bool)))


def policy_evaluation(mdp: MDP, policy: Array) -> Answer:
    """U(s) = Σ P(s′ | s, π(s)) · (R(s, π(s), s′) + γ U(s′)), for actions [state] or probabilities [state, action]."""
    backups = Backups.of(mdp)
    values = utilities(backups.following(policy))
    likeliest = policy if policy.ndim == 1 else jnp.argmax(policy, axis=1)
    return Answer(values, _action_values(mdp, backups, values), likeliest, jnp.all(jnp.isfinite(values)))


def _improve(mdp: MDP, answer: Answer) -> Answer:
    """Policy iteration from `answer.policy`, unless the answer has converged.

    A policy that never ends has infinite utilities, among which no action looks better. So the first rounds use a
    discount just below 1, and the true one takes over once they are stable. An action changes only for one that is
    strictly better, which is why a tie never leads into a loop.
    """
    eps = float(jnp.finfo(answer.values.dtype).eps)
    softened = jnp.minimum(mdp.discount, 1 - eps**0.5)

    class Round(NamedTuple):
        number: Array
        discount: Array
        answer: Answer

    def improve(last: Round) -> Round:
        backups, policy = Backups.of(mdp, last.discount), last.answer.policy
        values = utilities(backups.following(policy))
        q = _action_values(mdp, backups, values)
        current = q[jnp.arange(len(policy)), policy]
        scale = last_max(jnp.abs(backups.reward)) + jnp.where(jnp.isfinite(current), jnp.abs(current), 0)
        better = last_max(q) > current + eps**0.75 * scale
        stable = ~jnp.any(better)
        policy = jnp.where(better, jnp.argmax(q, axis=1).astype(jnp.int32), policy)
        answer = Answer(values, q, policy, stable & (last.discount == mdp.discount))
        return Round(last.number + 1, jnp.where(stable, mdp.discount, last.discount), answer)

    def unfinished(last: Round) -> Array:
        return ~last.answer.converged & (last.number < _MOST_IMPROVEMENTS)

    answer = lax.while_loop(unfinished, improve, Round(jnp.zeros((), jnp.int32), softened, answer)).answer
    return answer._replace(converged=answer.converged & jnp.all(jnp.isfinite(answer.values)))
