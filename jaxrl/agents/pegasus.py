"""Policy search on fixed random numbers."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.approximators import (
    Approximator,
    Linear,
    StochasticPolicy,
    Table,
    approximator_field,
    build_policy,
    default_approximator,
)
from jaxrl.core import fields, keys
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.spaces import leaf_spaces
from jaxrl.core.structs import is_traced, struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Scenarios
from jaxrl.interface.environment import Environment
from jaxrl.rules import returns, schedules
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at

_LONGEST_HORIZON = 500
# Each of a table's entries is judged only by the scenarios that pass through its state, so a table needs wider
# perturbations and more scenarios. Those can be short, since a policy that has not ended after a few steps for each
# state is probably going round in a loop.
_SPREAD, _TABLE_SPREAD = 0.2, 1.0
_SCENARIOS, _TABLE_SCENARIOS = 4, 16
_STEPS_PER_STATE = 3
_SHORTEST_TABLE_HORIZON = 30


class State(NamedTuple):
    actor: StochasticPolicy
    directions: Array  # d, [direction, parameter]
    scenario_key: Array  # the two words that all the scenarios' random numbers come from
    updates: Array


@struct
class Pegasus(Agent[State]):
    """Hill climbing on a return that is a deterministic function of the policy (Ng and Jordan, 2000).

    The random numbers of a few scenarios are drawn once, and every policy is judged on the same ones. Each update
    tries θ ± σ d for several random directions d, all in one batch, and steps along the empirical gradient:

        g = Σ_d (J(θ + σ d) − J(θ − σ d)) · d,    θ ← θ + α · g / rms(g)

    J is the mean discounted return of the scenarios. The final policy is deterministic. So is the one tried, unless it
    is a table: most deterministic tables never reach a goal, so a table's softmax is sampled on the fixed numbers.
    """

    learning_rate: Rate = schedules.rate(
        Harmonic(30, 0.3), "α, the typical change in a parameter. A schedule counts updates."
    )
    spread: float | None = fields.field(
        None,
        f"σ, the size of a perturbation. By default {_SPREAD:g}, or {_TABLE_SPREAD:g} for a table.",
        fields.Number(0, above_low=True),
    )
    directions: int = fields.whole(8, "Directions tried in each update.", 1, static=True)
    scenarios: int | None = fields.static(
        None,
        f"Episodes on which each policy is judged. By default {_SCENARIOS}, or {_TABLE_SCENARIOS} for a table.",
        fields.Number(1, whole=True),
    )
    horizon: int | None = fields.static(
        None,
        f"Steps in a scenario. By default the time limit, up to {_LONGEST_HORIZON}. For a table it is also at most "
        f"{_STEPS_PER_STATE} for each state, or {_SHORTEST_TABLE_HORIZON} if that is more.",
        fields.Number(1, whole=True),
    )
    approximator: Approximator | None = approximator_field("The form of the policy.", continuous="linear")

    def prepare(self, env: Environment) -> Self:
        limit = _LONGEST_HORIZON if is_traced(env.time_limit) else min(int(env.time_limit), _LONGEST_HORIZON)
        spread, scenarios = _SPREAD, _SCENARIOS
        approximator = self.approximator or default_approximator(env.observation_space, Linear())
        if isinstance(approximator, Table):
            spread, scenarios = _TABLE_SPREAD, _TABLE_SCENARIOS
            states = math.prod(part.size for part in leaf_spaces(env.observation_space))
            limit = min(limit, max(_STEPS_PER_STATE * states, _SHORTEST_TABLE_HORIZON))
        return dataclasses.replace(
            self,
            approximator=approximator,
            spread=spread if self.spread is None else self.spread,
            scenarios=self.scenarios or scenarios,
            horizon=self.horizon or limit,
        )

    @property
    def _batch_shape(self) -> tuple[int, int, int]:
        """Of the episodes of one update: [sign, direction, scenario]."""
        return 2, self.directions, self.scenarios or _SCENARIOS

    @property
    def collection(self) -> Scenarios:
        return Scenarios(self.horizon or _LONGEST_HORIZON, math.prod(self._batch_shape), self._scenario)

    def _scenario(self, state: State, index: Array) -> tuple[State, Array]:
        """The policy θ ± σ d that one environment of the batch follows, and its scenario's key."""
        is_minus, direction, scenario = jnp.unravel_index(index, self._batch_shape)
        spread = _SPREAD if self.spread is None else self.spread
        sign = 1 - 2 * is_minus
        perturbed = _add_to_parameters(state.actor, sign * spread * state.directions[direction])
        return state._replace(actor=perturbed), keys.key_at(state.scenario_key, scenario, 0, 0)

    def init(self, key: Array, env: Environment) -> State:
        actor_key, direction_key, scenario_key = jax.random.split(key, 3)
        actor = build_policy(self.approximator, actor_key, env.observation_space, env.action_space)
        directions = jax.random.normal(direction_key, (self.directions, optax.tree.size(actor.function)))
        return State(actor, directions, jax.random.bits(scenario_key, (2,), jnp.uint32), jnp.zeros((), jnp.int32))

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        distribution = state.actor(obs)
        return distribution.sample(key) if isinstance(self.approximator, Table) else distribution.mode

    def update(self, key: Array, state: State, step: Transition) -> State:
        discounts = jnp.cumprod(jnp.concatenate([jnp.ones_like(step.discount[:1]), step.discount[:-1]]), axis=0)
        discounted_returns = jnp.sum(discounts * step.reward, axis=0, where=returns.first_episode(step.ended))
        with_plus, with_minus = discounted_returns.reshape(self._batch_shape).mean(axis=2)
        gradient = jnp.sum((with_plus - with_minus)[:, None] * state.directions, axis=0)
        updates = saturating_increment(state.updates)
        change = value_at(self.learning_rate, updates) * gradient / jnp.sqrt(jnp.mean(gradient**2) + 1e-20)
        directions = jax.random.normal(key, state.directions.shape)
        return State(_add_to_parameters(state.actor, change), directions, state.scenario_key, updates)

    def policy(self, state: State, obs: Observation) -> Array:
        return state.actor(obs).mode


def _add_to_parameters(actor: StochasticPolicy, change: Array) -> StochasticPolicy:
    parameters, unravel = ravel_pytree(actor.function)
    return dataclasses.replace(actor, function=unravel(parameters + change))
