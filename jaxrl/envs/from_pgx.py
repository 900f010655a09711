"""pgx's games for one player: MinAtar's five, and 2048."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import missing_extra, unknown
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment


@functools.cache
def make(name: str) -> Any:
    # What pgx makes on import, and what is kept here, must hold no tracer even if it is first asked for under `jit`.
    with jax.core.eval_context():
        with missing_extra("pgx"):
            import pgx
        if name not in pgx.available_envs():
            raise unknown("pgx game", name, pgx.available_envs())
        return pgx.make(name)


@struct
class Pgx(Environment):
    """A pgx game for one player, with pgx's default options. Observations are images of booleans."""

    name: str = fields.data(static=True)
    observation_space: Box = fields.data(static=True)
    action_space: Discrete = fields.data(static=True)
    # The games have no limit of their own, and a good player of some would never stop.
    time_limit: int = fields.time_limit(10_000)
    discount: float = fields.discount(0.99)

    @classmethod
    def named(cls, name: str) -> "Pgx":
        name = name.lower()
        game = make(name)
        first = jax.eval_shape(game.init, jax.random.key(0))
        observations = Box(0, 1, shape=first.observation.shape, dtype=first.observation.dtype)
        return cls(name, observations, Discrete(first.legal_action_mask.size))

    @property
    def computes_legal_actions(self) -> bool:
        return not self.name.startswith("minatar")

    def reset(self, key: Array) -> Any:
        return make(self.name).init(key)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        state = make(self.name).step(state, action, key)
        return Outcome(state, jnp.asarray(state.rewards[0], float), state.terminated)

    def observe(self, state: Any) -> Array:
        return state.observation

    def legal(self, state: Any) -> Array | None:
        return state.legal_action_mask if self.computes_legal_actions else None
