"""Value iteration, policy iteration and policy evaluation, as pure functions of one MDP."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.arrays import max_over_last_axis
from jaxrl.core.mdp import MDP
from jaxrl.planning.chains import MAX_DENSE_STATES, MAX_UNROLLED_TERMS, Backups, utilities

_MAX_IMPROVEMENTS = 1000
# `_improve_by_backups` stops after this many sweeps without a change of action.
_PATIENCE = 4
# On a CPU, the problems in one vector, and the transitions of all the problems that are swept together.
_LANES = 16
_ENTRIES_IN_CACHE = 200_000


class Answer(NamedTuple):
    """What a planner finds: U, Q and the policy's actions."""

    values: Array  # [state]
    q: Array  # [state, action]
    policy: Array  # [state]
    settled: Array  # whether the planner finished, even if some values are infinite


def choices(mdp: MDP, discount: Array | float | None = None) -> Backups:
    """The backups to take the maximum of, in which an unavailable action pays −∞ unless its state is terminal."""
    backups = Backups.of(mdp, discount)
    return dataclasses.replace(
        backups, reward=jnp.where(mdp.available | mdp.terminal[:, None], backups.reward, -jnp.inf)
    )


def bellman_operator(backups: Backups) -> Callable[[Array], Array]:
    """U ↦ maxₐ Q, for finite U. If it is unrolled, all but the successors may have a last axis over problems."""
    if not _is_unrolled(backups):
        return lambda values: jnp.max(backups(values), axis=1)

    def backup_of(action: int) -> Callable[[Array], Array]:
        """U ↦ Q(·, action)"""
        chain = jax.tree.map(lambda array: array[:, action], backups)
        discounted_next = chain.unrolled_discounted_next()
        return lambda values: chain.reward + discounted_next(values)

    by_action = [backup_of(action) for action in range(backups.successors.shape[1])]
    return lambda values: functools.reduce(jnp.maximum, (backup(values) for backup in by_action))


def _is_unrolled(backups: Backups) -> bool:
    actions, outcomes = backups.successors.shape[-2:]
    return actions * outcomes <= MAX_UNROLLED_TERMS


def _action_values(mdp: MDP, backups: Backups, values: Array) -> Array:
    """Q, [state, action], from U, [state]. An unavailable action has −∞."""
    return jnp.where(mdp.available, backups(values), -jnp.inf)


class _StoppingRule(NamedTuple):
    tolerance: Array
    horizon: Array  # the error left is at most this many times a sweep's radius
    is_centred_on_zero: Array


class _Sweep(NamedTuple):
    values: Array
    # This sweep changed every value by centre ± radius.
    centre: Array
    radius: Array


def _sweep_to_tolerance(backups: Backups, rule: _StoppingRule) -> _Sweep:
    """The last sweep of value iteration. All arrays but the successors may have a last axis over problems."""
    operator = bellman_operator(backups)
    max_sweeps = min(max(200, 4 * len(backups.reward)), 10_000)

    def is_short_of_tolerance(sweep: _Sweep) -> Array:
        # At γ = 1 there is no bound, so the size of the change itself is used.
        return sweep.radius * jnp.where(jnp.isinf(rule.horizon), 1, rule.horizon) > rule.tolerance

    def unfinished(numbered: tuple[Array, _Sweep]) -> Array:
        number, sweep = numbered
        return (number == 0) | ((number < max_sweeps) & jnp.any(is_short_of_tolerance(sweep)))

    def advance(numbered: tuple[Array, _Sweep]) -> tuple[Array, _Sweep]:
        number, last = numbered
        goes_on = (number == 0) | is_short_of_tolerance(last)

        def unless_finished(new: Array, old: Array) -> Array:
            """A problem that has finished stands still, so that it does not depend on any others."""
            return jnp.where(lax.broadcast_to_rank(goes_on, new.ndim), new, old) if goes_on.ndim else new

        values = unless_finished(operator(last.values), last.values)
        low = jnp.min(values - last.values, axis=0)
        high = jnp.max(values - last.values, axis=0)
        centre = jnp.where(rule.is_centred_on_zero, 0, (low + high) / 2)
        radius = jnp.maximum(high - centre, centre - low)
        return number + 1, _Sweep(values, unless_finished(centre, last.centre), unless_finished(radius, last.radius))

    zeros = jnp.zeros_like(backups.reward[:, 0])
    _, last = lax.while_loop(unfinished, advance, (jnp.zeros((), jnp.int32), _Sweep(zeros, zeros[0], zeros[0])))
    return last


_sweep_any_batch = jax.custom_batching.custom_vmap(_sweep_to_tolerance)


@_sweep_any_batch.def_vmap
def _sweep_in_blocks(size: int, is_batched: list[Any], backups: Backups, rule: _StoppingRule) -> tuple[_Sweep, _Sweep]:
    """Under `vmap` on a CPU, problems with the same successors are swept in blocks that fit the cache.

    Within a block they are the last axis, so that reading a successor's value is one vector load for many problems.
    """
    all_batched = _Sweep._make([True] * len(_Sweep._fields))
    if jax.default_backend() != "cpu" or is_batched[0].successors or not _is_unrolled(backups):
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        return jax.vmap(_sweep_to_tolerance, axes, axis_size=size)(backups, rule), all_batched
    successors = backups.successors
    blocks = math.ceil(size / max(_LANES, _ENTRIES_IN_CACHE // successors.size // _LANES * _LANES))
    width = size if size < _LANES else _LANES * math.ceil(size / blocks / _LANES)
    # The last problem is repeated to fill the last block.
    problems = np.minimum(np.arange(blocks * width), size - 1).reshape(blocks, width)

    def sweep_block(problems: Array) -> _Sweep:
        def batch_last(array: Array, has_batch_axis: bool) -> Array:
            block = array[problems] if has_batch_axis else jnp.broadcast_to(array, (width, *array.shape))
            return jnp.moveaxis(block, 0, -1)

        block_backups, block_rule = jax.tree.map(batch_last, [backups, rule], list(is_batched))
        return _sweep_to_tolerance(dataclasses.replace(block_backups, successors=successors), block_rule)

    def batch_first(array: Array) -> Array:
        return lax.collapse(jnp.moveaxis(array, -1, 1), 0, 2)[:size]

    return jax.tree.map(batch_first, lax.map(sweep_block, problems)), all_batched


def value_iteration(mdp: MDP, tolerance: float | Array) -> Answer:
    """U(s) ← maxₐ Σ P(s′ | s, a) · (R(s, a, s′) + γ U(s′)), until U is provably within `tolerance`.

    If a sweep changes U by between `low` and `high`, the error left lies between γ / (1 − γ) times those
    (MacQueen, 1966). That proves nothing at γ = 1 and takes long near it, so there policy iteration finishes the work.
    """
    backups = choices(mdp)
    # γ / (1 − γ), with more for any steps that take no time, of which `mdp.depth` can come in a row.
    horizon = (mdp.depth + mdp.discount) / (1 - jnp.asarray(mdp.discount, backups.reward.dtype))
    # The end of an episode acts as one more state, whose value no sweep changes, so the error's bounds must be centred
    # on 0. The same holds if some steps take no time.
    is_centred_on_zero = (mdp.depth > 0) | jnp.any(mdp.terminal) | jnp.any(mdp.terminated & (mdp.probabilities > 0))
    last = _sweep_any_batch(backups, _StoppingRule(jnp.asarray(tolerance), horizon, is_centred_on_zero))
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


def faster_planner(mdp: MDP, tolerance: float | Array) -> Answer:
    """Policy iteration where a chain is small enough to solve as a dense matrix, and otherwise value iteration."""
    planner = policy_iteration if len(mdp.start) <= MAX_DENSE_STATES else value_iteration
    return planner(mdp, tolerance)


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
