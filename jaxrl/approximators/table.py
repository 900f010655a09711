"""One number for each state and output."""

import jax.numpy as jnp
from jax import Array

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, Space
from jaxrl.core.structs import struct


@struct
class TableFunction:
    weights: Array  # [state, output]

    def __call__(self, obs: Array) -> Array:
        return self.weights[obs]

    def nudged(self, obs: Array, output: Array | int, amount: Array | float) -> "TableFunction":
        return TableFunction(self.weights.at[obs, output].add(amount, mode="clip"))

    @property
    def regions(self) -> int:
        return len(self.weights)

    def region(self, obs: Array) -> Array:
        return obs


@struct
class Table:
    """A separate value for each state, starting at 0."""

    def init(self, key: Array, space: Space, outputs: int) -> TableFunction:
        if not isinstance(space, Discrete):
            raise InputError("A table needs discrete observations. Use approximator=linear here.")
        return TableFunction(jnp.zeros((space.size, outputs)))
