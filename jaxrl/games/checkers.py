"""English checkers, on bitboards.

The board is always held as the player to move sees it, so that player's men go up. Bit 4 r + i is the i-th dark square
from the left in row r, from the bottom. The dark squares of an even row begin at the left edge.
"""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl.core import fields
from jaxrl.core.display import Picture
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.games import bits
from jaxrl.interface.game import Game

_SQUARES = np.arange(32)
_ROW_OF = _SQUARES // 4
_COLUMN_OF = 2 * (_SQUARES % 4) + _ROW_OF % 2
# Each is (rows, columns).
_DIRECTIONS = (1, -1), (1, 1), (-1, -1), (-1, 1)
_MEN_MAY_GO = np.array([2**32 - 1, 2**32 - 1, 0, 0], np.uint32)
_DIRECTION_NAMES = "up left", "up right", "down left", "down right"
# Piece advantage as Samuel counted it, with a king worth one and a half men.
_KING_VALUE = 1.5
_MOST_MATERIAL = 12 * _KING_VALUE
FEATURES = (
    "men", "kings", "back row", "advancement", "centre", "king centre", "edge", "mobility", "threat", "support",
    "trade",
)  # fmt: skip


def _squares(where: np.ndarray) -> np.uint32:
    return np.uint32(sum(1 << square for square in _SQUARES[where].tolist()))


_BACK_ROW = _squares(_ROW_OF == 0)
_KING_ROW = _squares(_ROW_OF == 7)
_FAR_HALF = _squares(_ROW_OF >= 4)
_CENTRE = _squares((abs(_ROW_OF - 3.5) < 2) & (abs(_COLUMN_OF - 3.5) < 2))
_EDGE = _squares(_COLUMN_OF % 7 == 0)


def _neighbours(squares: Array, sign: int = 1) -> Array:
    """The squares one step from these in each direction, or with `sign` −1 one step against it, [direction].

    `squares` is one set, or one for each direction.
    """
    rows, columns = sign * np.array(_DIRECTIONS).T
    found = jnp.uint32(0)
    for parity in 0, 1:
        stays_on_board = [np.isin(_COLUMN_OF + each, range(8)) & (parity == _ROW_OF % 2) for each in columns]
        distances = 4 * rows + (parity + columns) // 2
        up, down = np.maximum([distances, -distances], 0).astype(np.uint32)
        found |= (squares & np.array(list(map(_squares, stays_on_board)))) << up >> down
    return found


def _union(sets: Array) -> Array:
    return functools.reduce(operator.or_, jnp.unstack(sets))


class State(NamedTuple):
    own: Array  # the pieces of the player to move
    other: Array
    kings: Array  # of both players
    jumping: Array  # the piece that is in the middle of a multiple jump, if one is
    quiet_moves: Array  # since the last capture
    player: Array

    def turned(self) -> "State":
        """As the other player sees it."""
        own, other, kings = map(bits.reversed_bits, (self.other, self.own, self.kings))
        return State(own, other, kings, jnp.uint32(0), self.quiet_moves, 1 - self.player)

    def _able_to_go(self, pieces: Array) -> Array:
        return pieces & (self.kings | _MEN_MAY_GO)

    def slides(self) -> Array:
        """The pieces that have an empty square to go to, [direction]."""
        return self._able_to_go(self.own) & _neighbours(~(self.own | self.other), -1)

    def jumps(self) -> Array:
        """The pieces that can capture, [direction]."""
        exposed = self.other & _neighbours(~(self.own | self.other), -1)
        return self._able_to_go(jnp.where(self.jumping != 0, self.jumping, self.own)) & _neighbours(exposed, -1)

    @property
    def can_jump(self) -> Array:
        return jnp.any(self.jumps() != 0)

    @property
    def material(self) -> Array:
        return bits.count(self.own & ~self.kings) + _KING_VALUE * bits.count(self.own & self.kings)

    def _repr_html_(self) -> str:
        return Checkers().picture(self)._repr_html_()


@struct
class Checkers(Game):
    """English draughts: capture is compulsory, a king moves one square, and a player who cannot move loses.

    An action is one slide or one jump, 32 · direction + square, so in a multiple jump a player moves again. An
    observation is [row, dark square, own man or own king or other man or other king or jumping piece].
    """

    draw_after: int = fields.whole(40, "Moves with no capture, by both players together, that draw the game.", 1)
    discount: float = fields.discount(1.0)
    time_limit: int = fields.time_limit(1000)

    observation_space = Box(0, 1, shape=(8, 4, 5), dtype=bool)
    action_space = Discrete(128, [f"{square} {name}" for name in _DIRECTION_NAMES for square in _SQUARES])
    return_bounds = -1, 1
    hides_information = False
    is_too_large_to_solve = True
    opening_moves = 3
    settling_moves = 3

    def reset(self, key: Array) -> State:
        own = jnp.asarray(_squares(_ROW_OF < 3))
        other = jnp.asarray(_squares(_ROW_OF > 4))
        return State(own, other, jnp.uint32(0), jnp.uint32(0), jnp.int32(0), jnp.int32(0))

    def player(self, state: State) -> Array:
        return state.player

    def legal(self, state: State) -> Array:
        movers = jnp.where(state.can_jump, state.jumps(), state.slides())
        return bits.unpacked(movers).ravel()

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        action = jnp.asarray(action, jnp.int32)
        is_direction = action >> 5 == np.arange(4)
        source = bits.bit(action & 31)
        neighbour = jnp.where(is_direction, _neighbours(source), 0).max()
        captured = neighbour & state.other
        has_captured = captured != 0
        beyond = jnp.where(is_direction, _neighbours(neighbour), 0).max()
        target = jnp.where(has_captured, beyond, neighbour)
        was_king = source & state.kings != 0
        is_crowned = ~was_king & (target & _KING_ROW != 0)
        moved = State(
            own=state.own & ~source | target,
            other=state.other & ~captured,
            kings=state.kings & ~source & ~captured | jnp.where(was_king | is_crowned, target, 0),
            jumping=target,
            quiet_moves=jnp.where(has_captured, 0, state.quiet_moves + 1),
            player=state.player,
        )
        jumps_again = has_captured & ~is_crowned & moved.can_jump
        successor = optax.tree.where(jumps_again, moved, moved.turned())
        has_won = jnp.all(successor.jumps() | successor.slides() == 0)
        is_draw = successor.quiet_moves >= self.draw_after
        return Outcome(successor, jnp.where(has_won, 1.0, 0.0), has_won | is_draw)

    def observe(self, state: State) -> Array:
        own, other, kings = state.own, state.other, state.kings
        planes = own & ~kings, own & kings, other & ~kings, other & kings, state.jumping
        return bits.unpacked(jnp.stack(planes)).T.reshape(8, 4, len(planes))

    def is_settled(self, state: State) -> Array:
        return ~state.can_jump

    def heuristic(self, state: State) -> Array:
        """A count of material."""
        return (state.material - state.turned().material) / (_MOST_MATERIAL + 1)

    def features(self, state: State) -> Array:
        """For each of `FEATURES`, this player's count less the other's."""
        return _counts(state) - _counts(state.turned())

    def picture(self, state: State) -> Picture:
        """Each piece is shown with the number of its square."""
        own, other = "wb" if state.player else "bw"
        planes = np.asarray(self.observe(state)).reshape(32, 5).T
        pieces = np.select(list(planes[:4]), [own, own.upper(), other, other.upper()], "")
        cells = np.full((8, 8), "", object)
        for square, number in enumerate(_numbers(state)):
            cells[7 - _ROW_OF[square], _COLUMN_OF[square]] = f"{pieces[square]}{number}" if pieces[square] else number
        return Picture(cells.tolist(), f"{own} to move, upwards. Capitals are kings.")

    def move_names(self, state: State) -> tuple[str, ...]:
        """In the standard notation, as in 11-15 or 15x24."""
        numbers = _numbers(state)
        number_at = dict(zip(zip(_ROW_OF, _COLUMN_OF, strict=True), numbers, strict=True))
        distance, sign = (2, "x") if state.can_jump else (1, "-")
        return tuple(
            f"{number}{sign}{number_at.get((row + distance * rows, column + distance * columns), '?')}"
            for rows, columns in _DIRECTIONS
            for (row, column), number in number_at.items()
        )


def _numbers(state: State) -> list[str]:
    """Each square's standard number. The first player starts on 1 to 12, with 1 at the right of the back row."""
    from_own_side = 4 * _ROW_OF + 4 - _SQUARES % 4
    return list(map(str, 33 - from_own_side if state.player else from_own_side))


def _counts(state: State) -> Array:
    """For the player to move, one number for each of `FEATURES`."""
    men = state.own & ~state.kings
    kings = state.own & state.kings
    has_friend_behind = _union(_neighbours(state.own) & _MEN_MAY_GO)
    counts = [
        bits.count(men),
        bits.count(kings),
        bits.count(men & _BACK_ROW) / 2,
        bits.count(men & _FAR_HALF) / 2,
        bits.count(men & _CENTRE) / 2,
        bits.count(kings & _CENTRE) / 2,
        bits.count(state.own & _EDGE) / 2,
        bits.count(state.slides()).sum() / 4,
        bits.count(_union(state.jumps())),
        bits.count(men & has_friend_behind) / 4,
        # A lead counts for more when few pieces are left.
        8 * state.material / jnp.maximum(bits.count(state.own | state.other), 1),
    ]
    return jnp.stack(counts)
