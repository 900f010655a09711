"""Posterior sampling."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.agents import model
from jaxrl.agents.model import Model
from jaxrl.core import fields
from jaxrl.core.arrays import last_max, last_sum
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.planning.chains import Backups
from jaxrl.rules.sampling import gamma


@struct
class State:
    seen: Model
    sampled: Array  # Q in the model last drawn, [state, action]
    expected: Array  # Q in the model of the counts themselves
    actions: Discrete = fields.static()

    def allowed(self, q: Array, obs: Array) -> Array:
        return jnp.where(self.actions.allowed(obs), q[obs], -jnp.inf)


@struct
class Bayes:
    """Draws a model from its posterior, acts optimally in it for a while, and draws again.

        P(· | s, a) ~ Dirichlet(N(s, a, s′₁), ..., N(s, a, s′ₖ), 1)

    The last share is for outcomes not yet seen, taken together. Their worth is drawn from a normal distribution.
    So an action tried little has a widely varying Q, and is sometimes the best. The learned policy is the optimal one
    of the counts themselves.
    """

    prior_mean: float = fields.real(0.0, "The expected worth of an outcome not yet seen.")
    prior_scale: float = fields.real(
        2.0, "The spread of that worth, in units of the highest utility found, or of 1.", 0
    )
    period: int = fields.whole(20, "Steps between draws.", 1, static=True)
    sweeps: int = fields.whole(10, "Rounds of value iteration after each draw.", 1)
    outcomes: int | None = model.outcomes_field()

    @property
    def collects(self) -> tuple[int, int]:
        return self.period, 1

    def init(self, key: Array, env: Environment) -> State:
        seen = Model.empty(env, self.outcomes)
        zeros = jnp.zeros_like(seen.visits)
        return self._replanned(key, State(seen, zeros, zeros, discrete(env.action_space, "Bayes")))

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return jnp.argmax(state.allowed(state.sampled, obs))

    def update(self, key: Array, state: State, step: Transition) -> State:
        in_order = jax.tree.map(lambda array: array[:, 0], step)
        seen, _ = lax.scan(lambda seen, each: (seen.after(each), None), state.seen, in_order)
        return self._replanned(key, State(seen, state.sampled, state.expected, state.actions))

    def _replanned(self, key: Array, state: State) -> State:
        seen, (share_key, worth_key) = state.seen, jax.random.split(key)
        shares = gamma(share_key, jnp.pad(seen.counts, ((0, 0), (0, 0), (0, 1)), constant_values=1))
        shares /= last_sum(shares)[..., None]
        spread = self.prior_scale * jnp.maximum(1, state.expected.max())
        unseen = shares[..., -1] * (self.prior_mean + spread * jax.random.normal(worth_key, seen.visits.shape))
        allowed = jax.vmap(state.actions.allowed)(jnp.arange(len(unseen)))

        def planned(backups: Backups, bonus: Array | float, q: Array) -> Array:
            return lax.fori_loop(
                0, self.sweeps, lambda _, q: bonus + backups(last_max(jnp.where(allowed, q, -jnp.inf))), q
            )

        sampled = planned(seen.backups(shares[..., :-1]), unseen, state.sampled)
        return State(seen, sampled, planned(seen.backups(), 0, state.expected), state.actions)

    def policy(self, state: State, obs: Array) -> Array:
        return jnp.argmax(state.allowed(state.expected, obs))

    def utility(self, state: State, obs: Array) -> Array:
        return state.allowed(state.expected, obs).max()
