"""The Markov chain that a policy induces in an MDP, and its exact utilities.

At discount 1 a policy may never end. Its utility is then 0 if the loop it stays in pays nothing, ±∞ if the loop
gains or loses on average, and NaN if rewards of both signs cancel, since their sum then has no limit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.arrays import sum_over_last_axis, weighted_sum
from jaxrl.core.mdp import MDP
from jaxrl.core.resources import scipy_import_lock
from jaxrl.core.structs import struct

# A chain of up to this many states is solved as a dense matrix, on the device.
MAX_DENSE_STATES = 32
# A sum or a maximum of up to this many terms is written out term by term.
MAX_UNROLLED_TERMS = 32
# `occupancy` stops counting once less discounted probability than this remains.
_NEGLIGIBLE_MASS = 1e-5


@struct
class Backups:
    """Bellman backups, U ↦ reward + Σ weight · U(successor), for each state or for each state and action.

    Attributes:
        successors: [..., outcome].
        weights: probability times discount, 0 where the episode ends, [..., outcome].
        leak: 1 − Σ weights, the weight lost to discounting and to the episode's end, [...]. It is summed from its
            parts and not found by subtraction, so that a small one is exact.
        reward: the expected reward, [...].
    """

    successors: Array
    weights: Array
    leak: Array
    reward: Array

    @classmethod
    def of(cls, mdp: MDP, discount: Array | float | None = None) -> "Backups":
        """The backups of each state and action, under the MDP's own discount unless another is given."""
        discounts = mdp.successor_weights(mdp.discount if discount is None else discount)
        leak = jnp.where(mdp.available, sum_over_last_axis(mdp.probabilities * (1 - discounts)), 1)
        return cls(mdp.successors, mdp.probabilities * discounts, leak, weighted_sum(mdp.probabilities, mdp.rewards))

    def discounted_next(self, values: Array) -> Array:
        """Σ weight · U(successor), [...], from U, [state]."""
        return weighted_sum(self.weights, values_at(values, self.successors))

    def unrolled_discounted_next(self) -> Callable[[Array], Array]:
        """A faster `discounted_next` of a chain, for finite values only. Make it once, outside the loop that calls it.

        With few enough outcomes to unroll, the weights and the values may have a last axis over problems.
        """
        if self.weights.shape[1] > MAX_UNROLLED_TERMS:
            return self.discounted_next
        # With an array for each outcome, a call is one vectorised pass with no inner loop.
        outcomes = list(zip(jnp.unstack(self.weights, axis=1), jnp.unstack(self.successors, axis=1), strict=True))

        def discounted_next(values: Array) -> Array:
            terms = (weights * values_at(values, successors) for weights, successors in outcomes)
            return functools.reduce(jnp.add, terms)

        return discounted_next

    def __call__(self, values: Array) -> Array:
        return self.reward + self.discounted_next(values)

    def under_policy(self, policy: Array) -> "Backups":
        """The chain of a policy given as actions, [state], or as probabilities, [state, action]."""
        # The policy covers only the states that an agent sees. Any inner states come after those, and take action 0.
        states = len(self.reward)
        inner_states = states - len(policy)
        if policy.ndim == 1:
            actions = jnp.pad(policy, (0, inner_states))
            return jax.tree.map(lambda array: array[jnp.arange(states), actions], self)
        always_first_action = jnp.eye(1, policy.shape[1])
        policy = jnp.concatenate([policy, jnp.tile(always_first_action, (inner_states, 1))])
        policy = policy / jnp.sum(policy, axis=1, keepdims=True)
        # Each outcome of each action becomes an outcome of the state.
        weights = policy[..., None] * self.weights
        return Backups(
            successors=self.successors.reshape(states, -1),
            weights=weights.reshape(states, -1),
            leak=weighted_sum(policy, self.leak),
            reward=weighted_sum(policy, self.reward),
        )


def values_at(values: Array, states: Array) -> Array:
    """values[states], without the checks on the indices."""
    return values.at[states].get(mode="promise_in_bounds", wrap_negative_indices=False)


def closed_loop_utility(total: Array, magnitude: Array) -> Array:
    """The utility inside a loop that is never left, from the expected Σ r and Σ |r| of one round of it.

    It takes JAX or NumPy arrays, and gives the same kind.
    """
    cancels = abs(total) <= np.finfo(total.dtype).eps ** 0.75 * magnitude
    xp = total.__array_namespace__()
    pays_nothing = magnitude == 0
    infinity = xp.where(total > 0, np.inf, -np.inf)
    return xp.where(pays_nothing, 0, xp.where(cancels, np.nan, infinity))


def utilities(chain: Backups) -> Array:
    """The solution of U = r + W U, [state]: by elimination on the device if small, else by sparse LU on the host."""
    if len(chain.reward) <= MAX_DENSE_STATES:
        return _dense_utilities(chain.successors, chain.weights, chain.leak, chain.reward)
    with scipy_import_lock:
        from jaxrl.planning.sparse import utilities_on_host

    return utilities_on_host(chain.successors, chain.weights, chain.leak, chain.reward, closed_loop_utility)


def _batch_last(function: Callable[..., Array]) -> Any:
    """Under `vmap`, give `function` the batch as a last axis. Small matrices are too short for vector instructions."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, is_batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        arguments = []
        for array, has_batch_axis in zip(arrays, is_batched, strict=True):
            if not has_batch_axis:
                array = jnp.broadcast_to(array, (size, *array.shape))
            arguments.append(jnp.moveaxis(array, 0, -1))
        return jnp.moveaxis(wrapped(*arguments), -1, 0), True

    return wrapped


def _positions(shape: tuple[int, ...], axis: int) -> np.ndarray:
    """The index along one axis, to broadcast against `shape`. As a constant, it leaves XLA nothing to compile."""
    return np.arange(shape[axis], dtype=np.int32).reshape([-1 if each == axis else 1 for each in range(len(shape))])


def _dense_matrix(successors: Array, weights: Array, *more_columns: Array) -> Array:
    """[W | more columns], [state, column, ...], from arrays of [state, outcome, ...] and of [state, ...]."""
    states = len(weights)
    columns = _positions((states, states, *weights.shape[2:]), 1)
    outcomes = zip(jnp.unstack(successors, axis=1), jnp.unstack(weights, axis=1), strict=True)
    terms = (jnp.where(successor[:, None] == columns, weight[:, None], 0) for successor, weight in outcomes)
    return jnp.concatenate([functools.reduce(jnp.add, terms), *(column[:, None] for column in more_columns)], axis=1)


def _slice_at(matrix: Array, state: Array, axis: int) -> Array:
    """A row or a column, with its axis kept. A state that is out of range gives the nearest."""
    return lax.dynamic_index_in_dim(matrix, state, axis, allow_negative_indices=False)


class _Elimination(NamedTuple):
    matrix: Array  # [state, column, ...]
    pivot_row: Array  # that of the next state to eliminate, [column, ...]


@_batch_last
def _dense_utilities(successors: Array, weights: Array, leak: Array, reward: Array) -> Array:
    """Eliminate the states one by one, rerouting the paths through each (Grassmann, Taksar and Heyman, 1985).

    The matrix has a row for each state, and the columns [W | leak | r | abs(r)]. Once every state is eliminated, the
    column of rewards holds the utilities.

    Each pivot is a sum of weights and never a difference, so a policy that takes 10¹² steps to end loses no
    accuracy, and a closed loop shows as a pivot of exactly 0.
    """
    states = len(reward)
    leak_column = states
    reward_column = states + 1
    magnitude_column = states + 2
    matrix = _dense_matrix(successors, weights, leak, reward, jnp.abs(reward))
    rows = _positions(matrix.shape, 0)
    columns = _positions(matrix.shape, 1)

    def pivot_row_of(state: Array, matrix: Array) -> Array:
        """The state's row without its self-loop: where its paths lead once they leave it, and what they earn first."""
        row = jnp.where(columns[0] == state, 0, _slice_at(matrix, state, axis=0)[0])
        pivot = functools.reduce(jnp.add, row[: leak_column + 1])[None]
        loop_utility = closed_loop_utility(row[reward_column], row[magnitude_column])[None]
        # A state that is never left is treated as one that ends at once and pays the loop's utility.
        closed_loop_row = jnp.where(
            columns[0] <= leak_column,
            columns[0] == leak_column,
            jnp.where(columns[0] == reward_column, loop_utility, abs(loop_utility)),
        )
        return jnp.where(pivot == 0, closed_loop_row, row / pivot)

    def eliminate(state: Array, last: _Elimination) -> _Elimination:
        pivot_row = last.pivot_row[None]
        weights_into_state = _slice_at(last.matrix, state, axis=1)
        direct_paths = jnp.where(columns == state, 0, last.matrix)
        # The `where` keeps 0 · ∞ out of the rows that never reach the state.
        matrix = direct_paths + jnp.where(weights_into_state > 0, weights_into_state * pivot_row, 0)
        matrix = jnp.where(rows == state, pivot_row, matrix)
        # The pivot row is carried into the next round, or XLA would work it out again for every entry that uses it.
        return _Elimination(matrix, pivot_row_of(state + 1, matrix))

    # Round −1 only finds the first pivot row. Finding it before the loop would compile that code twice.
    last = lax.fori_loop(np.int32(-1), np.int32(states), eliminate, _Elimination(matrix, jnp.zeros_like(matrix[0])))
    return last.matrix[:, reward_column]


@_batch_last
def dense_returns(successors: Array, weights: Array, leak: Array, reward: Array, steps: Array) -> Array:
    """Σ Wᵗ r over t < `steps`, [state], by repeated squaring.

    After k rounds the columns [W | leak | r] describe 2ᵏ steps taken as one. A last column holds the sum so far, to
    which such a stride is added for each binary digit of `steps` that is 1.
    """
    states = len(reward)
    leak_column = states
    reward_column = states + 1
    total_column = states + 2
    matrix = _dense_matrix(successors, weights, leak, reward, jnp.zeros_like(reward))
    columns = _positions(matrix.shape, 1)

    def double(last: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, digits = last
        onward = functools.reduce(jnp.add, (matrix[:, state, None] * matrix[None, state] for state in range(states)))
        # A row's weights and leak sum to 1. Any error in that would double with each round, so it is divided out.
        mass = functools.reduce(jnp.add, (matrix[:, column, None] for column in range(leak_column + 1)))
        doubled = (onward + jnp.where(columns >= leak_column, matrix, 0)) / mass
        total = jnp.where(digits[None, None] & 1, matrix[:, reward_column, None] + onward, matrix)
        return jnp.where(columns == total_column, total, doubled), digits >> 1

    matrix, _ = lax.while_loop(lambda last: jnp.any(last[1] > 0), double, (matrix, steps))
    return matrix[:, total_column]


@_batch_last
def _dense_occupancy(successors: Array, weights: Array, start: Array) -> Array:
    """Gauss–Jordan elimination of (I − Wᵀ) d = start, which needs no pivoting."""
    matrix = jnp.concatenate([-_dense_matrix(successors, weights).swapaxes(0, 1), start[:, None]], axis=1)
    rows = _positions(matrix.shape, 0)
    columns = _positions(matrix.shape, 1)
    identity = rows == columns

    def eliminate(state: Array, matrix: Array) -> Array:
        pivot_row = (matrix[state] / matrix[state, state][None])[None]
        return jnp.where(rows == state, pivot_row, matrix - matrix[:, state, None] * pivot_row)

    return lax.fori_loop(0, len(start), eliminate, matrix + identity)[:, -1]


class _Reached(NamedTuple):
    """The states reached before and after the latest step, each [state]."""

    before: Array
    after: Array


def reachable(chain: Backups, start: Array) -> Array:
    """The states with a path of positive weight from `start`. Both are flags, [state]."""
    successors = chain.successors.reshape(len(start), -1)
    weights = chain.weights.reshape(len(start), -1)

    def is_growing(reached: _Reached) -> Array:
        return jnp.any(reached.before != reached.after)

    def add_successors(reached: _Reached) -> _Reached:
        so_far = reached.after
        return _Reached(so_far, so_far.at[successors].max(so_far[:, None] & (weights > 0)))

    return lax.while_loop(is_growing, add_successors, _Reached(jnp.zeros_like(start), start)).after


class _Visits(NamedTuple):
    current: Array  # the discounted probability of being in each state at this time step, [state]
    total: Array  # its sum over all earlier time steps, [state]


def occupancy(chain: Backups, start: Array) -> Array:
    """The discounted visits to each state, d = start + Wᵀ d, counting from t = 0.

    The sum must converge: the chain must be discounted, or sure to end. A large chain is solved by sparse LU where that
    pays, and otherwise followed step by step.
    """
    if len(start) <= MAX_DENSE_STATES:
        return _dense_occupancy(chain.successors, chain.weights, start)
    with scipy_import_lock:
        from jaxrl.planning.sparse import occupancy_on_cpu

    solved = occupancy_on_cpu(chain.successors, chain.weights, chain.leak, start)
    is_solved = jnp.all(jnp.isfinite(solved))

    def unfinished(visits: _Visits) -> Array:
        return visits.current.sum() > _NEGLIGIBLE_MASS

    def advance(visits: _Visits) -> _Visits:
        zeros = jnp.zeros_like(visits.current)
        flows = visits.current[:, None] * chain.weights
        arrivals = zeros.at[chain.successors].add(flows, mode="promise_in_bounds")
        return _Visits(arrivals, visits.total + visits.current)

    first = _Visits(current=jnp.where(is_solved, 0, start), total=jnp.where(is_solved, solved, 0))
    return lax.while_loop(unfinished, advance, first).total
