"""The baseline that learns nothing."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical, Uniform
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import Discrete, Space
from jaxrl.core.structs import struct


@struct
class UniformPolicy:
    actions: Space = fields.static()

    def __call__(self, obs: Array) -> Any:
        if isinstance(self.actions, Discrete):
            return Categorical(jnp.where(self.actions.allowed(obs), 1.0, 0.0))
        centre, reach = map(jnp.asarray, self.actions.centre_and_reach)
        return Uniform(centre - reach, centre + reach)


@struct
class Random:
    """Takes any available action with equal chances."""

    def init(self, key: Array, env: Environment) -> UniformPolicy:
        return UniformPolicy(env.action_space)

    def act(self, key: Array, state: UniformPolicy, obs: Array) -> Array:
        return state(obs).sample(key)

    def update(self, key: Array, state: UniformPolicy, step: Transition) -> Any:
        return state

    def policy(self, state: UniformPolicy, obs: Array) -> Any:
        return state(obs)
