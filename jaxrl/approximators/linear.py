"""Weighted sums of features."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.approximators.protocols import Function
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, Space, as_vector
from jaxrl.core.structs import struct

Features = Callable[[Any], Array]


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """1, then a state's coordinates, or the observation with each entry's usual range scaled to −1 to 1."""

    space: Space

    def __call__(self, obs: Any) -> Array:
        if not isinstance(self.space, Discrete):
            return jnp.concatenate([jnp.ones(1), as_vector(self.space, obs, rescale=True)])
        if self.space.coordinates is None:
            raise InputError("These states have no coordinates. Use approximator=table, or give Linear your features.")
        return jnp.concatenate([jnp.ones(1), self.space.coordinates[obs]])


@struct
class LinearFunction(Function):
    """θ · x(s) + `offset`, with `weights` as θ, [feature, output]. `add_gradient` leaves the offset as it is."""

    weights: Array
    features: Features = fields.static()
    offset: Array | None = None

    def __call__(self, obs: Any) -> Array:
        # Not `@`, which a GPU would round to TF32.
        values = jnp.sum(self._feature_column(obs) * self.weights, axis=0)
        return values if self.offset is None else values + self.offset

    def add_gradient(self, obs: Any, output: Array | int, amount: ArrayLike) -> "LinearFunction":
        is_output = jnp.arange(self.weights.shape[1])[None] == output
        change = jnp.where(is_output, amount * self._feature_column(obs), 0)
        return dataclasses.replace(self, weights=self.weights + change)

    def squared_gradient_norm(self, obs: Any, output: Array | int) -> Array:
        return jnp.sum(self._feature_column(obs) ** 2)

    def with_initial_value(self, value: ArrayLike) -> "LinearFunction":
        # No weights need give a constant, since the user's features may lack one.
        return dataclasses.replace(self, offset=jnp.asarray(value, self.weights.dtype))

    def _feature_column(self, obs: Any) -> Array:
        return jnp.asarray(self.features(obs), self.weights.dtype).reshape(-1, 1)


def _as_vector(numbers: Any) -> np.ndarray:
    return np.asarray_chkfinite(numbers, float).reshape(len(numbers))


@struct
class Linear:
    """f(s) = θ · x(s)."""

    features: Features | None = fields.static(
        None, "x, a function of the observation. By default 1 and its coordinates."
    )
    weights: Any = fields.field(
        None, "θ at the start. By default 0.", fields.Converted("a list of numbers", _as_vector)
    )

    def init(self, key: Array, space: Space, outputs: int) -> LinearFunction:
        features = self.features or Coordinates(space)
        count = jax.eval_shape(lambda obs: jnp.asarray(features(obs)), space.example).size
        if self.weights is not None and len(self.weights) != count:
            raise InputError(f"weights must be {count} numbers, one for each feature, not {len(self.weights)}.")
        weights = jnp.zeros(count) if self.weights is None else jnp.asarray(self.weights)
        return LinearFunction(jnp.tile(weights[:, None], (1, outputs)), features)
