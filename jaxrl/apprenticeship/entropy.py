"""Maximum causal entropy inverse RL."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.apprenticeship import inverse, rewards
from jaxrl.apprenticeship.demonstrations import count_field, iterations_field
from jaxrl.apprenticeship.rewards import Rewarded
from jaxrl.core import fields
from jaxrl.core.structs import struct
from jaxrl.planning.chains import Backups
from jaxrl.planning.solution import require_finite
from jaxrl.rules.optimiser import OptimiserState

_SETTLED, _MOST_SWEEPS = 1e-3, 2000


class State(NamedTuple):
    expert: Array  # μ of the expert, [feature]
    descent: OptimiserState
    values: Array  # the soft utilities, [state]
    actions: Array  # the likeliest in the run's own environment, [state]
    distance: Array
    converged: Array
    iteration: Array

    @property
    def weights(self) -> Array:
        return self.descent.parameters


def soft_policy(world: Rewarded, values: Array) -> tuple[Array, Array]:
    """π(a | s) = exp(Q(s, a) − U(s)) with U = log Σₐ exp Q, as [state, action]; and U, iterated from `values`."""
    model = world.mdp()
    backups = Backups.of(model)

    def q(values: Array) -> Array:
        return jnp.where(model.available | model.terminal[:, None], backups(values), -jnp.inf)

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        later = jax.nn.logsumexp(q(state[1]), axis=1)
        return state[0] + 1, later, jnp.max(jnp.abs(later - state[1]))

    first: tuple[Array, ...] = jnp.zeros((), jnp.int32), values, jnp.full((), jnp.inf, values.dtype)
    values = lax.while_loop(lambda state: (state[2] > _SETTLED) & (state[0] < _MOST_SWEEPS), sweep, first)[1]
    return jax.nn.softmax(q(values), axis=1), values


@struct
class MaxEntropy:
    """Explains an expert who makes mistakes as one who picks each action in proportion to exp Q (Ziebart, 2010).

        θ ← θ + α · (μ_expert − μ(π_θ))

    That is the gradient of the demonstrations' likelihood. The policy reported takes the likeliest action,
    and so leaves the mistakes out. It needs a finite environment.
    """

    data: Any = fields.data()
    demonstrations: int | None = count_field()
    features: Any = rewards.features_field()
    learning_rate: float = fields.real(0.1, "Adam's step size.", 0)
    iterations: int = iterations_field("Rounds of gradient steps.")
    batches: int = fields.whole(20, "Gradient steps in each round.", 1)
    tolerance: float = fields.real(0.02, "It has converged once the distance is within this share of ‖μ_expert‖.", 0)
    most_discount: float = rewards.most_discount_field()
    recorded_in: Any = fields.data(None)
    world: Any = fields.data(None)
    offline: ClassVar[bool] = True

    __check_init__ = inverse.check
    prepare = inverse.prepare
    recovered, measures = inverse.recovered, inverse.measures

    def init(self, key: Array, env: Any) -> State:
        require_finite(env)
        expert, values = inverse.expert_expectations(self, key, from_model=True), jnp.zeros(env.observation_space.size)
        # With no cost for a step, the entropy of wandering would keep the first policy from ever ending.
        weights = jnp.full_like(expert, -jnp.log(env.action_space.size))
        return State(
            expert,
            OptimiserState.start(weights),
            values,
            values.astype(jnp.int32),
            jnp.linalg.norm(expert),
            jnp.zeros((), bool),
            jnp.zeros((), jnp.int32),
        )

    def update(self, key: Array, state: State, step: None) -> State:
        def ascend(_: Array, state: State) -> State:
            world, size = inverse.source(self).paying(state.weights), jnp.linalg.norm(state.expert)
            policy, values = soft_policy(world, state.values)
            gap = state.expert - world.exact_expectations(policy)
            distance = jnp.linalg.norm(gap)
            later = state._replace(values=values, distance=distance, converged=distance <= self.tolerance * size)
            return lax.cond(
                later.converged,
                lambda: later,
                lambda: later._replace(descent=state.descent.after(-gap / size, self.learning_rate, 1.0)),
            )

        steps = jnp.where(state.converged | (state.iteration >= self.iterations), 0, self.batches)
        later = lax.fori_loop(0, steps, ascend, state)
        actions = jnp.argmax(soft_policy(self.recovered(later), later.values)[0], axis=1).astype(jnp.int32)
        return later._replace(actions=jnp.where(steps > 0, actions, state.actions), iteration=state.iteration + 1)

    def policy(self, state: State, obs: Array) -> Array:
        return state.actions[obs]
