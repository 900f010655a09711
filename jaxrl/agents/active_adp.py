"""Active adaptive dynamic programming."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.agents import model
from jaxrl.agents.model import Model
from jaxrl.core import fields
from jaxrl.core.arrays import last_max
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.rules import exploration
from jaxrl.rules.exploration import Exploration, Optimistic, optimistic_values

_BLOCK = 32


@struct
class State:
    seen: Model
    utilities: Array  # [state]
    turn: Array  # the first state of the block to back up next
    actions: Discrete = fields.static()

    def rows(self, states: Array) -> Model:
        return jax.tree.map(lambda array: array[states], self.seen)

    def q(self, obs: Array) -> Array:
        return jnp.where(self.actions.allowed(obs), self.rows(obs).backups()(self.utilities), -jnp.inf)


@struct
class ActiveADP:
    """Learns a model by counting, plans in it after every step, and acts on the plan.

        U⁺(s) ← maxₐ f(Σ P(s′ | s, a) · (R(s, a, s′) + γ U⁺(s′)), N(s, a))

    f is the exploration rule's appraisal. Each step backs up the state just left and the next 32 states in turn,
    `sweeps` times over. So a step costs the same in a world of any size, and loops in the model cannot stall it.
    """

    exploration: Exploration = exploration.rule(Optimistic())
    sweeps: int = fields.whole(4, "Rounds of value iteration after each step.", 1)
    outcomes: int | None = model.outcomes_field()
    off_policy: ClassVar[bool] = True

    def init(self, key: Array, env: Environment) -> State:
        seen = Model.empty(env, self.outcomes)
        return State(seen, jnp.zeros(len(seen.counts)), jnp.zeros((), jnp.int32), discrete(env.action_space, "ADP"))

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return self.exploration.choose(state.q(obs), state.rows(obs).visits).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> State:
        seen, count = state.seen.after(step), len(state.utilities)
        chosen: Any = slice(None)
        if count > _BLOCK:
            chosen = jnp.append((state.turn + jnp.arange(_BLOCK)) % count, step.obs)
        rows = jax.tree.map(lambda array: array[chosen], seen)
        backups, allowed = rows.backups(), jax.vmap(state.actions.allowed)(jnp.arange(count)[chosen])

        def sweep(_: Array, utilities: Array) -> Array:
            q = optimistic_values(self.exploration, jnp.where(allowed, backups(utilities), -jnp.inf), rows.visits)
            return utilities.at[chosen].set(last_max(q)) if count > _BLOCK else last_max(q)

        return State(
            seen, lax.fori_loop(0, self.sweeps, sweep, state.utilities), (state.turn + _BLOCK) % count, state.actions
        )

    def policy(self, state: State, obs: Array) -> Array:
        return jnp.argmax(state.q(obs))

    def utility(self, state: State, obs: Array) -> Array:
        return state.q(obs).max()
