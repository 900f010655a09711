"""Actor-critic with eligibility traces."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrl import approximators
from jaxrl.approximators import Approximator, Estimate, Function, traces
from jaxrl.core import fields
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import schedules, trees
from jaxrl.rules.scales import RunningScale
from jaxrl.rules.schedules import Rate

# The size of δ is averaged over about a thousand steps.
_FORGETTING = 1e-3


class State(NamedTuple):
    actor: Any
    critic: Estimate
    actor_trace: Any
    critic_trace: Function
    scale: RunningScale


@struct
class ActorCritic:
    """A critic learns U by TD(λ), and its error δ reinforces the actor's recent choices.

        δ = r + γ U(s′) − U(s)
        z ← γ λ z + ∇θ log π(a | s),    θ ← θ + α (δ / σ) z
        e ← γ λ_c e + ∇w U(s),          w ← w + α_c δ e

    σ is the recent root mean square of δ, so that α suits any scale of reward.
    On cart-pole's boxes these are the search and critic elements of Barto, Sutton and Anderson (1983).
    """

    learning_rate: float = fields.real(0.03, "α, for the actor.", 0)
    critic_rate: Rate = schedules.rate(0.06, "α_c. A schedule counts the visits to each state.")
    trace_decay: float = fields.real(0.98, "λ, for the actor.", 0, 1)
    critic_decay: float = fields.real(0.95, "λ_c, for the critic.", 0, 1)
    approximator: Approximator | None = approximators.approximator("The form of the actor and of the critic.")

    def init(self, key: Array, env: Environment) -> State:
        actor_key, critic_key = jax.random.split(key)
        actor = approximators.build_policy(self.approximator, actor_key, env.observation_space, env.action_space)
        critic = Estimate.start(
            self.approximator, critic_key, env.observation_space, 1, schedules.is_scheduled(self.critic_rate)
        )
        return State(actor, critic, trees.zeros_like(actor), trees.zeros_like(critic.function), RunningScale.start())

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return state.actor(obs).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> State:
        error = step.reward + step.discount * self.utility(state, step.next_obs) - self.utility(state, step.obs)
        scale = state.scale.after(error**2, _FORGETTING)
        score = jax.grad(lambda actor: actor(step.obs).log_probability(step.action))(state.actor)
        critic, step_size = state.critic.visited(step.obs, 0, self.critic_rate)
        actor_trace = trees.added(state.actor_trace, score)
        critic_trace = traces.extended(state.critic_trace, critic.function, step.obs, step_size)
        return State(
            trees.added(state.actor, actor_trace, self.learning_rate * error * scale.inverse),
            critic.holding(trees.added(critic.function, critic_trace, error)),
            traces.faded(actor_trace, step.ended, step.discount * self.trace_decay),
            traces.faded(critic_trace, step.ended, step.discount * self.critic_decay),
            scale,
        )

    def policy(self, state: State, obs: Array) -> Any:
        return state.actor(obs)

    def utility(self, state: State, obs: Array) -> Array:
        return state.critic(obs)[0]
