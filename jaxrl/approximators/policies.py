"""Differentiable policies over any approximator."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.choice import build
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.core import fields
from jaxrl.core.distributions import Softmax
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct


@struct
class SoftmaxPolicy:
    """π(a | s) ∝ exp(β · h(s, a)), over the available actions."""

    preferences: Function
    actions: Discrete = fields.static()

    def __call__(self, obs: Array, beta: Any = 1.0) -> Softmax:
        return Softmax.of(jnp.where(self.actions.allowed(obs), beta * self.preferences(obs), -jnp.inf))


def build_policy(chosen: Approximator | None, key: Array, env: Environment) -> SoftmaxPolicy:
    actions = discrete(env.action_space, "A softmax policy")
    return SoftmaxPolicy(build(chosen, key, env.observation_space, actions.size), actions)
