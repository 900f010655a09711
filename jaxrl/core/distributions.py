"""What a policy gives for one observation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.errors import InputError
from jaxrl.core.structs import struct


@struct
class Categorical:
    """A choice in proportion to non-negative `weights`, [option]. They need not sum to 1."""

    weights: Array

    @property
    def probabilities(self) -> Array:
        return self.weights / self.weights.sum()

    @property
    def mode(self) -> Array:
        return jnp.argmax(self.weights).astype(jnp.int32)

    def sample(self, key: Array) -> Array:
        # One uniform number, where `jax.random.categorical` draws one per option and takes two logarithms of each.
        cumulative = jnp.cumsum(self.weights)
        point = jax.random.uniform(key, dtype=jnp.float32) * cumulative[-1]
        return jnp.sum(point >= cumulative[:-1], dtype=jnp.int32)


@struct
class Softmax(Categorical):
    """A choice in proportion to exp(logits), [option]. Make one with `of`."""

    logits: Array

    @classmethod
    def of(cls, logits: Array) -> "Softmax":
        shifted = logits - lax.stop_gradient(logits).max()
        return cls(jnp.exp(shifted), shifted)

    def log_probability(self, option: Array) -> Array:
        # A select, because the gradient of indexing is a scatter, which is slow in a batch.
        chosen = jnp.sum(jnp.where(jnp.arange(len(self.logits)) == option, self.logits, 0))
        return chosen - jnp.log(self.weights.sum())

    @property
    def entropy(self) -> Array:
        total = self.weights.sum()
        return jnp.log(total) - jnp.sum(self.weights * jnp.where(self.weights > 0, self.logits, 0)) / total


@struct
class Gaussian:
    """Independent normal entries, with means `mode` and standard deviations exp(`log_std`)."""

    mode: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        return self.mode + jnp.exp(self.log_std) * jax.random.normal(key, self.mode.shape, self.mode.dtype)

    def log_probability(self, value: Array) -> Array:
        standard = (value - self.mode) * jnp.exp(-self.log_std)
        return -jnp.sum(standard**2 / 2 + self.log_std + math.log(2 * math.pi) / 2)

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


def as_distribution(choice: Any) -> Any:
    """A deterministic policy may give its action bare."""
    return choice if hasattr(choice, "sample") else Deterministic(jnp.asarray(choice))


def checked_sample(choice: Any, key: Array) -> Array:
    """A sample, or the illegal action −1 if a `Categorical`'s weights are not weights."""
    choice = as_distribution(choice)
    if not isinstance(choice, Categorical):
        return choice.sample(key)
    total = choice.weights.sum()
    return jnp.where(jnp.all(choice.weights >= 0) & (total > 0) & (total < jnp.inf), choice.sample(key), -1)


def tabulated(policy: Callable[[Array], Any], states: int) -> Array:
    """A policy over discrete states as actions, [state], or as their probabilities, [state, action]."""

    def row(obs: Array) -> Array:
        choice = as_distribution(policy(obs))
        if isinstance(choice, Deterministic):
            return choice.mode
        if not hasattr(choice, "probabilities"):
            raise InputError(f"To be scored exactly, a policy's {type(choice).__name__} needs `probabilities`.")
        if isinstance(choice, Categorical):
            # Weights that are all negative, as logarithms of probabilities are, would divide out to positive ones.
            return jnp.where(choice.weights < 0, choice.weights, choice.probabilities)
        return choice.probabilities

    return jax.vmap(row)(jnp.arange(states, dtype=jnp.int32))


def log_probabilities(choices: Any, actions: Array) -> Array:
    """For stacked distributions, and an action for each."""
    return jax.vmap(lambda choice, action: choice.log_probability(action))(choices, actions)
