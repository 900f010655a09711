"""The baseline that learns nothing."""

import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical, Distribution, Uniform
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.spaces import ActionSpace, Discrete
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import masked


@struct
class UniformPolicy:
    """Any legal action with equal chances, or any continuous one in the usual range."""

    actions: ActionSpace = fields.static()

    def __call__(self, obs: Observation) -> Distribution:
        if isinstance(self.actions, Discrete):
            return Categorical(jnp.where(masked(jnp.zeros(self.actions.size), obs.legal) == 0, 1.0, 0.0))
        centre, half_width = map(jnp.asarray, self.actions.centre_and_half_width)
        return Uniform(centre - half_width, centre + half_width)


@struct
class Random(Agent[UniformPolicy]):
    """Takes any legal action with equal chances."""

    learns_both_sides = True

    def init(self, key: Array, env: Environment) -> UniformPolicy:
        return UniformPolicy(env.action_space)

    def act(self, key: Array, state: UniformPolicy, obs: Observation) -> Array:
        """These weights need none of the checks that the default makes."""
        return state(obs).sample(key)

    def update(self, key: Array, state: UniformPolicy, step: Transition) -> UniformPolicy:
        return state

    def policy(self, state: UniformPolicy, obs: Observation) -> Distribution:
        return state(obs)
