"""Adam, with rates that may be traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.core import fields
from jaxrl.core.protocols import TrainingOnly
from jaxrl.core.structs import with_leaves
from jaxrl.rules import trees

_LARGE = 2048


def clip_field(default: float) -> Any:
    return fields.positive(default, "The gradient is scaled down to at most this norm.")


def _adam() -> Any:
    import optax

    return optax.scale_by_adam()


def _gathered(tree: Any) -> tuple[list[Array], Callable[[Any], Any]]:
    """The small leaves as one vector and then the large ones, and the way back.

    Each array costs a kernel or two, and joining arrays costs a copy.
    """
    leaves = jax.tree.leaves(tree)
    small, unravel = ravel_pytree([leaf for leaf in leaves if leaf.size < _LARGE])

    def scattered(arrays: Any) -> Any:
        sources = iter(unravel(arrays[0])), iter(arrays[1:])
        return with_leaves(tree, [next(sources[leaf.size >= _LARGE]) for leaf in leaves])

    return [small, *(leaf for leaf in leaves if leaf.size >= _LARGE)], scattered


class OptimiserState(NamedTuple):
    """Parameters, and Adam's memory of their gradients."""

    parameters: Any
    moments: TrainingOnly

    @classmethod
    def start(cls, parameters: Any) -> "OptimiserState":
        return cls(parameters, TrainingOnly(_adam().init(_gathered(parameters)[0])))

    def after(self, gradient: Any, rate: Any, most_norm: Any, ready: Array | bool = True) -> "OptimiserState":
        """One step down `gradient`. Until `ready` first holds, nothing changes."""
        slopes, scattered = _gathered(gradient)
        shrink = jnp.where(ready, jnp.minimum(1, most_norm / jnp.sqrt(trees.squared_norm(slopes))), 0)
        directions, moments = _adam().update(trees.scaled(slopes, shrink), self.moments.data)
        parameters = trees.added(self.parameters, scattered(directions), -rate)
        return OptimiserState(parameters, TrainingOnly(moments._replace(count=moments.count * ready)))
