"""The Markov chain that a policy leaves, and its exact utilities.

At discount 1 a policy may never end. Its utility is then 0 if the loop it stays in pays nothing, ±∞ if the loop
gains or loses on average, and NaN if rewards of both signs cancel, since their sum then has no limit.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.arrays import last_sum, weighted_sum
from jaxrl.core.mdp import MDP
from jaxrl.core.structs import struct

MOST_DENSE = 32
MOST_UNROLLED = 32


@struct
class Backups:
    """U ↦ reward + Σ weight · U(successor), for each state or for each state and action.

    Attributes:
        successors: [..., outcome].
        weights: probability times discount, 0 where the episode ends, [..., outcome].
        leak: 1 − Σ weights, summed from its parts so that a small one is exact, [...].
        reward: the expected reward, [...].
    """

    successors: Array
    weights: Array
    leak: Array
    reward: Array

    @classmethod
    def of(cls, mdp: MDP, discount: Array | float | None = None) -> "Backups":
        kept = mdp.kept(mdp.discount if discount is None else discount)
        leak = jnp.where(mdp.available, last_sum(mdp.probabilities * (1 - kept)), 1)
        return cls(mdp.successors, mdp.probabilities * kept, leak, weighted_sum(mdp.probabilities, mdp.rewards))

    def ahead(self, values: Array) -> Array:
        return weighted_sum(self.weights, take(values, self.successors))

    def finite_ahead(self) -> Callable[[Array], Array]:
        """`ahead` for finite values, made once to be called in a loop."""
        if self.weights.shape[-1] > MOST_UNROLLED:
            return self.ahead
        # With an array for each outcome, a call is one vectorised pass with no inner loop.
        outcomes = list(zip(jnp.unstack(self.weights, axis=-1), jnp.unstack(self.successors, axis=-1), strict=True))
        return lambda values: functools.reduce(jnp.add, (weight * take(values, at) for weight, at in outcomes))

    def __call__(self, values: Array) -> Array:
        return self.reward + self.ahead(values)

    def following(self, policy: Array) -> "Backups":
        """The chain of a policy given as actions, [state], or as probabilities, [state, action]."""
        inner = len(self.reward) - len(policy)
        if policy.ndim == 1:
            policy = jnp.pad(policy, (0, inner))
            return jax.tree.map(lambda array: array[jnp.arange(len(policy)), policy], self)
        policy = jnp.concatenate([policy, jnp.tile(jnp.eye(1, policy.shape[1]), (inner, 1))])
        policy = policy / jnp.sum(policy, axis=1, keepdims=True)
        successors, weights = (
            each.reshape(len(policy), -1) for each in (self.successors, policy[..., None] * self.weights)
        )
        return Backups(successors, weights, weighted_sum(policy, self.leak), weighted_sum(policy, self.reward))


def take(values: Array, states: Array) -> Array:
    return values.at[states].get(mode="promise_in_bounds", wrap_negative_indices=False)


def endless_value(total: Array, magnitude: Array) -> Array:
    """The utility inside a closed loop, from the expected Σ r and Σ |r| of one round of it."""
    cancels = abs(total) <= np.finfo(total.dtype).eps ** 0.75 * magnitude
    xp = total.__array_namespace__()
    return xp.where(magnitude == 0, 0, xp.where(cancels, np.nan, xp.where(total > 0, np.inf, -np.inf)))


def utilities(chain: Backups) -> Array:
    """The solution of U = r + W U, [state]: by elimination on the device if small, else by sparse LU on the host."""
    if len(chain.reward) <= MOST_DENSE:
        return _eliminate(chain.successors, chain.weights, chain.leak, chain.reward)
    from jaxrl.planning.sparse import utilities_on_host

    return utilities_on_host(chain, endless_value)


def _batch_last(function: Callable[..., Array]) -> Any:
    """Under `vmap`, give `function` the batch as a last axis. Small matrices are too short for vector instructions."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        full = (
            array if flag else jnp.broadcast_to(array, (size, *array.shape))
            for array, flag in zip(arrays, batched, strict=True)
        )
        return jnp.moveaxis(wrapped(*(jnp.moveaxis(array, 0, -1) for array in full)), -1, 0), True

    return wrapped


def _dense(successors: Array, weights: Array) -> Array:
    """W, [state, successor, ...]."""
    states = lax.broadcasted_iota(successors.dtype, (len(weights), len(weights), *weights.shape[2:]), 1)
    pairs = zip(jnp.unstack(successors, axis=1), jnp.unstack(weights, axis=1), strict=True)
    return functools.reduce(jnp.add, (jnp.where(to[:, None] == states, weight[:, None], 0) for to, weight in pairs))


@_batch_last
def _eliminate(successors: Array, weights: Array, leak: Array, reward: Array) -> Array:
    """Remove the states one by one, rerouting the paths through each (Grassmann, Taksar and Heyman, 1985).

    Each pivot is a sum of weights and never a difference, so a policy that takes 10¹² steps to end loses no
    accuracy, and a closed loop shows as a pivot of exactly 0.
    """
    count = len(reward)
    rows = jnp.concatenate([_dense(successors, weights), jnp.stack([leak, reward, jnp.abs(reward)], axis=1)], axis=1)
    row_numbers, columns = (lax.broadcasted_iota(jnp.int32, rows.shape, axis) for axis in (0, 1))

    def exits_of(state: Array | int, rows: Array) -> Array:
        """Where the paths from a state lead once they leave it for good."""
        row = jnp.where(columns[0] == state, 0, rows[state])
        pivot, forever = functools.reduce(jnp.add, row[: count + 1])[None], endless_value(row[-2], row[-1])[None]
        closed = jnp.where(
            columns[0] <= count, columns[0] == count, jnp.where(columns[0] == count + 1, forever, abs(forever))
        )
        return jnp.where(pivot == 0, closed, row / pivot)

    def remove(state: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, row, through = carry[0], carry[1][None], carry[0][:, state, None]
        rerouted = jnp.where(columns == state, 0, rows) + jnp.where(through > 0, through * row, 0)
        rows = jnp.where(row_numbers == state, row, rerouted)
        # The row is carried into the next round, or XLA would work it out again for every entry that uses it.
        return rows, exits_of(state + 1, rows)

    return lax.fori_loop(0, count, remove, (rows, exits_of(0, rows)))[0][:, -2]


@_batch_last
def _visits(successors: Array, weights: Array, start: Array) -> Array:
    """Gauss–Jordan elimination of (I − Wᵀ) d = start, which needs no pivoting."""
    rows = jnp.concatenate([-_dense(successors, weights).swapaxes(0, 1), start[:, None]], axis=1)
    row_numbers, columns = (lax.broadcasted_iota(jnp.int32, rows.shape, axis) for axis in (0, 1))

    def clear(state: Array, rows: Array) -> Array:
        row = (rows[state] / rows[state, state][None])[None]
        return jnp.where(row_numbers == state, row, rows - rows[:, state, None] * row)

    return lax.fori_loop(0, len(start), clear, rows + (row_numbers == columns))[:, -1]


def reachable(chain: Backups, start: Array) -> Array:
    """The states with a path of positive weight from `start`, both [state]."""
    successors, weights = (each.reshape(len(start), -1) for each in (chain.successors, chain.weights))

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, seen = state
        return seen, seen.at[successors].max(seen[:, None] & (weights > 0))

    return lax.while_loop(lambda state: jnp.any(state[0] != state[1]), spread, (jnp.zeros_like(start), start))[1]


def occupancy(chain: Backups, start: Array) -> Array:
    """The discounted visits to each state, d = start + Wᵀ d, counting from t = 0. The chain must leak."""
    if len(start) <= MOST_DENSE:
        return _visits(chain.successors, chain.weights, start)

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        present, total = state
        later = (
            jnp.zeros_like(present).at[chain.successors].add(present[:, None] * chain.weights, mode="promise_in_bounds")
        )
        return later, total + present

    return lax.while_loop(lambda state: state[0].sum() > 1e-5, advance, (start, jnp.zeros_like(start)))[1]
