"""Leduc poker."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.display import Picture
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Dict, Discrete
from jaxrl.core.structs import struct
from jaxrl.games.kuhn import RANKS
from jaxrl.interface.game import Game

_FOLD, _CALL, _RAISE = range(3)
_MOST_RAISES = 2
_RAISE_SIZES = 2, 4
# A round's betting is its raises, plus this if it opened with a check. The call that closes it is left out.
_CHECKED = 3
_BETTING = "none", "raise", "raise raise", "check", "check raise", "check raise raise"
# The ranks of the two private cards and the public one, for each order of three cards from two suits.
_DEALS = np.array(list(itertools.permutations(range(6), 3)), np.int32) // 2


class State(NamedTuple):
    cards: Array  # each player's rank, and the public card's
    first_betting: Array  # a place in `_BETTING`
    second_betting: Array
    is_second_round: Array

    @classmethod
    def dealt(cls, cards: Array) -> "State":
        return cls(cards, jnp.int32(0), jnp.int32(0), jnp.zeros((), bool))

    @property
    def betting(self) -> Array:
        return jnp.where(self.is_second_round, self.second_betting, self.first_betting)

    def _repr_html_(self) -> str:
        return Leduc().picture(self)._repr_html_()


def _raises(betting: Array) -> Array:
    return jnp.where(betting >= _CHECKED, betting - _CHECKED, betting)


@struct
class Leduc(Game):
    """Poker with two suits of three ranks, one private card and one public. A pair wins, or else the higher card.

    The ante is 1. Each of two rounds allows two raises, of 2 before the public card and of 4 after it. Suits make no
    difference, so only ranks are dealt.
    """

    discount: float = fields.discount(1.0)

    time_limit = 8
    observation_space = Dict(
        {
            "card": Discrete(3, RANKS),
            "public": Discrete(4, (*RANKS, "hidden")),
            "first round": Discrete(6, _BETTING),
            "second round": Discrete(6, _BETTING),
        }
    )
    action_space = Discrete(3, ("fold", "call", "raise"))
    return_bounds = -13, 13
    hides_information = True

    def starts(self) -> tuple[State, np.ndarray]:
        deals, counts = np.unique(_DEALS, axis=0, return_counts=True)
        return jax.vmap(State.dealt)(jnp.asarray(deals)), counts / len(_DEALS)

    def reset(self, key: Array) -> State:
        return State.dealt(jnp.asarray(_DEALS)[jax.random.randint(key, (), 0, len(_DEALS))])

    def player(self, state: State) -> Array:
        # A check adds 3 and a raise 1, so each move changes the parity.
        return state.betting & 1

    def legal(self, state: State) -> Array:
        raises = _raises(state.betting)
        return jnp.stack([raises > 0, jnp.ones((), bool), raises < _MOST_RAISES])

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        closes_round = (action == _CALL) & (state.betting > 0)
        added = jnp.where(action == _RAISE, 1, jnp.where(state.betting == 0, _CHECKED, 0))
        betting = (state.betting + added).astype(jnp.int32)
        successor = State(
            state.cards,
            first_betting=jnp.where(state.is_second_round, state.first_betting, betting),
            second_betting=jnp.where(state.is_second_round, betting, state.second_betting),
            is_second_round=state.is_second_round | closes_round,
        )
        first_size, second_size = _RAISE_SIZES
        stake = 1.0 + first_size * _raises(state.first_betting) + second_size * _raises(state.second_betting)
        unmatched = jnp.where(state.is_second_round, second_size, first_size)
        strengths = state.cards[:2] + len(RANKS) * (state.cards[:2] == state.cards[2])
        player = self.player(state)
        showdown = stake * jnp.sign(strengths[player] - strengths[1 - player])
        has_showdown = closes_round & state.is_second_round
        reward = jnp.where(action == _FOLD, unmatched - stake, jnp.where(has_showdown, showdown, 0.0))
        return Outcome(successor, reward, (action == _FOLD) | has_showdown)

    def observe(self, state: State) -> dict[str, Array]:
        return {
            "card": state.cards[self.player(state)],
            "public": jnp.where(state.is_second_round, state.cards[2], len(RANKS)),
            "first round": state.first_betting,
            "second round": state.second_betting,
        }

    def picture(self, state: State) -> Picture:
        parts = (f"{name}: {self.observation_space[name].labels[value]}" for name, value in self.observe(state).items())
        return Picture(caption="; ".join(parts))
