"""Policy search on fixed random numbers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl import approximators
from jaxrl.approximators import Approximator, Linear
from jaxrl.core import fields, keys
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import is_traced, struct
from jaxrl.rules import returns, schedules
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at

_LONGEST_HORIZON = 500


class State(NamedTuple):
    actor: Any
    directions: Array  # [direction, parameter]
    luck: Array  # the words that the scenarios' random numbers come from
    updates: Array


@struct
class Pegasus:
    """Hill climbing on a return that is a deterministic function of the policy (Ng and Jordan, 2000).

    The random numbers of a few scenarios are drawn once, and every policy is judged on the same ones. Each update
    tries θ ± σ d for several random directions d, all in one batch, and steps along the empirical gradient:

        g = Σ_d (J(θ + σ d) − J(θ − σ d)) · d,    θ ← θ + α · g / rms(g)

    J is the mean discounted return of the scenarios, and the policy is deterministic.
    """

    learning_rate: Rate = schedules.rate(
        Harmonic(30, 0.3), "α, the typical change in a parameter. A schedule counts updates."
    )
    spread: float = fields.positive(0.2, "σ, the size of a trial change.")
    directions: int = fields.whole(8, "Directions tried in each update.", 1, static=True)
    scenarios: int = fields.whole(4, "Episodes on which each policy is judged.", 1, static=True)
    horizon: int | None = fields.static(
        None, f"Steps in a scenario. By default the time limit, up to {_LONGEST_HORIZON}.", fields.Number(1, whole=True)
    )
    approximator: Approximator | None = approximators.approximator("The form of the policy.", continuous="linear")

    def prepare(self, env: Environment) -> "Pegasus":
        limit = _LONGEST_HORIZON if is_traced(env.time_limit) else min(int(env.time_limit), _LONGEST_HORIZON)
        return dataclasses.replace(self, horizon=self.horizon or limit)

    @property
    def collects(self) -> tuple[int, int]:
        return self.horizon or _LONGEST_HORIZON, 2 * self.directions * self.scenarios

    def init(self, key: Array, env: Environment) -> State:
        actor_key, direction_key, luck_key = jax.random.split(key, 3)
        form = self.approximator or approximators.fitting(env.observation_space, Linear())
        actor = approximators.build_policy(form, actor_key, env.observation_space, env.action_space)
        directions = jax.random.normal(direction_key, (self.directions, len(ravel_pytree(actor.function)[0])))
        return State(actor, directions, jax.random.bits(luck_key, (2,), jnp.uint32), jnp.zeros((), jnp.int32))

    def trial(self, state: State, index: Array) -> tuple[State, Array]:
        """The policy that one environment of the batch follows, and its scenario's key."""
        sign, direction, scenario = jnp.unravel_index(index, (2, self.directions, self.scenarios))
        moved = _moved(state.actor, (1 - 2 * sign) * self.spread * state.directions[direction])
        return state._replace(actor=moved), keys.key_at(state.luck, scenario, 0, 0)

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return self.policy(state, obs)

    def update(self, key: Array, state: State, step: Transition) -> State:
        weights = jnp.cumprod(jnp.concatenate([jnp.ones_like(step.discount[:1]), step.discount[:-1]]), axis=0)
        totals = jnp.sum(weights * step.reward, axis=0, where=returns.first_episode(step.ended))
        ahead, behind = totals.reshape(2, self.directions, self.scenarios).mean(axis=2)
        gradient = jnp.sum((ahead - behind)[:, None] * state.directions, axis=0)
        updates = saturating_increment(state.updates)
        change = value_at(self.learning_rate, updates) * gradient / jnp.sqrt(jnp.mean(gradient**2) + 1e-20)
        return State(_moved(state.actor, change), jax.random.normal(key, state.directions.shape), state.luck, updates)

    def policy(self, state: State, obs: Array) -> Array:
        return state.actor(obs).mode


def _moved(actor: Any, change: Array) -> Any:
    parameters, unravel = ravel_pytree(actor.function)
    return dataclasses.replace(actor, function=unravel(parameters + change))
