"""One run's learned policy, as something to call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import as_distribution, tabulated
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, Space, discrete
from jaxrl.core.structs import is_traced, struct


@struct
class Policy:
    agent: Any
    learned: Any
    observations: Space = fields.static()
    actions: Space = fields.static()

    def __call__(self, obs: Any, key: Array | None = None) -> Array:
        """The likeliest action, or with a key a sampled one. `obs` may be a batch, a state's label, or a cell."""
        return self._over(_act, obs, key)

    def utility(self, obs: Any) -> Array:
        """The agent's estimate of U. `obs` may be a batch, a state's label, or a cell."""
        if not hasattr(self.agent, "utility"):
            raise InputError(f"{type(self.agent).__name__} does not estimate utilities.")
        return self._over(_utility, obs)

    def table(self) -> np.ndarray:
        """Over discrete states: actions, [state], or their probabilities, [state, action]."""
        discrete(self.observations, "A table", "states")
        return np.asarray(_table(self))

    def _over(self, function: Any, obs: Any, *rest: Any) -> Array:
        obs = self._checked(obs)
        batch = obs.shape[: obs.ndim - (not isinstance(self.observations, Discrete))]
        results = function(self, obs.reshape(-1, *obs.shape[len(batch) :]), *rest)
        return results.reshape(batch + results.shape[1:])

    def distribution(self, obs: Any) -> Any:
        """The distribution of the action for one observation."""
        agent, learned = jax.tree.map(jnp.asarray, (self.agent, self.learned))
        return as_distribution(agent.policy(learned, self._checked(obs)))

    def _checked(self, obs: Any) -> Any:
        space = self.observations
        if isinstance(space, Discrete) and (isinstance(obs, str) or (isinstance(obs, tuple) and space.coordinates)):
            obs = space.index(obs, "state")
        obs = jnp.asarray(obs) if is_traced(obs) else np.asarray(obs)
        if not isinstance(space, Discrete):
            if obs.shape[-1:] != (space.size,):
                raise InputError(f"An observation has {space.size} entries, but these have shape {obs.shape}.")
            return obs.astype(float)
        if obs.dtype.kind not in "iu" or not (is_traced(obs) or np.all((obs >= 0) & (obs < space.size))):
            raise InputError(f"A state is a label or a whole number from 0 to {space.size - 1}, not {obs}.")
        return obs


@jax.jit
def _act(policy: Policy, observations: Array, key: Array | None) -> Array:
    def one(obs: Array, key: Array | None) -> Array:
        choice = policy.distribution(obs)
        if key is None and callable(choice.mode):
            raise InputError(f"The mode of {type(choice).__name__} must be a property or a field, not a method.")
        return policy.actions.clip_and_check(choice.mode if key is None else choice.sample(key), obs)[0]

    return jax.vmap(one)(observations, None if key is None else jax.random.split(key, len(observations)))


@jax.jit
def _utility(policy: Policy, observations: Array) -> Array:
    return jax.vmap(lambda obs: policy.agent.utility(policy.learned, obs))(observations)


@jax.jit
def _table(policy: Policy) -> Array:
    return tabulated(policy.distribution, policy.observations.size)
