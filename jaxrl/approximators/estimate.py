"""A value function that moves towards targets: the step that every temporal-difference rule ends in."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.choice import build
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.core import fields
from jaxrl.core.spaces import Space
from jaxrl.core.structs import struct
from jaxrl.rules.schedules import Rate, is_scheduled, saturating_increment, value_at


@struct
class Estimate:
    """A function, and the number of times that each of its values has been updated.

    Attributes:
        counts: N, [region, output], or None when nothing reads it.
    """

    function: Function
    counts: Array | None = fields.data()

    @classmethod
    def start(cls, chosen: Approximator | None, key: Array, space: Space, outputs: int, counted: bool) -> "Estimate":
        function = build(chosen, key, space, outputs)
        return cls(function, jnp.zeros((function.regions, outputs), jnp.int32) if counted else None)

    def __call__(self, obs: Array) -> Array:
        return self.function(obs)

    def visits(self, obs: Array) -> Array | None:
        return None if self.counts is None else self.counts[self.function.region(obs)]

    def visited(self, obs: Array, output: Array | int, rate: Rate) -> tuple["Estimate", Array]:
        """Raise N, and then read the rate α(N). A schedule is held to the step that just reaches its target."""
        if self.counts is None:
            return self, value_at(rate, None)
        at = self.function.region(obs), output
        count = saturating_increment(self.counts[at])
        step_size, sensitivity = value_at(rate, count), self.function.sensitivity(obs, output)
        if is_scheduled(rate):
            step_size = jnp.minimum(step_size, 1 / sensitivity)
        return Estimate(self.function, self.counts.at[at].set(count, mode="clip")), step_size

    def towards(self, target: Array, obs: Array, output: Array | int, rate: Rate) -> "Estimate":
        """θ ← θ + α · (target − f(s)) · ∇θ f(s)"""
        counted, step_size = self.visited(obs, output, rate)
        return counted.holding(self.function.add_gradient(obs, output, step_size * (target - self(obs)[output])))

    def holding(self, function: Function) -> "Estimate":
        return dataclasses.replace(self, function=function)
