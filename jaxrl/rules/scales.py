"""Running measures of a signal's size, for dividing it out."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.rules.schedules import saturating_increment


class RunningScale(NamedTuple):
    """An exponential average of squares. `weight` is the same average of 1, which undoes the start from 0."""

    total: Array
    weight: Array

    @classmethod
    def start(cls) -> "RunningScale":
        return cls(jnp.zeros(()), jnp.zeros(()))

    def after(self, square: Array, forgetting: Any) -> "RunningScale":
        return RunningScale(
            self.total + forgetting * (square - self.total), self.weight + forgetting * (1 - self.weight)
        )

    @property
    def inverse(self) -> Array:
        """1 / the root mean square."""
        return self.weight * lax.rsqrt(self.total * self.weight + 1e-24)


class Moments(NamedTuple):
    """The mean and variance of all the vectors seen, in batches of equal size."""

    mean: Array
    variance: Array
    batches: Array

    @classmethod
    def start(cls, size: int) -> "Moments":
        return cls(jnp.zeros(size), jnp.ones(size), jnp.zeros((), jnp.int32))

    def after(self, batch: Array) -> "Moments":
        batches = saturating_increment(self.batches)
        share, shift = 1 / batches, batch.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(axis=0)
        return Moments(self.mean + share * shift, variance, batches)

    def standardise(self, value: Array) -> Array:
        return jnp.clip((value - self.mean) * lax.rsqrt(self.variance + 1e-8), -10, 10)
