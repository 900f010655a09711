"""Differentiable policies over any approximator."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.approximators.choice import default_approximator
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.core import fields
from jaxrl.core.distributions import Gaussian, Softmax
from jaxrl.core.experience import Observation
from jaxrl.core.spaces import ActionSpace, Discrete, Space
from jaxrl.core.structs import struct
from jaxrl.rules.legal import masked

_INITIAL_LOG_STD = -0.7


@struct
class StochasticPolicy:
    """π(a | s) ∝ exp(β · h(s, a)) over the legal actions, or if they are continuous a ~ N(h(s), (σ / β)²).

    `function` is h. A continuous action is measured in half the width of its range, from the middle. `log_std` is
    log σ, which is learned too, or None for discrete actions.
    """

    function: Function
    log_std: Array | None
    actions: ActionSpace = fields.static()

    def __call__(self, obs: Observation, beta: ArrayLike = 1.0) -> Softmax | Gaussian:
        return self._distribution(self.function(obs.value), obs.legal, beta)

    def on_batch(self, observations: Observation) -> Softmax | Gaussian:
        """The distributions for [batch, ...], stacked."""
        return jax.vmap(self._distribution)(self.function.on_batch(observations.value), observations.legal)

    def score(
        self, obs: Observation, action: Array, beta: ArrayLike = 1.0, *, steadied: bool = False
    ) -> "StochasticPolicy":
        """∇θ log π(a | s)

        For continuous actions, its part for h grows as 1 / σ. So with a fixed rate, h would take ever larger steps as
        the policy became surer. If `steadied`, that part is multiplied by (σ / σ₀)² once σ is below its start, σ₀.
        """

        def log_probability(policy: StochasticPolicy) -> Array:
            outputs = policy.function(obs.value)
            if steadied and self.log_std is not None:
                shares = jnp.minimum(1, jnp.exp(2 * (self.log_std.ravel() - _INITIAL_LOG_STD)))
                # The same values, with only these shares of their gradient.
                fixed = jax.lax.stop_gradient(outputs)
                outputs = fixed + shares * (outputs - fixed)
            return policy._distribution(outputs, obs.legal, beta).log_probability(action)

        return jax.grad(log_probability)(self)

    def _distribution(self, outputs: Array, legal: Array | None, beta: ArrayLike = 1.0) -> Softmax | Gaussian:
        if isinstance(self.actions, Discrete):
            return Softmax.of(masked(outputs * beta, legal))
        centre, half_width = map(jnp.asarray, self.actions.centre_and_half_width)
        mean = centre + half_width * outputs.reshape(self.actions.shape)
        return Gaussian(mean, jnp.log(half_width / beta) + self.log_std)  # type: ignore[operator]


def build_policy(
    approximator: Approximator | None, key: Array, observations: Space, actions: ActionSpace
) -> StochasticPolicy:
    function = (approximator or default_approximator(observations)).init(key, observations, actions.size)
    log_std = None if isinstance(actions, Discrete) else jnp.full(actions.shape, _INITIAL_LOG_STD, float)
    return StochasticPolicy(function, log_std, actions)
