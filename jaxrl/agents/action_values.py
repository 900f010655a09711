"""The action values that Q-learning and SARSA learn."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.approximators import Approximator, Estimate
from jaxrl.core import fields
from jaxrl.core.experience import Observation
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment
from jaxrl.rules import masked
from jaxrl.rules.schedules import Rate


def double_field() -> Any:
    return fields.flag(False, "Keep two estimates, each choosing the action that the other values, against bias.")


@struct
class ActionValues:
    """Q(s, ·), with −∞ for illegal actions, and the visits N(s, ·).

    Double learning has two `copies` of Q, side by side in the outputs of one estimate.
    """

    estimate: Estimate
    actions: Discrete = fields.static()
    copies: int = fields.static()

    @classmethod
    def start(
        cls,
        key: Array,
        env: Environment,
        approximator: Approximator | None,
        *,
        double: bool,
        initial_value: float | None,
        count_visits: bool,
    ) -> "ActionValues":
        actions = discrete(env.action_space, "Learning action values")
        copies = 2 if double else 1
        estimate = Estimate.start(
            approximator,
            key,
            env.observation_space,
            outputs=copies * actions.size,
            initial_value=initial_value,
            count_visits=count_visits,
        )
        return cls(estimate, actions, copies)

    def resume(self, fresh: Self) -> Self:
        return dataclasses.replace(fresh, estimate=self.estimate.resume(fresh.estimate))

    def __call__(self, obs: Observation) -> Array:
        """The mean of the copies, [action]."""
        return masked(self._by_copy(obs).mean(axis=0), obs.legal)

    def of_copy(self, copy: Array | int, obs: Observation) -> Array:
        """[action]"""
        return masked(self._by_copy(obs)[copy], obs.legal)

    def value(self, copy: Array | int, obs: Observation, action: Array) -> Array:
        """Q(s, a)"""
        return self.estimate(obs.value)[self._output(copy, action)]

    def visits(self, obs: Observation) -> Array | None:
        """N(s, ·) of the copy that was updated more, or None if visits are not counted."""
        counts = self.estimate.visits(obs.value)
        return None if counts is None else counts.reshape(self.copies, -1).max(axis=0)

    def draw_copies(self, key: Array) -> tuple[Array | int, Array | int]:
        """The copy to update, and the other one. Without double learning they are the same."""
        if self.copies == 1:
            return 0, 0
        copy = jax.random.bernoulli(key).astype(jnp.int32)
        return copy, 1 - copy

    def count_visit(self, copy: Array | int, obs: Observation, action: Array, rate: Rate) -> tuple[Self, Array]:
        """N(s, a) ← N(s, a) + 1, and then the step size α(N(s, a))."""
        estimate, step_size = self.estimate.count_visit(obs.value, rate, self._output(copy, action))
        return dataclasses.replace(self, estimate=estimate), step_size

    def add(self, copy: Array | int, obs: Observation, action: Array, amount: Array) -> Self:
        """Q(s, a) ← Q(s, a) + amount, or with features or a network θ ← θ + amount · ∇θ Q(s, a)."""
        return dataclasses.replace(self, estimate=self.estimate.add(obs.value, amount, self._output(copy, action)))

    def _by_copy(self, obs: Observation) -> Array:
        return self.estimate(obs.value).reshape(self.copies, -1)

    def _output(self, copy: Array | int, action: Array) -> Array:
        return copy * self.actions.size + action
