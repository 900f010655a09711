"""Connect Four, on bitboards."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.display import Picture
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.games import bits
from jaxrl.interface.game import Game

_ROWS = 6
_COLUMNS = 7
# A spare bit on top of each column keeps a line from running on into the next.
_COLUMN_BITS = _ROWS + 1
_LEFT_COLUMNS = 4
_LEFT_BITS = _LEFT_COLUMNS * _COLUMN_BITS
# From a cell to its neighbour above, below to the right, to the right, and above to the right.
_DIRECTIONS = 1, _COLUMN_BITS - 1, _COLUMN_BITS, _COLUMN_BITS + 1
# The bit of each cell in one word, [row from the top, column].
_PLACES = np.arange(_ROWS)[::-1, None] + _COLUMN_BITS * np.arange(_LEFT_COLUMNS)[None]


class Discs(NamedTuple):
    """A set of cells: 49 bits, column by column from the bottom left. Two words hold them, since JAX's have 32 bits."""

    left: Array
    right: Array

    def union(self, other: "Discs") -> "Discs":
        return Discs(self.left | other.left, self.right | other.right)

    def with_neighbour_at(self, distance: int) -> "Discs":
        """Those that have another so many bits higher."""
        left = (self.left >> distance) | (self.right << (_LEFT_BITS - distance))
        return Discs(self.left & left, self.right & (self.right >> distance))

    @property
    def has_four_in_line(self) -> Array:
        found = jnp.uint32(0)
        for direction in _DIRECTIONS:
            fours = self.with_neighbour_at(direction).with_neighbour_at(2 * direction)
            found |= fours.left | fours.right
        return found != 0

    @property
    def size(self) -> Array:
        return bits.count(self.left) + bits.count(self.right)

    def flags(self, rows: slice = slice(None)) -> Array:
        """[row from the top, column]"""
        left = bits.as_flags(self.left, _PLACES[rows])
        right = bits.as_flags(self.right, _PLACES[rows, : _COLUMNS - _LEFT_COLUMNS])
        return jnp.concatenate([left, right], axis=1)


class State(NamedTuple):
    own: Discs  # those of the player to move
    other: Discs

    @property
    def filled(self) -> Discs:
        return self.own.union(self.other)

    def _repr_html_(self) -> str:
        return ConnectFour().picture(self)._repr_html_()


@struct
class ConnectFour(Game):
    """Discs drop into 7 columns of 6, and four in a line win.

    An observation is [row from the top, column, own or other].
    """

    discount: float = fields.discount(1.0)

    time_limit = _ROWS * _COLUMNS
    observation_space = Box(0, 1, shape=(_ROWS, _COLUMNS, 2), dtype=bool)
    action_space = Discrete(_COLUMNS, tuple("1234567"))
    return_bounds = -1, 1
    hides_information = False
    is_too_large_to_solve = True
    opening_moves = 4

    def reset(self, key: Array) -> State:
        empty = Discs(jnp.uint32(0), jnp.uint32(0))
        return State(empty, empty)

    def player(self, state: State) -> Array:
        return state.filled.size & 1

    def legal(self, state: State) -> Array:
        return ~state.filled.flags(slice(1))[0]

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        is_left = action < _LEFT_COLUMNS
        bottom = bits.bit(_COLUMN_BITS * (jnp.asarray(action) & (_LEFT_COLUMNS - 1)))
        filled = jnp.where(is_left, state.filled.left, state.filled.right)
        # The carry of this sum runs up the column to its first empty cell.
        disc = (filled + bottom) & ~filled
        discs = state.own.union(Discs(jnp.where(is_left, disc, 0), jnp.where(is_left, 0, disc)))
        successor = State(own=state.other, other=discs)
        has_won = discs.has_four_in_line
        is_full = successor.filled.size == _ROWS * _COLUMNS
        return Outcome(successor, jnp.where(has_won, 1.0, 0.0), has_won | is_full)

    def observe(self, state: State) -> Array:
        return jnp.stack([state.own.flags(), state.other.flags()], axis=-1)

    def picture(self, state: State) -> Picture:
        own, other = "OX" if self.player(state) else "XO"
        cells = np.select([state.own.flags(), state.other.flags()], [own, other], ".")
        return Picture([*cells.tolist(), list(self.action_space.labels)], f"{own} to move")
