"""Differentiable policies over any approximator."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.choice import build
from jaxrl.approximators.protocols import Approximator, Function, on_batch
from jaxrl.core import fields
from jaxrl.core.distributions import Gaussian, Softmax
from jaxrl.core.spaces import Discrete, Space
from jaxrl.core.structs import struct

_INITIAL_LOG_STD = -0.7


@struct
class StochasticPolicy:
    """π(a | s) ∝ exp(β · h(s, a)) over the available actions, or if they are continuous a ~ N(h(s), (σ / β)²).

    A continuous action is measured in half the width of its range, from the middle. σ is learned too.
    """

    function: Function
    log_std: Any  # [entry], or None for discrete actions
    actions: Space = fields.static()

    def __call__(self, obs: Array, beta: Any = 1.0) -> Any:
        return self._distribution(self.function(obs), obs, beta)

    def on_batch(self, observations: Array) -> Any:
        """The distributions for [batch, ...], stacked."""
        return jax.vmap(self._distribution)(on_batch(self.function, observations), observations)

    def _distribution(self, outputs: Array, obs: Array, beta: Any = 1.0) -> Any:
        if isinstance(self.actions, Discrete):
            return Softmax.of(jnp.where(self.actions.allowed(obs), beta * outputs, -jnp.inf))
        centre, reach = map(jnp.asarray, self.actions.centre_and_reach)
        return Gaussian(centre + reach * outputs, self.log_std + jnp.log(reach / beta))


def build_policy(chosen: Approximator | None, key: Array, observations: Space, actions: Space) -> StochasticPolicy:
    log_std = None if isinstance(actions, Discrete) else jnp.full(actions.size, _INITIAL_LOG_STD, float)
    return StochasticPolicy(build(chosen, key, observations, actions.size), log_std, actions)
