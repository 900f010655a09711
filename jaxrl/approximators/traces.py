"""Eligibility traces: directions in the space of a function's parameters, with x = ∇θ f(s) as the features.

If f is linear in θ, x does not depend on θ. A trace is then itself such a function, and a table's stays sparse.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.networks import has_network
from jaxrl.approximators.protocols import Function
from jaxrl.rules import trees


def extended(trace: Function, function: Any, obs: Array, amount: Any) -> Function:
    """z + amount · x"""
    return (
        trees.added(trace, function.slope(obs, 0), amount)
        if has_network(function)
        else trace.add_gradient(obs, 0, amount)
    )


def dutch(trace: Function, function: Function, obs: Array, step_size: Any) -> Function:
    """z + α · (1 − z · x) · x: the trace under which updates made now equal those made with hindsight."""
    along = jax.jvp(lambda f: f(obs), (function,), (trace,))[1] if has_network(function) else trace(obs)
    return extended(trace, function, obs, step_size * (1 - along[0]))


def foreseen(draft: Function, function: Function, obs: Array) -> Array:
    """The value of `draft`, to first order about `function`."""
    if not has_network(function):
        return draft(obs)[0]
    value, change = jax.jvp(lambda f: f(obs)[0], (function,), (trees.added(draft, function, -1),))
    return value + change


def faded(trace: Any, ended: Array, factor: Any) -> Any:
    return trees.scaled(trace, jnp.where(ended, 0, factor))
