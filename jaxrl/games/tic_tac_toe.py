"""Noughts and crosses."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.display import Picture
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Dict, Discrete
from jaxrl.core.structs import struct
from jaxrl.games import bits
from jaxrl.interface.game import Game

_CELLS = tuple("123456789")
# In octal, each digit is a row.
_LINES = np.array([0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124], np.uint32)
_FULL = 0o777


class State(NamedTuple):
    """Bit i is cell i + 1."""

    own: Array  # the marks of the player to move
    other: Array

    def _repr_html_(self) -> str:
        return TicTacToe().picture(self)._repr_html_()


@struct
class TicTacToe(Game):
    """Three in a row wins, on 3 × 3 cells.

    Cells are numbered 1 to 9 in reading order. Each is observed as a discrete part, so a table can hold the game.
    """

    discount: float = fields.discount(1.0)

    time_limit = 9
    observation_space = Dict(dict.fromkeys(_CELLS, Discrete(3, ("empty", "own", "other"))))
    action_space = Discrete(9, _CELLS)
    return_bounds = -1, 1
    hides_information = False
    # Any first move draws. A second random move can lose.
    opening_moves = 1

    def reset(self, key: Array) -> State:
        return State(jnp.uint32(0), jnp.uint32(0))

    def player(self, state: State) -> Array:
        return bits.count(state.own | state.other) & 1

    def legal(self, state: State) -> Array:
        return ~bits.as_flags(state.own | state.other, np.arange(9))

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        marks = state.own | bits.bit(jnp.asarray(action))
        has_won = jnp.any(marks & _LINES == _LINES)
        is_full = marks | state.other == _FULL
        return Outcome(State(own=state.other, other=marks), jnp.where(has_won, 1.0, 0.0), has_won | is_full)

    def observe(self, state: State) -> dict[str, Array]:
        contents = bits.as_flags(state.own, np.arange(9)) + 2 * bits.as_flags(state.other, np.arange(9))
        return dict(zip(_CELLS, contents.astype(jnp.int32), strict=True))

    def picture(self, state: State) -> Picture:
        own, other = "OX" if self.player(state) else "XO"
        cells = [(cell, own, other)[content] for cell, content in self.observe(state).items()]
        return Picture([cells[:3], cells[3:6], cells[6:]], f"{own} to move")
