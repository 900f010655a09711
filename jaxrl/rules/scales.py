"""Running measures of a signal's size, for dividing it out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl.rules.schedules import saturating_increment


class RunningScale(NamedTuple):
    """`total` is an exponential average of squares. `weight` is the same average of 1, which corrects its bias."""

    total: Array
    weight: Array

    @classmethod
    def start(cls) -> "RunningScale":
        return cls(jnp.zeros(()), jnp.zeros(()))

    def add(self, square: Array, step_size: ArrayLike) -> "RunningScale":
        total = self.total + step_size * (square - self.total)
        weight = self.weight + step_size * (1 - self.weight)
        return RunningScale(total, weight)

    @property
    def inverse(self) -> Array:
        """1 / the root mean square."""
        return self.weight * lax.rsqrt(self.total * self.weight + 1e-24)


class RewardUnit(NamedTuple):
    """What to divide rewards by so that the `largest` so far, in size, is from 1 to 20.

    A network that starts near 0 and takes Adam's steps learns smaller or larger values slowly.
    """

    largest: Array

    @classmethod
    def start(cls) -> "RewardUnit":
        return cls(jnp.zeros(()))

    def add(self, rewards: Array) -> "RewardUnit":
        return RewardUnit(jnp.maximum(self.largest, jnp.abs(rewards).max()))

    @property
    def size(self) -> Array:
        return jnp.where(self.largest > 0, self.largest / jnp.clip(self.largest, 1, 20), 1.0)


class Moments(NamedTuple):
    """The mean and variance of each entry of all the arrays seen, in batches of equal size."""

    mean: Array
    variance: Array
    batches: Array

    @classmethod
    def start(cls, shape: int | tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.zeros((), jnp.int32))

    def add(self, batch: Array) -> "Moments":
        batches = saturating_increment(self.batches)
        share = 1 / batches
        shift = batch.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(axis=0)
        return Moments(self.mean + share * shift, variance, batches)

    def standardise(self, value: Array) -> Array:
        return jnp.clip((value - self.mean) * lax.rsqrt(self.variance + 1e-8), -10, 10)
