"""Passive temporal-difference learning."""

import dataclasses
from typing import Any, ClassVar

from jax import Array

from jaxrl import approximators
from jaxrl.agents import given
from jaxrl.approximators import Approximator, Estimate
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import struct
from jaxrl.rules import schedules
from jaxrl.rules.schedules import Harmonic, Rate


@struct
class TD:
    """Learns the utilities of a fixed policy from each transition.

    U(s) ← U(s) + α(N(s)) · (r + γ U(s′) − U(s))
    """

    learning_rate: Rate = schedules.rate(Harmonic(60), "α. A schedule counts the visits to each state.")
    policy: Any = given.policy_field()
    approximator: Approximator | None = approximators.approximator("The form of U.")
    passive: ClassVar[bool] = True

    def prepare(self, env: Environment) -> "TD":
        return dataclasses.replace(self, policy=self.policy.fitted(env))

    def init(self, key: Array, env: Environment) -> Estimate:
        function = approximators.build(self.approximator, key, env.observation_space, 1)
        return Estimate.start(function, Discrete(1), schedules.is_scheduled(self.learning_rate))

    def act(self, key: Array, u: Estimate, obs: Array) -> Array:
        return self.policy(u, obs).sample(key)

    def update(self, key: Array, u: Estimate, step: Transition) -> Estimate:
        target = step.reward + step.discount * self.utility(u, step.next_obs)
        return u.towards(target, step.obs, 0, self.learning_rate)

    def utility(self, u: Estimate, obs: Array) -> Array:
        return u(obs)[0]
