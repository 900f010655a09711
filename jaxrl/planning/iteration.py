"""Value iteration and policy iteration, as pure functions of one MDP."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.mdp import MDP
from jaxrl.planning.chains import Backups, utilities

_MOST_IMPROVEMENTS = 1000


class Plan(NamedTuple):
    values: Array  # [state]
    q: Array  # [state, action]
    policy: Array  # [state]
    converged: Array


def _best(mdp: MDP, q: Array) -> Array:
    return jnp.where(mdp.terminal, 0, jnp.max(q, axis=1))


def _action_values(mdp: MDP, backups: Backups, values: Array) -> Array:
    return jnp.where(mdp.available, backups(values), -jnp.inf)


def value_iteration(mdp: MDP, tolerance: float | Array) -> Plan:
    """U(s) ← maxₐ Σ P(s′ | s, a) · (R(s, a, s′) + γ U(s′)), until U is provably within `tolerance`.

    If a sweep changes U by between `low` and `high`, the error left lies between γ / (1 − γ) times those
    (MacQueen, 1966). That proves nothing at γ = 1 and takes long near it, so there policy iteration finishes the work.
    """
    backups = Backups.of(mdp)
    dtype = backups.reward.dtype
    most_sweeps = min(max(200, 4 * len(mdp.start)), 10_000)
    horizon = mdp.discount / (1 - jnp.asarray(mdp.discount, dtype))
    # The end of an episode is one more state, which no sweep changes.
    ends = jnp.any(mdp.terminal) | jnp.any(mdp.terminated & (mdp.probabilities > 0))

    class Sweep(NamedTuple):
        number: Array
        values: Array
        centre: Array
        spread: Array

    def unsettled(sweep: Sweep) -> Array:
        return (sweep.number < most_sweeps) & (sweep.spread * jnp.where(jnp.isinf(horizon), 1, horizon) > tolerance)

    def advance(sweep: Sweep) -> Sweep:
        values = _best(mdp, _action_values(mdp, backups, sweep.values))
        low, high = jnp.min(values - sweep.values), jnp.max(values - sweep.values)
        centre = jnp.where(ends, 0, (low + high) / 2)
        return Sweep(sweep.number + 1, values, centre, jnp.maximum(high - centre, centre - low))

    zero = jnp.zeros((), dtype)
    first = Sweep(jnp.zeros((), jnp.int32), jnp.zeros(len(mdp.start), dtype), zero, zero)
    last = lax.while_loop(lambda sweep: (sweep.number == 0) | unsettled(sweep), advance, first)
    proved = last.spread * horizon <= tolerance
    values = last.values + jnp.where(proved, last.centre * horizon, 0)
    q = _action_values(mdp, backups, values)
    return _improve(mdp, Plan(values, q, jnp.argmax(q, axis=1).astype(jnp.int32), proved))


def _improve(mdp: MDP, plan: Plan) -> Plan:
    """Policy iteration from `plan.policy`, unless the plan has converged.

    A policy that never ends has infinite utilities, among which no action looks better. So the first rounds use a
    discount just below 1, and the true one takes over once they are stable. An action changes only for one that is
    strictly better, which is why a tie never leads into a loop.
    """
    eps = float(jnp.finfo(plan.values.dtype).eps)
    softened = jnp.minimum(mdp.discount, 1 - eps**0.5)

    class Round(NamedTuple):
        number: Array
        discount: Array
        plan: Plan

    def improve(last: Round) -> Round:
        backups, policy = Backups.of(mdp, last.discount), last.plan.policy
        values = utilities(backups.following(policy))
        q = _action_values(mdp, backups, values)
        current = q[jnp.arange(len(policy)), policy]
        scale = jnp.max(jnp.abs(backups.reward), axis=1) + jnp.where(jnp.isfinite(current), jnp.abs(current), 0)
        better = jnp.max(q, axis=1) > current + eps**0.75 * scale
        stable = ~jnp.any(better)
        policy = jnp.where(better, jnp.argmax(q, axis=1).astype(jnp.int32), policy)
        plan = Plan(values, q, policy, stable & (last.discount == mdp.discount))
        return Round(last.number + 1, jnp.where(stable, mdp.discount, last.discount), plan)

    def unfinished(last: Round) -> Array:
        return ~last.plan.converged & (last.number < _MOST_IMPROVEMENTS)

    plan = lax.while_loop(unfinished, improve, Round(jnp.zeros((), jnp.int32), softened, plan)).plan
    return plan._replace(converged=plan.converged & jnp.all(jnp.isfinite(plan.values)))
