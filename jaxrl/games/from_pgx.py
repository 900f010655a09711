"""pgx's games for two players, such as Go, Othello and chess."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.display import Picture
from jaxrl.core.errors import InputError, missing_extra
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.envs import from_pgx
from jaxrl.interface.game import Game

_GO = re.compile(r"go(_(?P<size>\d+)x(?P=size))?")
_HIDING = "kuhn_poker", "leduc_holdem"


class State(NamedTuple):
    """pgx draws which of its players moves first. Here that one is player 0."""

    inner: Any
    first_player: Array

    def _repr_html_(self) -> str:
        return self.inner.to_svg()


@functools.cache
def _go(size: int, komi: float) -> Any:
    with jax.core.eval_context():
        with missing_extra("pgx"):
            from pgx.go import Go
        return Go(size=size, komi=komi)


@functools.cache
def _spaces(game: Any) -> tuple[Box, Discrete]:
    first = jax.eval_shape(game.init, jax.random.key(0))
    shape, dtype = first.observation.shape, first.observation.dtype
    # pgx states no bounds, and whole numbers would be scaled by any that were made up.
    observations = Box(0, 1, shape=shape, dtype=dtype) if dtype == np.bool_ else Box.unbounded(shape)
    return observations, Discrete(first.legal_action_mask.size)


class _PgxRules(Game):
    """A subclass has `rules`, which is pgx's object."""

    rules: Any
    is_too_large_to_solve = True

    @property
    def observation_space(self) -> Box:
        return _spaces(self.rules)[0]

    @property
    def action_space(self) -> Discrete:
        return _spaces(self.rules)[1]

    def reset(self, key: Array) -> State:
        inner = self.rules.init(key)
        return State(inner, inner.current_player)

    def player(self, state: State) -> Array:
        return (state.inner.current_player != state.first_player).astype(jnp.int32)

    def legal(self, state: State) -> Array:
        return state.inner.legal_action_mask

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        inner = self.rules.step(state.inner, action, key)
        reward = jnp.asarray(inner.rewards[state.inner.current_player], float)
        return Outcome(State(inner, state.first_player), reward, inner.terminated)

    def observe(self, state: State) -> Array:
        return state.inner.observation.astype(self.observation_space.dtype)


@struct
class PgxGame(_PgxRules):
    """A pgx game for two players, with pgx's default options."""

    name: str = fields.data(static=True)
    time_limit: int = fields.time_limit(10_000)
    discount: float = fields.discount(1.0)

    @property
    def rules(self) -> Any:
        return from_pgx.make(self.name)

    @property
    def hides_information(self) -> bool:
        return self.name in _HIDING


@struct
class Go(_PgxRules):
    """pgx's Go, scored by area. An action is size · row + column, and the last one passes."""

    size: int = fields.whole(9, "Points along a side of the board.", 2, 19, static=True)
    komi: float = fields.static(7.5, "Points given to the second player.", fields.Number())
    time_limit: int = fields.time_limit(1000)
    discount: float = fields.discount(1.0)

    return_bounds = -1, 1
    hides_information = False

    @property
    def rules(self) -> Any:
        return _go(self.size, self.komi)

    def move_names(self, state: State) -> tuple[str, ...]:
        return *map(str, range(self.size**2)), "pass"

    def picture(self, state: State) -> Picture:
        own, other = "OX" if self.player(state) else "XO"
        planes = np.asarray(self.observe(state))
        numbers = np.arange(self.size**2).reshape(self.size, -1).astype(str)
        cells = np.where(planes[..., 0], own, np.where(planes[..., 1], other, numbers))
        return Picture(cells.tolist(), f"{own} to move")


def named(name: str) -> Game | from_pgx.Pgx:
    """The game or, for one player, the environment with this pgx name. Go is `go`, or `go_5x5` for any size."""
    name = name.lower()
    if go := _GO.fullmatch(name):
        return Go(int(go["size"] or 9))
    players = from_pgx.make(name).num_players
    if players > 2:
        raise InputError(f"pgx:{name} has {players} players, and a game here has two.")
    return PgxGame(name) if players == 2 else from_pgx.Pgx.named(name)
