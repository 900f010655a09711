"""A value function that moves towards targets: the step that every temporal-difference rule ends in."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.protocols import Function
from jaxrl.core import fields
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import struct
from jaxrl.rules.schedules import Rate, raised, value_at


@struct
class Estimate:
    """Q(s, ·) over `actions`, or U(s) as the value of a single action.

    Attributes:
        counts: N(s, a), [region, action], or None when nothing reads it.
    """

    function: Function
    counts: Array | None
    actions: Discrete = fields.static()

    @classmethod
    def start(cls, function: Function, actions: Discrete, counted: bool) -> "Estimate":
        counts = jnp.zeros((function.regions, actions.size), jnp.int32) if counted else None
        return cls(function, counts, actions)

    def __call__(self, obs: Array) -> Array:
        """[action], with −∞ for those that are unavailable."""
        return jnp.where(self.actions.allowed(obs), self.function(obs), -jnp.inf)

    def visits(self, obs: Array) -> Array | None:
        return None if self.counts is None else self.counts[self.function.region(obs)]

    def visited(self, obs: Array, action: Array | int, rate: Rate) -> tuple["Estimate", Array]:
        """Raise N(s, a), and then read the rate α(N(s, a))."""
        if self.counts is None:
            return self, value_at(rate, None)
        at = self.function.region(obs), action
        count = raised(self.counts[at])
        return dataclasses.replace(self, counts=self.counts.at[at].set(count, mode="clip")), value_at(rate, count)

    def towards(self, target: Array, obs: Array, action: Array | int, rate: Rate) -> "Estimate":
        """θ ← θ + α · (target − Q(s, a)) · ∇θ Q(s, a)"""
        counted, step_size = self.visited(obs, action, rate)
        error = target - self.function(obs)[action]
        return dataclasses.replace(counted, function=self.function.nudged(obs, action, step_size * error))
