"""The recent size of a signal, for dividing it out."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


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
