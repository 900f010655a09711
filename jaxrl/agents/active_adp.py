"""Active adaptive dynamic programming."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.agents.model import Model, outcomes_field
from jaxrl.agents.resuming import kept_if_needed
from jaxrl.core import fields
from jaxrl.core.arrays import max_over_last_axis
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import masked
from jaxrl.rules.exploration import (
    Exploration,
    Optimistic,
    at_step,
    exploration_field,
    first_step,
    next_step,
    optimistic_values,
)

_STATES_PER_STEP = 32


@struct
class State:
    model: Model
    utilities: Array  # U⁺, [state]
    next_to_back_up: Array  # the first of the states whose turn comes at the next step
    actions: Discrete = fields.static()
    step: Array | None = None  # the number of the next step, from 1, if the exploration has a schedule

    def q(self, obs: Observation) -> Array:
        """Σ P(s′ | s, a) · (R + γ U⁺(s′)), [action]."""
        return masked(self.model.rows(obs.value).action_values(self.utilities), obs.legal)


@struct
class ActiveADP(Agent[State]):
    """Learns a model by counting, plans in it after every step, and acts on the plan.

        U⁺(s) ← maxₐ f(Σ P(s′ | s, a) · (R(s, a, s′) + γ U⁺(s′)), N(s, a))

    f is the exploration function of optimistic exploration, and under any other rule f(u, n) = u. Each step backs up
    the state just left and the next 32 states in turn, `sweeps` times over. So a step costs the same in a world of any
    size, and loops in the model cannot stall it.
    """

    exploration: Exploration = exploration_field(Optimistic())
    sweeps: int = fields.whole(4, "Rounds of value iteration after each step.", 1)
    outcomes: int | None = outcomes_field()

    is_off_policy = True

    def init(self, key: Array, env: Environment) -> State:
        model = Model.empty(env, self.outcomes)
        actions = discrete(env.action_space, "ADP")
        return State(
            model, jnp.zeros(len(model.counts)), jnp.zeros((), jnp.int32), actions, first_step(self.exploration)
        )

    def resume(self, learned: State, fresh: State) -> State:
        return dataclasses.replace(learned, step=kept_if_needed(learned.step, fresh.step))

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        return (
            at_step(self.exploration, state.step).choose(state.q(obs), state.model.rows(obs.value).visits).sample(key)
        )

    def update(self, key: Array, state: State, step: Transition) -> State:
        model = state.model.add(step)
        count = len(state.utilities)
        backs_up_all = count <= _STATES_PER_STEP
        if backs_up_all:
            states = jnp.arange(count)
            rows = model
        else:
            states = jnp.append((state.next_to_back_up + jnp.arange(_STATES_PER_STEP)) % count, step.obs.value)
            rows = model.rows(states)
        backups = rows.backups()
        legal = model.legal_actions(state.actions, states)

        def sweep(_: Array, utilities: Array) -> Array:
            q = optimistic_values(self.exploration, masked(backups(utilities), legal), rows.visits)
            return max_over_last_axis(q) if backs_up_all else utilities.at[states].set(max_over_last_axis(q))

        utilities = lax.fori_loop(0, self.sweeps, sweep, state.utilities)
        next_to_back_up = (state.next_to_back_up + _STATES_PER_STEP) % count
        return State(model, utilities, next_to_back_up, state.actions, next_step(state.step))

    def policy(self, state: State, obs: Observation) -> Array:
        return jnp.argmax(state.q(obs))

    def utility(self, state: State, obs: Observation) -> Array:
        return max_over_last_axis(state.q(obs))
