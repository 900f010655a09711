"""A running sum that stays accurate over many small terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class CompensatedSum(NamedTuple):
    """`compensation` is what rounding has dropped from `total`, and goes into the next addition (Kahan, 1965)."""

    total: Array
    compensation: Array

    @classmethod
    def zero(cls) -> "CompensatedSum":
        return cls(jnp.zeros(()), jnp.zeros(()))

    def add(self, term: Array) -> "CompensatedSum":
        corrected = term + self.compensation
        total = self.total + corrected
        return CompensatedSum(total, corrected - (total - self.total))
