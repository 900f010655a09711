"""Direct utility estimation."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.agents import fixed_policy
from jaxrl.approximators import Approximator, Estimate, Function, traces
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import schedules, trees
from jaxrl.rules.schedules import Harmonic, Rate


class State(NamedTuple):
    u: Estimate
    draft: Function  # what U would become if the episode ended now
    trace: Function


@struct
class Direct:
    """Learns the utilities of a fixed policy from the reward-to-go G of every visit.

        θ ← θ + α(N(s)) · (G − U(s)) · ∇θ U(s)

    This is the Widrow–Hoff rule, and on a table with α(n) = 1/n the sample mean. A trace gives exactly the result of
    applying it to each visit in turn when the episode ends, without storing the episode (van Hasselt and Sutton,
    2015). An episode that the time limit cuts short counts U of its last state as the rest of G.
    """

    learning_rate: Rate = schedules.rate(Harmonic(1), "α. A schedule counts the visits to each state.")
    policy: Any = fixed_policy.policy_field()
    approximator: Approximator | None = approximators.approximator("The form of U.")
    passive: ClassVar[bool] = True

    prepare = fixed_policy.prepare
    act = fixed_policy.act

    def init(self, key: Array, env: Environment) -> State:
        u = Estimate.start(self.approximator, key, env.observation_space, 1, schedules.is_scheduled(self.learning_rate))
        return State(u, u.function, trees.zeros_like(u.function))

    def update(self, key: Array, state: State, step: Transition) -> State:
        u, step_size = state.u.visited(step.obs, 0, self.learning_rate)
        trace = traces.dutch(state.trace, u.function, step.obs, step_size)
        rest = jnp.where(step.truncated, step.discount * self.utility(state, step.next_obs), 0)
        value = traces.foreseen(state.draft, u.function, step.obs)
        draft = traces.extended(state.draft, u.function, step.obs, -step_size * value)
        draft = trees.added(draft, trace, step.reward + rest)
        return State(
            u.holding(trees.where(step.ended, draft, u.function)), draft, traces.faded(trace, step.ended, step.discount)
        )

    def utility(self, state: State, obs: Array) -> Array:
        return state.u(obs)[0]
