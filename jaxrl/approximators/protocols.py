"""What update rules ask of an approximator."""

from typing import Protocol, Self

import jax
from jax import Array

from jaxrl.core.spaces import Space


class Function(Protocol):
    """f(obs; θ) with values [output]. It is a pytree whose leaves are θ, so `jax.grad` gives another."""

    def __call__(self, obs: Array) -> Array: ...

    def add_gradient(self, obs: Array, output: Array | int, amount: Array | float) -> Self:
        """θ ← θ + amount · ∇θ f(obs)[output]"""

    def sensitivity(self, obs: Array, output: Array | int) -> Array | float:
        """‖∇θ f(obs)[output]‖²: how far a nudge of 1 moves that value."""

    @property
    def regions(self) -> int:
        """The number of parts of the observation space in which visits are counted apart."""

    def region(self, obs: Array) -> Array | int: ...


class Approximator(Protocol):
    """A family of functions: a frozen pytree of its hyperparameters."""

    def init(self, key: Array, space: Space, outputs: int) -> Function: ...


def on_batch(function: Function, observations: Array) -> Array:
    """[batch, ...] to [batch, output]. A function may have a faster way than `vmap`."""
    return function.on_batch(observations) if hasattr(function, "on_batch") else jax.vmap(function)(observations)
