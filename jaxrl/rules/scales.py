"""Running measures of a signal's size, for dividing it out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl.core.experience import Transition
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
    """What to divide rewards by. A network that starts near 0 and takes Adam's steps is slow to learn extreme values.

    Before learning begins, the unit brings the largest reward so far to a size from 1 to 20. A later change makes all
    that was learned wrong, so then the unit grows only as far as keeps rewards within 100.
    """

    chosen: Array | float  # 0 until there has been a reward

    @classmethod
    def start(cls) -> "RewardUnit":
        return cls(jnp.zeros(()))

    def add(self, rewards: Array, has_learned: Array) -> "RewardUnit":
        largest = jnp.abs(rewards).max()
        is_settled = has_learned & (self.chosen > 0)
        needed = largest / jnp.where(is_settled, 100, jnp.clip(largest, 1, 20))
        return RewardUnit(jnp.maximum(self.chosen, needed))

    @property
    def size(self) -> Array:
        return jnp.where(self.chosen > 0, self.chosen, 1.0)

    def applied_to(self, steps: Transition) -> Transition:
        return steps._replace(reward=steps.reward / self.size)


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
