"""The Markov chain that a policy leaves, and its exact utilities.

At discount 1 a policy may never end. Its utility is then 0 if the loop it stays in pays nothing, ±∞ if the loop
gains or loses on average, and NaN if rewards of both signs cancel, since their sum then has no limit.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.mdp import MDP
from jaxrl.core.structs import struct

MOST_DENSE = 32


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
        leak = jnp.where(mdp.available, jnp.sum(mdp.probabilities * (1 - kept), axis=-1), 1)
        return cls(mdp.successors, mdp.probabilities * kept, leak, weighted_sum(mdp.probabilities, mdp.rewards))

    def ahead(self, values: Array) -> Array:
        return weighted_sum(self.weights, take(values, self.successors))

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


def weighted_sum(weights: Array, values: Array) -> Array:
    """Σ weight · value on the last axis, in which a weight of 0 silences even an infinite value."""
    return jnp.sum(jnp.where(weights > 0, weights * values, 0), axis=-1)


def endless_value(total: Array, magnitude: Array) -> Array:
    """The utility inside a closed loop, from the expected Σ r and Σ |r| of one round of it."""
    cancels = abs(total) <= np.finfo(total.dtype).eps ** 0.75 * magnitude
    xp = total.__array_namespace__()
    return xp.where(magnitude == 0, 0, xp.where(cancels, np.nan, xp.where(total > 0, np.inf, -np.inf)))


def utilities(chain: Backups) -> Array:
    """The solution of U = r + W U, [state]: by elimination on the device if small, else by sparse LU on the host."""
    if len(chain.reward) <= MOST_DENSE:
        return _eliminate(chain)
    from jaxrl.planning.sparse import utilities_on_host

    return utilities_on_host(chain, endless_value)


def _eliminate(chain: Backups) -> Array:
    """Remove the states one by one, rerouting the paths through each (Grassmann, Taksar and Heyman, 1985).

    Each pivot is a sum of weights and never a difference, so a policy that takes 10¹² steps to end loses no
    accuracy, and a closed loop shows as a pivot of exactly 0.
    """
    count = len(chain.reward)
    states = jnp.arange(count)
    dense = jnp.sum(jnp.where(chain.successors[..., None] == states[None, None], chain.weights[..., None], 0), axis=1)
    rows = jnp.column_stack([dense, chain.leak, chain.reward, jnp.abs(chain.reward)])
    columns = jnp.arange(count + 3)

    def remove(state: Array, rows: Array) -> Array:
        row = jnp.where(columns == state, 0, rows[state])
        pivot = jnp.sum(row[: count + 1])
        forever = endless_value(row[-2], row[-1])
        closed = jnp.concatenate([jnp.zeros(count), jnp.stack([1, forever, jnp.abs(forever)])])
        row = jnp.where(pivot == 0, closed, row / pivot)[None]
        through = rows[:, state, None]
        rerouted = jnp.where(columns[None] == state, 0, rows) + jnp.where(through > 0, through * row, 0)
        return jnp.where(states[:, None] == state, row, rerouted)

    return lax.fori_loop(0, count, remove, rows)[:, -2]


def reachable(chain: Backups, start: Array) -> Array:
    """The states with a path of positive weight from `start`, both [state]."""
    successors, weights = (each.reshape(len(start), -1) for each in (chain.successors, chain.weights))

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, seen = state
        return seen, seen.at[successors].max(seen[:, None] & (weights > 0))

    return lax.while_loop(lambda state: jnp.any(state[0] != state[1]), spread, (jnp.zeros_like(start), start))[1]


def total_within(chain: Backups, start: Array, steps: Array | int) -> Array:
    """The expected sum of the first `steps` rewards, from the distribution `start`."""

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        taken, _, surviving = state
        return (taken < steps) & (jnp.sum(start * surviving) * steps > 1e-9)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        taken, totals, surviving = state
        return taken + 1, chain(totals), chain.ahead(surviving)

    first = jnp.zeros((), jnp.int32), jnp.zeros_like(chain.reward), jnp.ones_like(chain.reward)
    return jnp.sum(start * lax.while_loop(unfinished, advance, first)[1])
