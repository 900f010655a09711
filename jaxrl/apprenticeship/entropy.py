"""Maximum causal entropy inverse RL."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrl.apprenticeship.demonstrations import count_field, iterations_field
from jaxrl.apprenticeship.inverse import InverseAgent, data_field, with_metrics
from jaxrl.apprenticeship.rewards import features_field, most_discount_field
from jaxrl.core import fields
from jaxrl.core.experience import Observation, Update
from jaxrl.core.structs import struct
from jaxrl.interface.adapters import EnvironmentLike
from jaxrl.interface.environment import Environment
from jaxrl.planning.chains import Backups
from jaxrl.planning.solution import require_finite
from jaxrl.rules import masked
from jaxrl.rules.optimisers import OptimiserState

_VALUE_TOLERANCE = 1e-3
_MAX_SWEEPS = 2000


class State(NamedTuple):
    expert: Array  # μ of the expert, [feature]
    optimised: OptimiserState  # θ
    values: Array  # the soft utilities, [state]
    actions: Array  # the likeliest in the run's own environment, [state]
    distance: Array  # ‖μ_expert − μ(π_θ)‖
    converged: Array
    iteration: Array

    @property
    def weights(self) -> Array:
        return self.optimised.parameters


class _Iterate(NamedTuple):
    sweeps: Array
    values: Array
    largest_change: Array


def soft_policy(env: Environment, values: Array) -> tuple[Array, Array]:
    """π(a | s) = exp(Q(s, a) − U(s)) with U = log Σₐ exp Q, as [state, action]; and U, iterated from `values`."""
    model = env.mdp()
    backups = Backups.of(model)

    def q(values: Array) -> Array:
        return masked(backups(values), model.available | model.terminal[:, None])

    def is_changing(iterate: _Iterate) -> Array:
        return (iterate.largest_change > _VALUE_TOLERANCE) & (iterate.sweeps < _MAX_SWEEPS)

    def sweep(iterate: _Iterate) -> _Iterate:
        values = jax.nn.logsumexp(q(iterate.values), axis=1)
        return _Iterate(iterate.sweeps + 1, values, jnp.max(jnp.abs(values - iterate.values)))

    first = _Iterate(jnp.zeros((), jnp.int32), values, jnp.full((), jnp.inf, values.dtype))
    values = lax.while_loop(is_changing, sweep, first).values
    return jax.nn.softmax(q(values), axis=1), values


@struct
class MaxEntropy(InverseAgent[State]):
    """Explains an expert who makes mistakes as one who picks each action in proportion to exp Q (Ziebart, 2010).

        θ ← θ + α · (μ_expert − μ(π_θ))

    That is the gradient of the demonstrations' likelihood. The policy reported takes the likeliest action,
    and so leaves the mistakes out. It needs a finite environment.
    """

    data: Any = data_field()
    demonstrations: int | None = count_field()
    features: Any = features_field()
    learning_rate: float = fields.real(0.1, "Adam's step size.", 0)
    iterations: int = iterations_field("Rounds of gradient steps.")
    batches: int = fields.whole(20, "Gradient steps in each round.", 1)
    tolerance: float = fields.real(0.02, "It has converged once the distance is within this share of ‖μ_expert‖.", 0)
    most_discount: float = most_discount_field()
    recorded_in: EnvironmentLike | None = fields.data(None)
    world: EnvironmentLike | None = fields.data(None)

    def init(self, key: Array, env: Environment) -> State:
        require_finite(env)
        expert = self.expert_expectations(key, from_model=True)
        # With no cost for a step, the entropy of wandering would keep the first policy from ever ending.
        weights = jnp.full_like(expert, -jnp.log(env.action_space.size))
        return State(
            expert,
            OptimiserState.start(weights),
            values=jnp.zeros(env.observation_space.size),
            actions=jnp.zeros(env.observation_space.size, jnp.int32),
            distance=jnp.linalg.norm(expert),
            converged=jnp.zeros((), bool),
            iteration=jnp.zeros((), jnp.int32),
        )

    def update(self, key: Array, state: State, step: object) -> Update[State]:
        gradient_steps = jnp.where(state.converged | (state.iteration >= self.iterations), 0, self.batches)
        fitted = lax.fori_loop(0, gradient_steps, lambda _, state: self._gradient_step(state), state)
        probabilities, _ = soft_policy(self.recovered(fitted), fitted.values)
        actions = jnp.where(gradient_steps > 0, jnp.argmax(probabilities, axis=1).astype(jnp.int32), state.actions)
        return with_metrics(fitted._replace(actions=actions, iteration=state.iteration + 1))

    def _gradient_step(self, state: State) -> State:
        env = self.source().with_weights(state.weights)
        policy, values = soft_policy(env, state.values)
        gap = state.expert - env.exact_expectations(policy)
        distance = jnp.linalg.norm(gap)
        expert_norm = jnp.linalg.norm(state.expert)
        converged = distance <= self.tolerance * expert_norm
        stepped = state.optimised.step(-gap / expert_norm, self.learning_rate, max_norm=1.0)
        optimised = optax.tree.where(converged, state.optimised, stepped)
        return state._replace(optimised=optimised, values=values, distance=distance, converged=converged)

    def policy(self, state: State, obs: Observation) -> Array:
        return state.actions[obs.value]
