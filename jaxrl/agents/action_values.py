"""The action values that Q-learning and SARSA learn."""

import dataclasses
from typing import Any, Self

from jax import Array

from jaxrl.approximators import Approximator, Estimate
from jaxrl.core import fields
from jaxrl.core.experience import Observation, Transition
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

    def of_copy(self, obs: Observation, copy: Array | int) -> Array:
        """[action]"""
        return masked(self._by_copy(obs)[copy], obs.legal)

    def value(self, obs: Observation, action: Array, copy: Array | int = 0) -> Array:
        """Q(s, a)"""
        return self.estimate(obs.value)[self._output(copy, action)]

    def visits(self, obs: Observation) -> Array | None:
        """N(s, ·) of the copy that was updated more, or None if visits are not counted."""
        counts = self.estimate.visits(obs.value)
        return None if counts is None else counts.reshape(self.copies, -1).max(axis=0)

    def count_visit(self, obs: Observation, action: Array, copy: Array | int = 0) -> Self:
        """N(s, a) ← N(s, a) + 1"""
        return dataclasses.replace(self, estimate=self.estimate.count_visit(obs.value, self._output(copy, action)))

    def step_size(self, rate: Rate, obs: Observation, action: Array, copy: Array | int = 0) -> Array:
        """α(N(s, a))"""
        return self.estimate.step_size(rate, obs.value, self._output(copy, action))

    def add(self, obs: Observation, action: Array, amount: Array, copy: Array | int = 0) -> Self:
        """Q(s, a) ← Q(s, a) + amount, or with features or a network θ ← θ + amount · ∇θ Q(s, a)."""
        return dataclasses.replace(self, estimate=self.estimate.add(obs.value, amount, self._output(copy, action)))

    def move_copy_towards(self, copy: Array, target: Array, step: Transition, rate: Rate) -> Self:
        """For double learning: Q(s, a) ← Q(s, a) + α(N(s, a)) · (target − Q(s, a)), in one of the copies."""
        error = target - self.value(step.obs, step.action, copy)
        counted = self.count_visit(step.obs, step.action, copy)
        step_size = counted.step_size(rate, step.obs, step.action, copy)
        return counted.add(step.obs, step.action, step_size * error, copy)

    def _by_copy(self, obs: Observation) -> Array:
        return self.estimate(obs.value).reshape(self.copies, -1)

    def _output(self, copy: Array | int, action: Array) -> Array:
        return copy * self.actions.size + action
