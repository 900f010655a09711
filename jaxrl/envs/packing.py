"""From rows of transitions to a model of fixed width."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete

MOST_ENTRIES = 50_000_000
# Thirds typed as 0.333 and sixths as 0.167 are meant to sum to 1.
_SLACK = 2.5e-3
_ALWAYS_AFFORDABLE = 1_000_000
Place = Callable[[int], str]


def _column(values: Any) -> np.ndarray:
    array = np.atleast_1d(values)
    if array.dtype == object:
        # Such as fractions, or a column of pandas that once held text.
        is_number = all(isinstance(value, numbers.Real) for value in array.flat)
        return array.astype(float) if is_number else array
    return array


class Rows(NamedTuple):
    """Columns of equal length."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    @classmethod
    def checked(cls, *given: Any) -> "Rows":
        *columns, place = given
        try:
            rows = cls(*np.broadcast_arrays(*map(_column, columns)))
        except ValueError:
            raise InputError(f"The columns differ in length: {[np.size(column) for column in columns]}.") from None
        if not len(rows.state):
            raise InputError("There are no transitions.")
        for name, column in zip(rows._fields, rows, strict=True):
            if column.ndim != 1 or column.dtype.kind not in "biuf":
                raise InputError(f"{name} must be a column of numbers, not {column.dtype} of shape {column.shape}.")
        rules = {
            name: (np.asarray(column % 1 == 0) & (column >= 0), "a whole number from 0")
            for name, column in zip(rows._fields[:3], rows, strict=False)
        }
        rules["probability"] = (rows.probability >= 0) & (rows.probability <= 1 + _SLACK), "from 0 to 1"
        rules["reward"] = np.abs(rows.reward) <= np.finfo(np.float32).max, "a finite number"
        rules["terminated"] = np.isin(rows.terminated, [0, 1]), "true or false"
        for name, (valid, allowed) in rules.items():
            if not valid.all():
                row = int(np.argmin(valid))
                raise InputError(f"{place(row)}: {name} must be {allowed}, not {getattr(rows, name)[row]}.")
        return cls(
            *(column.astype(kind) for column, kind in zip(rows, (int, int, int, float, float, bool), strict=True))
        )

    def where(self, chosen: np.ndarray) -> "Rows":
        return Rows(*(column[chosen] for column in self))


class Starts(NamedTuple):
    """The states that episodes start in, and the running sum of their probabilities."""

    states: Any
    cumulative: Any

    @classmethod
    def of(cls, probabilities: Any) -> "Starts":
        states = np.flatnonzero(probabilities).astype(np.int32)
        return cls(states, np.cumsum(probabilities[states]))

    def sample(self, key: Array) -> Array:
        """By binary search, since there may be a million."""
        states, cumulative = jnp.asarray(self.states), jnp.asarray(self.cumulative)
        point, passed, last = jax.random.uniform(key, dtype=jnp.float32), jnp.zeros((), jnp.int32), len(states) - 1
        for bit in reversed(range(last.bit_length())):
            further = jnp.minimum(passed + 2**bit, last)
            passed = jnp.where(cumulative[further - 1] <= point, further, passed)
        return states[passed]


def pack(rows: Rows, states: Discrete, actions: Discrete, start: Any, place: Place) -> MDP:
    """The model, in NumPy arrays. Its discount is a placeholder."""
    _check_size(states.size, actions.size, 1)
    pairs = rows.state * actions.size + rows.action
    totals = np.bincount(pairs, rows.probability)[pairs]
    if (wrong := np.flatnonzero(np.abs(totals - 1) > _SLACK)).size:
        row = wrong[0]
        raise InputError(
            f"{place(row)}: the probabilities of action {actions.labels[rows.action[row]]!r} in state "
            f"{states.labels[rows.state[row]]!r} sum to {totals[row]:.6g}, not 1."
        )
    is_terminal = np.bincount(rows.state, minlength=states.size) == 0
    start = _start(start, rows.state[0], is_terminal)
    rows = rows._replace(
        probability=rows.probability / totals, terminated=rows.terminated | is_terminal[rows.next_state]
    )
    rows = rows.where(rows.probability > 0)

    width, count, depth = _best_width(np.bincount(pairs), states.size, actions.size), states.size, 0
    while True:
        rows, places = _ranked(rows, actions.size)
        if places.max() < width:
            break
        (rows, count), depth = _branched(rows, places, width, count), depth + 1
    _check_size(count, actions.size, width)

    def spread(column: np.ndarray, dtype: Any) -> np.ndarray:
        array = np.zeros((count, actions.size, width), dtype)
        array[rows.state, rows.action, places] = column
        return array

    arrays = map(spread, rows[2:], (np.int32, float, float, bool))
    model = MDP(*arrays, np.pad(start, (0, count - states.size)), 1.0)  # type: ignore[call-arg, arg-type]
    return dataclasses.replace(model, instant=model.successors >= states.size, depth=depth) if depth else model


def _check_size(states: int, actions: int, width: int) -> None:
    if states * actions * width > MOST_ENTRIES:
        raise InputError(
            f"States × actions × outcomes may be {MOST_ENTRIES:,}, not {states:,} × {actions:,} × {width:,}. "
            "If each state has its own action names, reuse the same few."
        )


def _start(given: Any, first: int, is_terminal: np.ndarray) -> np.ndarray:
    if given is None:
        return (np.arange(len(is_terminal)) == first).astype(float)
    start = np.asarray(given)
    if (
        start.dtype.kind not in "biuf"
        or start.shape != is_terminal.shape
        or not (np.all(start >= 0) and abs(start.sum() - 1) <= _SLACK)
    ):
        raise InputError(f"start_probabilities must be {len(is_terminal):,} probabilities that sum to 1.")
    if np.any(start[is_terminal] > 0):
        raise InputError("start_probabilities must be 0 for terminal states.")
    return start / start.sum(dtype=float)


def _best_width(outcomes: np.ndarray, states: int, actions: int) -> int:
    """The most outcomes of any action, unless a few very wide actions would make all rows that wide."""
    widest = int(outcomes.max())

    def entries(width: int) -> float:
        return actions * width * (states + np.sum(outcomes[outcomes > width] / (width - 1) + 1))

    if widest <= 2 or entries(widest) <= _ALWAYS_AFFORDABLE:
        return widest
    narrow = min((2**power for power in range(1, widest.bit_length())), key=entries)
    return widest if entries(widest) <= 2 * entries(narrow) else narrow


def _ranked(rows: Rows, actions: int) -> tuple[Rows, np.ndarray]:
    """The rows sorted by state and action, and each one's place among the outcomes of its action."""
    pairs = rows.state * actions + rows.action
    order = np.argsort(pairs, kind="stable")
    return rows.where(order), np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])


def _branched(rows: Rows, places: np.ndarray, width: int, count: int) -> tuple[Rows, int]:
    """Move the outcomes of each over-wide action, `width` at a time, behind new inner states numbered from `count`."""
    owners = np.cumsum(places == 0) - 1
    is_wide = np.bincount(owners)[owners] > width
    wide, leads = rows.where(is_wide), places[is_wide] % width == 0
    inner = np.cumsum(leads) - 1
    chances = np.bincount(inner, wide.probability)
    first, none = wide.where(leads), np.zeros(len(chances))
    into = first._replace(
        next_state=count + np.arange(len(chances)), probability=chances, reward=none, terminated=none > 0
    )
    onward = wide._replace(state=count + inner, action=0 * inner, probability=wide.probability / chances[inner])
    return Rows(*map(np.concatenate, zip(rows.where(~is_wide), into, onward, strict=True))), count + len(chances)
