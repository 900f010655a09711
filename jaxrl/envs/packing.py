"""From rows of transitions to a model of fixed width.

A model's arrays are [state, action, outcome], and its width is the length of the last axis. An action with more
outcomes than that becomes a tree: it leads to added inner states, which take no time and lead on to the outcomes.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete

MAX_ENTRIES = 50_000_000
# Thirds typed as 0.333 and sixths as 0.167 are meant to sum to 1.
_SUM_TOLERANCE = 2.5e-3
# A model of up to this size is not worth narrowing.
_SMALL_MODEL_ENTRIES = 1_000_000
_FEW_STARTS = 8
# The dtype kinds of booleans, integers and floats.
_NUMERIC_KINDS = "biuf"
# How an error names a row, given its index.
Place = Callable[[int], str]


def _as_column(values: Any) -> np.ndarray:
    array = np.atleast_1d(values)
    if array.dtype == object:
        # Such as fractions, or a column of pandas that once held text.
        is_number = all(isinstance(value, numbers.Real) for value in array.flat)
        return array.astype(float) if is_number else array
    return array


class Rows(NamedTuple):
    """Transitions, as columns of equal length. Each row is one outcome of an action in a state."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    @classmethod
    def checked(
        cls, state: Any, action: Any, next_state: Any, probability: Any, reward: Any, terminated: Any, place: Place
    ) -> "Rows":
        """From the user's columns, any of which may be one value for all the rows."""
        columns = state, action, next_state, probability, reward, terminated
        try:
            rows = cls(*np.broadcast_arrays(*map(_as_column, columns)))
        except ValueError:
            raise InputError(f"The columns differ in length: {[np.size(column) for column in columns]}.") from None
        if not len(rows.state):
            raise InputError("There are no transitions.")
        for name, column in zip(rows._fields, rows, strict=True):
            if column.ndim != 1 or column.dtype.kind not in _NUMERIC_KINDS:
                raise InputError(f"{name} must be a column of numbers, not {column.dtype} of shape {column.shape}.")
        _check_values(rows, place)
        dtypes = int, int, int, float, float, bool
        return cls(*(column.astype(dtype) for column, dtype in zip(rows, dtypes, strict=True)))

    def select(self, index: np.ndarray) -> "Rows":
        """The rows at a mask, or at an array of indices."""
        return Rows(*(column[index] for column in self))


def _check_values(rows: Rows, place: Place) -> None:
    columns = rows._asdict()

    def require(name: str, valid: np.ndarray, allowed: str) -> None:
        if not valid.all():
            row = int(np.argmin(valid))
            raise InputError(f"{place(row)}: {name} must be {allowed}, not {columns[name][row]}.")

    for name in "state", "action", "next_state":
        require(name, (columns[name] % 1 == 0) & (columns[name] >= 0), "a whole number from 0")
    require("probability", (rows.probability >= 0) & (rows.probability <= 1 + _SUM_TOLERANCE), "from 0 to 1")
    require("reward", np.abs(rows.reward) <= np.finfo(np.float32).max, "a finite number")
    require("terminated", np.isin(rows.terminated, [0, 1]), "true or false")


class Starts(NamedTuple):
    """The states that episodes start in, and the running sum of their probabilities."""

    states: np.ndarray | Array
    cumulative: np.ndarray | Array

    @classmethod
    def of(cls, probabilities: Any) -> "Starts":
        states = np.flatnonzero(probabilities).astype(np.int32)
        return cls(states, np.cumsum(probabilities[states]))

    def sample(self, key: Array) -> Array:
        """The first state whose running sum exceeds a uniform draw."""
        states = jnp.asarray(self.states)
        draw = jax.random.uniform(key, dtype=jnp.float32)
        if len(states) <= _FEW_STARTS:
            return states[self._bisect(draw)]
        # Starts are usually equally likely, and then the draw says where to look.
        guess = jnp.clip((draw * len(states)).astype(jnp.int32), 1, len(states) - 1)
        below, above = lax.dynamic_slice(jnp.asarray(self.cumulative), [guess - 1], [2], allow_negative_indices=False)
        return states[lax.cond((below <= draw) & (draw < above), lambda _: guess, self._bisect, draw)]

    def _bisect(self, draw: Array) -> Array:
        cumulative = jnp.asarray(self.cumulative)
        index = jnp.zeros((), jnp.int32)
        last_index = len(cumulative) - 1
        for bit in reversed(range(last_index.bit_length())):
            candidate = jnp.minimum(index + 2**bit, last_index)
            index = jnp.where(cumulative[candidate - 1] <= draw, candidate, index)
        return index


def pack(rows: Rows, states: Discrete, actions: Discrete, start: Any, place: Place) -> MDP:
    """The model, in NumPy arrays. Its discount is a placeholder.

    `start` is the probability of starting in each state, or None to start in the first row's.
    """
    _check_size(states.size, actions.size, 1)
    state_actions = rows.state * actions.size + rows.action
    totals = np.bincount(state_actions, rows.probability)[state_actions]
    if (wrong_rows := np.flatnonzero(np.abs(totals - 1) > _SUM_TOLERANCE)).size:
        row = wrong_rows[0]
        raise InputError(
            f"{place(row)}: the probabilities of action {actions.labels[rows.action[row]]!r} in state "
            f"{states.labels[rows.state[row]]!r} sum to {totals[row]:.6g}, not 1."
        )
    is_terminal = np.bincount(rows.state, minlength=states.size) == 0
    start = _start_probabilities(start, rows.state[0], is_terminal)
    rows = rows._replace(
        probability=rows.probability / totals, terminated=rows.terminated | is_terminal[rows.next_state]
    )
    rows = rows.select(rows.probability > 0)

    width = _best_width(np.bincount(state_actions), states.size, actions.size)
    state_count = states.size  # It grows to include the inner states.
    depth = 0
    rows, outcome_indices = _sort_and_number_outcomes(rows, actions.size)
    while outcome_indices.max() >= width:
        rows, state_count = _split_wide_actions(rows, outcome_indices, width, state_count)
        rows, outcome_indices = _sort_and_number_outcomes(rows, actions.size)
        depth += 1
    _check_size(state_count, actions.size, width)

    def scatter(column: np.ndarray, dtype: type) -> Any:
        array: np.ndarray = np.zeros((state_count, actions.size, width), dtype)
        array[rows.state, rows.action, outcome_indices] = column
        return array

    model = MDP(
        successors=scatter(rows.next_state, np.int32),
        probabilities=scatter(rows.probability, float),
        rewards=scatter(rows.reward, float),
        terminated=scatter(rows.terminated, bool),
        start=np.pad(start, (0, state_count - states.size)),  # type: ignore[arg-type]
        discount=1.0,
    )
    if depth == 0:
        return model
    leads_to_inner_state = model.successors >= states.size
    return dataclasses.replace(model, instant=leads_to_inner_state, depth=depth)


def _check_size(states: int, actions: int, width: int) -> None:
    if states * actions * width > MAX_ENTRIES:
        raise InputError(
            f"States × actions × outcomes may be {MAX_ENTRIES:,}, not {states:,} × {actions:,} × {width:,}. "
            "If each state has its own action names, reuse the same few."
        )


def _start_probabilities(requested: Any, default_state: int, is_terminal: np.ndarray) -> np.ndarray:
    if requested is None:
        return (np.arange(len(is_terminal)) == default_state).astype(float)
    start = np.asarray(requested)
    has_number_for_each_state = start.dtype.kind in _NUMERIC_KINDS and start.shape == is_terminal.shape
    if not (has_number_for_each_state and np.all(start >= 0) and abs(start.sum() - 1) <= _SUM_TOLERANCE):
        raise InputError(f"start_probabilities must be {len(is_terminal):,} probabilities that sum to 1.")
    if np.any(start[is_terminal] > 0):
        raise InputError("start_probabilities must be 0 for terminal states.")
    return start / start.sum(dtype=float)


def _best_width(outcome_counts: np.ndarray, states: int, actions: int) -> int:
    """The most outcomes of any action, unless a narrower model with inner states would be under half the size."""
    widest = int(outcome_counts.max())

    def entries(width: int) -> float:
        # A tree with n leaves and `width` branches at each node has about n / (width − 1) inner nodes.
        inner_states = np.sum(outcome_counts[outcome_counts > width] / (width - 1) + 1)
        return actions * width * (states + inner_states)

    if widest <= 2 or entries(widest) <= _SMALL_MODEL_ENTRIES:
        return widest
    narrow = min((2**power for power in range(1, widest.bit_length())), key=entries)
    return widest if entries(widest) <= 2 * entries(narrow) else narrow


def _sort_and_number_outcomes(rows: Rows, actions: int) -> tuple[Rows, np.ndarray]:
    """The rows sorted by state and action, and each one's index among the outcomes of its action."""
    state_actions = rows.state * actions + rows.action
    order = np.argsort(state_actions, kind="stable")
    first_row_of_action = np.searchsorted(state_actions[order], state_actions[order])
    return rows.select(order), np.arange(len(order)) - first_row_of_action


def _split_wide_actions(rows: Rows, outcome_indices: np.ndarray, width: int, state_count: int) -> tuple[Rows, int]:
    """Add one level of inner states, and give the new rows and the new number of states.

    An action with more than `width` outcomes has them put in groups of `width`. It now leads to an inner state for
    each group, whose action 0 leads to that group's outcomes.
    """
    action_of_row = np.cumsum(outcome_indices == 0) - 1
    is_wide = np.bincount(action_of_row)[action_of_row] > width
    wide_rows = rows.select(is_wide)
    starts_group = outcome_indices[is_wide] % width == 0
    group_of_row = np.cumsum(starts_group) - 1
    group_probabilities = np.bincount(group_of_row, wide_rows.probability)
    group_count = len(group_probabilities)
    into_inner_states = wide_rows.select(starts_group)._replace(
        next_state=state_count + np.arange(group_count),
        probability=group_probabilities,
        reward=np.zeros(group_count),
        terminated=np.zeros(group_count, bool),
    )
    out_of_inner_states = wide_rows._replace(
        state=state_count + group_of_row,
        action=np.zeros_like(group_of_row),
        probability=wide_rows.probability / group_probabilities[group_of_row],
    )
    columns = zip(rows.select(~is_wide), into_inner_states, out_of_inner_states, strict=True)
    return Rows(*map(np.concatenate, columns)), state_count + group_count
