"""What update rules ask of an approximator."""

from typing import Protocol, Self

from jax import Array

from jaxrl.core.spaces import Space


class Function(Protocol):
    """f(obs; θ) with values [output]. It is a pytree whose leaves are θ, so `jax.grad` gives another."""

    def __call__(self, obs: Array) -> Array: ...

    def nudged(self, obs: Array, output: Array | int, amount: Array | float) -> Self:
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
