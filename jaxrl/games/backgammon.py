"""Backgammon, without the doubling cube.

Each side's checkers are counted on that side's own numbering: place i is its point i + 1, and place 24 is the bar.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxrl.core import fields
from jaxrl.core.display import Picture
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.games import bits
from jaxrl.interface.game import Game

_CHECKERS = 15
_BAR = 24
_PLACES = np.arange(_BAR + 1, dtype=np.int32)
_HOME = 6
_PASS = 2 * len(_PLACES)
_START = np.bincount([5, 7, 12, 23], [5, 3, 5, 2], len(_PLACES)).astype(np.int8)
_POSITION_ENTRIES = 2 * (4 * 24 + 2)


class State(NamedTuple):
    own: Array  # the checkers of the player to move, [place]
    other: Array
    larger_die: Array  # 0 once it has been used
    smaller_die: Array  # 0 once it has been used, and throughout a double
    moves_left: Array
    last_source: Array  # the place from which this turn's last move was made, or −1
    player: Array

    @classmethod
    def before_turn(cls, own: Array, other: Array, dice: Array, player: Array | int = 0) -> "State":
        """With these counts, [25], and two dice."""
        larger = jnp.max(dice).astype(jnp.int32)
        smaller = jnp.min(dice).astype(jnp.int32)
        is_double = larger == smaller
        moves = jnp.where(is_double, 4, 2).astype(jnp.int32)
        own, other = (jnp.asarray(side, jnp.int8) for side in (own, other))
        return cls(own, other, larger, jnp.where(is_double, 0, smaller), moves, jnp.int32(-1), jnp.int32(player))

    @property
    def occupied(self) -> Array:
        return bits.as_word(self.own > 0)

    @property
    def open_points(self) -> Array:
        """The points on which a checker of the player to move may land, as bits."""
        return bits.as_word(self.other[:_BAR][::-1] < 2)

    def sources(self) -> tuple[Array, Array]:
        """The places from which the larger die can be played, and the smaller, each taken alone, as bits."""
        larger = _sources(self.occupied, self.open_points, self.larger_die)
        return larger, _sources(self.occupied, self.open_points, self.smaller_die)

    def _repr_html_(self) -> str:
        return Backgammon().picture(self)._repr_html_()


def _sources(occupied: Array, open_points: Array, die: Array) -> Array:
    """The places from which a checker can move by `die`, as bits. There are none for a die of 0."""
    pips = die.astype(jnp.uint32)
    movable = jnp.where(occupied >> _BAR != 0, np.uint32(1 << _BAR), occupied)
    on_board = movable & (open_points << pips)
    exact = bits.bit(die) >> 1
    rearmost = np.uint32(2**31) >> lax.clz(occupied | 1)
    # A die larger than any checker needs bears off the rearmost.
    bearing_off = jnp.where(occupied >> _HOME == 0, occupied & jnp.minimum(exact, rearmost), 0)
    return jnp.where(die > 0, on_board | bearing_off, 0)


def _can_then_play(state: State, die: Array, next_die: Array) -> Array:
    """For a move by `die` from each place, whether `next_die` could be played afterwards, [place]."""
    sources = bits.bit(jnp.asarray(_PLACES))
    vacated = jnp.where(state.own == 1, sources, 0)
    occupied = state.occupied & ~vacated | sources >> die.astype(jnp.uint32)
    return _sources(occupied, state.open_points, next_die) != 0


def _points_won(loser: Array) -> Array:
    """1, or 2 for a gammon, or 3 for a backgammon."""
    is_gammon = loser.sum() == _CHECKERS
    is_backgammon = is_gammon & jnp.any(loser[_BAR - _HOME :] > 0)
    return 1.0 + is_gammon + is_backgammon


@struct
class Backgammon(Game):
    """A race with dice, which pays 1, or 2 for a gammon, or 3 for a backgammon.

    An action moves one checker, so a player moves up to four times running: 0 to 24 by the larger die from points 1 to
    24 and the bar, and 25 to 49 by the smaller. 50 passes, when nothing else is legal. An observation is Tesauro's 196
    numbers for the position, and then how many moves of 1 to 6 pips are left.
    """

    discount: float = fields.discount(1.0)
    time_limit: int = fields.time_limit(3000)

    observation_space = Box(0, 7.5, shape=_POSITION_ENTRIES + 6)
    action_space = Discrete(
        _PASS + 1, [*(f"{point} {die}" for die in ("larger", "smaller") for point in (*range(1, 25), "bar")), "pass"]
    )
    return_bounds = -3, 3
    hides_information = False
    is_too_large_to_solve = True
    settling_moves = 3

    def reset(self, key: Array) -> State:
        """The first roll is never a double."""
        first, offset = jnp.divmod(jax.random.randint(key, (), 0, 30), 5)
        dice = 1 + jnp.stack([first, (first + 1 + offset) % 6])
        return State.before_turn(jnp.asarray(_START), jnp.asarray(_START), dice)

    def player(self, state: State) -> Array:
        return state.player

    def legal(self, state: State) -> Array:
        """Both dice must be played if they can be, and otherwise the larger.

        A double needs no such rule, since no move of it can take another away.
        """
        larger, smaller = (bits.as_flags(each, _PLACES) for each in state.sources())
        larger_first = larger & _can_then_play(state, state.larger_die, state.smaller_die)
        smaller_first = smaller & _can_then_play(state, state.smaller_die, state.larger_die)
        can_play_both = jnp.any(larger_first | smaller_first)
        by_larger = jnp.where(can_play_both, larger_first, larger)
        by_smaller = jnp.where(can_play_both, smaller_first, smaller & ~larger.any())
        return jnp.concatenate([by_larger, by_smaller, ~jnp.any(larger | smaller, keepdims=True)])

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        action = jnp.asarray(action, jnp.int32)
        uses_smaller = action >= len(_PLACES)
        source = jnp.where(uses_smaller, action - len(_PLACES), action)
        die = jnp.where(uses_smaller, state.smaller_die, state.larger_die)
        # No place has the number of a pass's source or target, or of the target of a checker that is borne off.
        target = jnp.where(action == _PASS, -1, source - die)
        own = state.own - (source == _PLACES).astype(jnp.int8) + (target == _PLACES).astype(jnp.int8)
        is_hit = (target >= 0) & (_BAR - 1 - target == _PLACES) & (state.other == 1)
        other = state.other - is_hit.astype(jnp.int8) + (is_hit.any() & (_PLACES == _BAR)).astype(jnp.int8)
        is_double = state.smaller_die == 0
        moved = State(
            own,
            other,
            larger_die=jnp.where(uses_smaller | is_double, state.larger_die, 0),
            smaller_die=jnp.where(uses_smaller, 0, state.smaller_die),
            moves_left=state.moves_left - 1,
            last_source=source,
            player=state.player,
        )
        moves_again = (moved.moves_left > 0) & (jnp.bitwise_or(*moved.sources()) != 0)
        dice = 1 + jnp.stack(jnp.divmod(jax.random.randint(key, (), 0, 36), 6))
        successor = optax.tree.where(moves_again, moved, State.before_turn(other, own, dice, 1 - state.player))
        has_won = moved.occupied == 0
        return Outcome(successor, jnp.where(has_won, _points_won(other), 0.0), has_won)

    def afterstate(self, state: State) -> Array:
        """For each side's points: at least 1, 2 and 3 checkers, and half the rest. Then the bar and those borne off."""
        sides = jnp.stack([state.own, state.other]).astype(float)
        points = sides[:, :_BAR].ravel()
        borne_off = 1 - sides.sum(axis=1) / _CHECKERS
        units = [points >= 1, points >= 2, points >= 3, jnp.maximum(points - 3, 0) / 2, sides[:, _BAR] / 2, borne_off]
        return jnp.concatenate(units, dtype=float)

    def observe(self, state: State) -> Array:
        pips = np.arange(1, 7)
        by_larger = jnp.where(state.smaller_die == 0, state.moves_left, 1) * (state.larger_die == pips)
        return jnp.concatenate([self.afterstate(state), by_larger + (state.smaller_die == pips)], dtype=float)

    def is_settled(self, state: State) -> Array:
        return state.last_source < 0

    def continuations(self, state: State) -> Array:
        """Any play can be made from the back forwards, so no move need start behind the one before."""
        not_behind = bits.bit(state.last_source + 1) - 1
        by_die = [bits.as_flags(each & not_behind, _PLACES) for each in state.sources()]
        return jnp.concatenate([*by_die, jnp.zeros(1, bool)])

    def picture(self, state: State) -> Picture:
        own, other = "OX" if state.player else "XO"
        own_counts = np.asarray(state.own)
        other_counts = np.asarray(state.other)

        def checkers(point: int) -> str:
            if own_counts[point - 1]:
                return f"{own_counts[point - 1]}{own}"
            return f"{other_counts[24 - point]}{other}" if other_counts[24 - point] else "."

        far, near = range(13, 25), range(12, 0, -1)
        rows = [list(map(str, far)), list(map(checkers, far)), list(map(checkers, near)), list(map(str, near))]
        dice = np.repeat(np.arange(1, 7), np.asarray(self.observe(state)[_POSITION_ENTRIES:], int))[::-1]
        return Picture(
            rows,
            f"{own} to move towards point 1, with {' '.join(map(str, dice))}. "
            f"Bar: {own_counts[_BAR]}{own} {other_counts[_BAR]}{other}. "
            f"Off: {_CHECKERS - own_counts.sum()}{own} {_CHECKERS - other_counts.sum()}{other}.",
        )

    def move_names(self, state: State) -> tuple[str, ...]:
        """As in 13/8 and bar/20. A checker that is borne off has its die too, as in 3/off(5)."""

        def name(point: int, die: int) -> str:
            return f"{'bar' if point == 25 else point}/{point - die if point > die else f'off({die})'}"

        dice = int(state.larger_die), int(state.smaller_die)
        return *(name(point, die) for die in dice for point in range(1, 26)), "pass"
