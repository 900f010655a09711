"""What a policy gives for one observation."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.errors import InputError
from jaxrl.core.structs import struct


class Distribution(Protocol):
    """Over one action. To be scored exactly, one over discrete actions also needs `probabilities`, [action]."""

    @property
    def mode(self) -> Array: ...

    def sample(self, key: Array) -> Array: ...


@struct
class Categorical:
    """A choice in proportion to non-negative `weights`, [action]. They need not sum to 1."""

    weights: Array

    @property
    def probabilities(self) -> Array:
        return self.weights / self.weights.sum()

    @property
    def mode(self) -> Array:
        return jnp.argmax(self.weights).astype(jnp.int32)

    def sample(self, key: Array) -> Array:
        # One uniform number, where `jax.random.categorical` draws one per action and takes two logarithms of each.
        cumulative = jnp.cumsum(self.weights)
        point = jax.random.uniform(key, dtype=jnp.float32) * cumulative[-1]
        return jnp.sum(point >= cumulative[:-1], dtype=jnp.int32)


@struct
class Softmax(Categorical):
    """A choice in proportion to exp(logits), [action], where −∞ rules an action out. Make one with `of`."""

    logits: Array

    @classmethod
    def of(cls, logits: Array) -> "Softmax":
        shifted = logits - lax.stop_gradient(logits).max()
        return cls(jnp.exp(shifted), shifted)

    def log_probability(self, action: Array) -> Array:
        # A select, because the gradient of indexing is a scatter, which is slow in a batch.
        chosen = jnp.sum(jnp.where(jnp.arange(len(self.logits)) == action, self.logits, 0))
        return chosen - jnp.log(self.weights.sum())

    @property
    def entropy(self) -> Array:
        total = self.weights.sum()
        return jnp.log(total) - jnp.sum(self.weights * jnp.where(self.weights > 0, self.logits, 0)) / total


@struct
class Gaussian:
    """Independent normal entries, with means `mode` and standard deviations exp(`log_std`), both of one shape."""

    mode: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        return self.mode + jnp.exp(self.log_std) * jax.random.normal(key, self.mode.shape, self.mode.dtype)

    def log_probability(self, action: Array) -> Array:
        standardised = (action - self.mode) * jnp.exp(-self.log_std)
        return -jnp.sum(standardised**2 / 2 + self.log_std + math.log(2 * math.pi) / 2)

    @property
    def entropy(self) -> Array:
        return jnp.sum(self.log_std + math.log(2 * math.pi * math.e) / 2)


@struct
class Uniform:
    """Uniform from `low` to `high`."""

    low: Array
    high: Array

    @property
    def mode(self) -> Array:
        return (self.low + self.high) / 2

    def sample(self, key: Array) -> Array:
        return jax.random.uniform(key, self.low.shape, minval=self.low, maxval=self.high)


@struct
class Deterministic:
    """One action, always."""

    mode: Array

    def sample(self, key: Array) -> Array:
        return self.mode


def as_distribution(returned: Any) -> Distribution:
    """Adapts what a user's policy returned, which may be a bare action."""
    return returned if hasattr(returned, "sample") else Deterministic(jnp.asarray(returned))


def as_table_row(returned: Any) -> Array:
    """Adapts what a user's policy returned for exact scoring: an action, or probabilities, [action]."""
    distribution = as_distribution(returned)
    if isinstance(distribution, Deterministic):
        return distribution.mode
    if isinstance(distribution, Categorical):
        # Weights that are all negative, as logarithms of probabilities are, would divide out to positive ones.
        return jnp.where(distribution.weights < 0, distribution.weights, distribution.probabilities)
    if not hasattr(distribution, "probabilities"):
        raise InputError(f"To be scored exactly, a policy's {type(distribution).__name__} needs `probabilities`.")
    return distribution.probabilities


def summaries_of(distribution: Distribution) -> list[Array]:
    """Those of `mode` and `probabilities` that a user's distribution has, as values and not as methods."""
    members = (getattr(distribution, name, None) for name in ("mode", "probabilities"))
    return [member for member in members if member is not None and not callable(member)]


def checked_sample(returned: Any, key: Array) -> Array:
    """A sample, or the illegal action −1 if a `Categorical`'s weights are negative, all 0 or not finite."""
    distribution = as_distribution(returned)
    if not isinstance(distribution, Categorical):
        return distribution.sample(key)
    total = distribution.weights.sum()
    is_valid = jnp.all(distribution.weights >= 0) & (total > 0) & (total < jnp.inf)
    return jnp.where(is_valid, distribution.sample(key), -1)


def log_probabilities(distributions: Softmax | Gaussian, actions: Array) -> Array:
    """For stacked distributions, and an action for each, [batch]."""
    return jax.vmap(lambda distribution, action: distribution.log_probability(action))(distributions, actions)


def entropies(distributions: Softmax | Gaussian) -> Array:
    """For stacked distributions, [batch]."""
    return jax.vmap(lambda distribution: distribution.entropy)(distributions)
