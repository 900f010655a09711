"""Adam, with rates that may be traced."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.core import fields
from jaxrl.rules import trees


def clip_field(default: float) -> Any:
    return fields.positive(default, "The gradient is scaled down to at most this norm.")


def _adam() -> Any:
    import optax

    return optax.scale_by_adam()


class Descent(NamedTuple):
    """Parameters, and Adam's memory of their gradients."""

    parameters: Any
    moments: Any

    @classmethod
    def start(cls, parameters: Any) -> "Descent":
        return cls(parameters, _adam().init(ravel_pytree(parameters)[0]))

    def after(self, gradient: Any, rate: Any, most_norm: Any, ready: Array | bool = True) -> "Descent":
        """One step down `gradient`. Until `ready` first holds, nothing changes."""
        # As one vector, a step is a few kernels rather than a few for each layer.
        slope, unravel = ravel_pytree(gradient)
        shrink = jnp.where(ready, jnp.minimum(1, most_norm / jnp.linalg.norm(slope)), 0)
        direction, moments = _adam().update(shrink * slope, self.moments)
        return Descent(
            trees.added(self.parameters, unravel(direction), -rate), moments._replace(count=moments.count * ready)
        )
