"""A task that only an agent with memory can solve."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment

_LONGEST = 999


class State(NamedTuple):
    goal: Array  # the action that leads into the arm that pays
    position: Array


@struct
class TMaze(Environment):
    """A corridor that ends in two arms. A sign, seen only at the start, shows which arm pays 1. The other pays nothing.

    In the corridor every action leads forward, so the task tests memory alone. The return is the share of episodes
    that end in the right arm, which is ½ without memory.
    """

    length: int = fields.whole(10, "Steps from the sign to the junction.", 1, _LONGEST)
    discount: float = fields.discount(0.99)
    time_limit: int = fields.time_limit(_LONGEST + 1)

    observation_space = Box((-1, 0), (1, 1), ("sign", "at_junction"))
    action_space = Discrete(2, ("left", "right"))

    @property
    def return_bounds(self) -> tuple[float, float]:
        return 0, 1

    def reset(self, key: Array) -> State:
        return State(jax.random.bernoulli(key).astype(jnp.int32), jnp.zeros((), jnp.int32))

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        is_at_junction = state.position >= self.length
        reward = jnp.where(is_at_junction & (action == state.goal), 1.0, 0.0)
        return Outcome(State(state.goal, state.position + 1), reward, is_at_junction)

    def observe(self, state: State) -> Array:
        sign = jnp.where(state.position == 0, 2.0 * state.goal - 1, 0.0)
        return jnp.stack([sign, jnp.where(state.position == self.length, 1.0, 0.0)])
