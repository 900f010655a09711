"""Kuhn's poker."""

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
from jaxrl.interface.game import Game

RANKS = "jack", "queen", "king"
_BETTING = "none", "pass", "bet", "pass bet"
_PASSED, _BET = 1, 2
_DEALS = np.array(list(itertools.permutations(range(3), 2)), np.int32)


class State(NamedTuple):
    cards: Array  # [player]
    betting: Array  # a place in `_BETTING`

    def _repr_html_(self) -> str:
        return Kuhn().picture(self)._repr_html_()


@struct
class Kuhn(Game):
    """Poker with three cards, an ante of 1 and one bet of 1. After a bet, to pass is to fold and to bet is to call."""

    discount: float = fields.discount(1.0)

    time_limit = 3
    observation_space = Dict({"card": Discrete(3, RANKS), "betting": Discrete(4, _BETTING)})
    action_space = Discrete(2, ("pass", "bet"))
    return_bounds = -2, 2
    hides_information = True

    def starts(self) -> tuple[State, np.ndarray]:
        return State(jnp.asarray(_DEALS), jnp.zeros(len(_DEALS), jnp.int32)), np.full(len(_DEALS), 1 / len(_DEALS))

    def reset(self, key: Array) -> State:
        return State(jnp.asarray(_DEALS)[jax.random.randint(key, (), 0, len(_DEALS))], jnp.int32(0))

    def player(self, state: State) -> Array:
        return ((state.betting == _PASSED) | (state.betting == _BET)).astype(jnp.int32)

    def legal(self, state: State) -> Array:
        return jnp.ones(2, bool)

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        bets = action == 1
        faces_bet = state.betting >= _BET
        player = self.player(state)
        showdown = jnp.sign(state.cards[player] - state.cards[1 - player])
        has_ended = faces_bet | ((state.betting == _PASSED) & ~bets)
        winnings = jnp.where(faces_bet, jnp.where(bets, 2.0 * showdown, -1.0), showdown)
        betting = jnp.where(has_ended, state.betting, state.betting + jnp.where(bets, _BET, _PASSED))
        return Outcome(State(state.cards, betting.astype(jnp.int32)), jnp.where(has_ended, winnings, 0.0), has_ended)

    def observe(self, state: State) -> dict[str, Array]:
        return {"card": state.cards[self.player(state)], "betting": state.betting}

    def picture(self, state: State) -> Picture:
        card = RANKS[self.observe(state)["card"]]
        return Picture(caption=f"card: {card}; betting: {_BETTING[state.betting]}")
