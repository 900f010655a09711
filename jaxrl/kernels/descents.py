"""Gradient steps on one minibatch after another. `descent_kernel` has a kernel that may replace them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrl.kernels.parts import replaceable


class Objective(NamedTuple):
    """The mean of a loss over the samples of a minibatch.

    Attributes:
        predict: from the parameters and a minibatch to a prediction for each sample. If it comes from a
            perceptron, it must need no other sample.
        loss: from one prediction and its sample to the loss and any metrics.
    """

    predict: Callable[[Any, Any], Any]
    loss: Callable[[Any, Any], tuple[Array, dict[str, Array]]]

    def mean_loss(self, parameters: Any, minibatch: Any) -> tuple[Array, dict[str, Array]]:
        """And the means of the metrics with the loss among them."""
        losses, metrics = jax.vmap(self.loss)(self.predict(parameters, minibatch), minibatch)
        means = jax.tree.map(jnp.mean, metrics | {"loss": losses})
        return means["loss"], means


class StepRule(Protocol):
    """How gradients become changes to the parameters."""

    @property
    def is_elementwise(self) -> bool:
        """Whether it treats each parameter alone, given the gradient's norm.

        It then takes any list of arrays. Its moments are scalars, and lists like that one.
        """

    def grouped(self, tree: Any) -> tuple[Any, Callable[[Any], Any]]:
        """The arrays that it works on, and a function that makes a tree like this one from such arrays."""

    def changes(self, gradients: Any, squared_norm: Array, parameters: Any, moments: Any) -> tuple[Any, Any]:
        """What to add to the grouped parameters, and the next moments."""


class Descent(NamedTuple):
    """`metrics` are means over all the minibatches. `squared_norms` are those of the gradients, [minibatch]."""

    parameters: Any
    moments: Any
    metrics: dict[str, Array]
    squared_norms: Array


@replaceable
def descend(objective: Objective, rule: StepRule, parameters: Any, moments: Any, minibatches: Any) -> Descent:
    """One gradient step on each of `minibatches`, [minibatch, sample, ...], in turn."""

    def step(carry: tuple[Any, Any], minibatch: Any) -> tuple[tuple[Any, Any], Any]:
        parameters, moments = carry
        gradient, metrics = jax.grad(objective.mean_loss, has_aux=True)(parameters, minibatch)
        parameters, moments, squared_norm = apply_gradient(rule, gradient, parameters, moments)
        return (parameters, moments), (metrics, squared_norm)

    (parameters, moments), records = lax.scan(step, (parameters, moments), minibatches)
    metrics, squared_norms = records
    return Descent(parameters, moments, jax.tree.map(jnp.mean, metrics), squared_norms)


def apply_gradient(rule: StepRule, gradient: Any, parameters: Any, moments: Any) -> tuple[Any, Any, Array]:
    """The next parameters and moments, and the gradient's squared norm."""
    gradients, ungroup = rule.grouped(gradient)
    arrays, _ = rule.grouped(parameters)
    squared_norm = optax.tree.norm(gradients, squared=True)
    changes, moments = rule.changes(gradients, squared_norm, arrays, moments)
    return optax.apply_updates(parameters, ungroup(changes)), moments, squared_norm
