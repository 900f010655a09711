"""Weighted sums of features."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Space
from jaxrl.core.structs import struct

Features = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """1, then a state's coordinates, or the observation with each entry's usual range scaled to −1 to 1."""

    space: Space

    def __call__(self, obs: Array) -> Array:
        if isinstance(self.space, Box):
            return jnp.concatenate([jnp.ones(1), self.space.normalise(obs)])
        if self.space.coordinates is None:
            raise InputError("These states have no coordinates. Use approximator=table, or give Linear your features.")
        return jnp.concatenate([jnp.ones(1), self.space.coordinates[obs]])


@struct
class LinearFunction:
    weights: Array  # [feature, output]
    features: Features = fields.static()

    def __call__(self, obs: Array) -> Array:
        # Not `@`, which a GPU would round to TF32.
        return jnp.sum(self._inputs(obs) * self.weights, axis=0)

    def add_gradient(self, obs: Array, output: Array | int, amount: Array | float) -> "LinearFunction":
        chosen = jnp.arange(self.weights.shape[1])[None] == output
        return LinearFunction(self.weights + jnp.where(chosen, amount * self._inputs(obs), 0), self.features)

    def sensitivity(self, obs: Array, output: Array | int) -> Array:
        return jnp.sum(self._inputs(obs) ** 2)

    def _inputs(self, obs: Array) -> Array:
        return jnp.asarray(self.features(obs), self.weights.dtype).reshape(-1, 1)

    @property
    def regions(self) -> int:
        return 1

    def region(self, obs: Array) -> int:
        return 0


def _vector(numbers: Any) -> Any:
    return np.asarray_chkfinite(numbers, float).reshape(len(numbers))


@struct
class Linear:
    """f(s) = θ · x(s)."""

    features: Features | None = fields.static(
        None, "x, a function of the observation. By default 1 and its coordinates."
    )
    weights: Any = fields.field(None, "θ at the start. By default 0.", fields.Converted("a list of numbers", _vector))

    def init(self, key: Array, space: Space, outputs: int) -> LinearFunction:
        features = self.features or Coordinates(space)
        count = jax.eval_shape(lambda obs: jnp.asarray(features(obs)), space.example).size
        if self.weights is not None and len(self.weights) != count:
            raise InputError(f"weights must be {count} numbers, one for each feature, not {len(self.weights)}.")
        start = jnp.zeros(count) if self.weights is None else jnp.asarray(self.weights)
        return LinearFunction(jnp.tile(start[:, None], (1, outputs)), features)
