"""Actor-critic with eligibility traces."""

from typing import NamedTuple

import jax
import optax
from jax import Array

from jaxrl.approximators import (
    Approximator,
    Estimate,
    Function,
    StochasticPolicy,
    approximator_field,
    build_policy,
    traces,
)
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.approximators.linear import LinearFunction
from jaxrl.approximators.networks import has_network
from jaxrl.core import fields
from jaxrl.core.distributions import Distribution
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import schedules, td_target
from jaxrl.rules.scales import RunningScale
from jaxrl.rules.schedules import Rate, is_scheduled

# The size of δ is averaged over about a thousand steps.
_SCALE_STEP_SIZE = 1e-3
# The usual rates of the actor and of the critic. The more states that a weight bears on, the smaller its steps must be.
_TABLE_RATES = 0.03, 0.06
_LINEAR_RATES = 0.003, 0.002
_NETWORK_RATES = 2e-4, 2e-4
# A Gaussian's mean can leave the actions' range, where nothing draws it back. A network's rate is low enough already.
_CONTINUOUS_SHARE = 0.1


class State(NamedTuple):
    actor: StochasticPolicy
    critic: Estimate
    actor_trace: StochasticPolicy  # z
    critic_trace: Function  # α_c e
    scale: RunningScale  # σ


@struct
class ActorCritic(Agent[State]):
    """A critic learns U by TD(λ), and its error δ reinforces the actor's recent choices.

        δ = r + γ U(s′) − U(s)
        z ← γ λ z + ∇θ log π(a | s),    θ ← θ + α (δ / σ) z
        e ← γ λ_c e + ∇w U(s),          w ← w + α_c δ e

    σ is the recent root mean square of δ, so that α suits any scale of reward.
    On cart-pole's boxes these are the search and critic elements of Barto, Sutton and Anderson (1983).
    """

    learning_rate: float | None = fields.real(
        None,
        f"α, for the actor. By default {_TABLE_RATES[0]}, or {_LINEAR_RATES[0]} if it is linear, and a tenth of those "
        f"for continuous actions. For a network it is {_NETWORK_RATES[0]}.",
        0,
    )
    critic_rate: Rate | None = schedules.rate(
        None,
        f"α_c. By default {_TABLE_RATES[1]}, {_LINEAR_RATES[1]} if it is linear, or {_NETWORK_RATES[1]} for a network. "
        "A schedule counts a state's visits.",
    )
    trace_decay: float = fields.real(0.98, "λ, for the actor.", 0, 1)
    critic_decay: float = fields.real(0.95, "λ_c, for the critic.", 0, 1)
    approximator: Approximator | None = approximator_field("The form of the actor and of the critic.")
    initial_value: float | None = initial_value_field("U")

    def init(self, key: Array, env: Environment) -> State:
        actor_key, critic_key = jax.random.split(key)
        actor = build_policy(self.approximator, actor_key, env.observation_space, env.action_space)
        critic = Estimate.start(
            self.approximator,
            critic_key,
            env.observation_space,
            initial_value=self.initial_value,
            count_visits=self.critic_rate is not None and is_scheduled(self.critic_rate),
        )
        actor_trace, critic_trace = optax.tree.zeros_like((actor, critic.function))
        return State(actor, critic, actor_trace, critic_trace, RunningScale.start())

    def resume(self, learned: State, fresh: State) -> State:
        return fresh._replace(actor=learned.actor, critic=learned.critic.resume(fresh.critic), scale=learned.scale)

    def update(self, key: Array, state: State, step: Transition) -> State:
        actor_rate, critic_rate = self._rates(state)
        error = td_target(step, self.utility(state, step.next_obs)) - self.utility(state, step.obs)
        scale = state.scale.add(error**2, _SCALE_STEP_SIZE)

        score = state.actor.score(step.obs, step.action, steadied=True)
        actor_trace = optax.tree.add(state.actor_trace, score)
        actor = optax.tree.add_scale(state.actor, actor_rate * error * scale.inverse, actor_trace)

        critic = state.critic.count_visit(step.obs.value)
        step_size = critic.step_size(critic_rate, step.obs.value)
        critic_trace = traces.add_gradient(state.critic_trace, critic.function, step.obs.value, step_size)
        critic = critic.with_function(optax.tree.add_scale(critic.function, error, critic_trace))

        actor_trace = traces.decay(actor_trace, step.ended, step.discount * self.trace_decay)
        critic_trace = traces.decay(critic_trace, step.ended, step.discount * self.critic_decay)
        return State(actor, critic, actor_trace, critic_trace, scale)

    def _rates(self, state: State) -> tuple[float, Rate]:
        actor, critic = _usual_rates(state)
        return (
            actor if self.learning_rate is None else self.learning_rate,
            critic if self.critic_rate is None else self.critic_rate,
        )

    def policy(self, state: State, obs: Observation) -> Distribution:
        return state.actor(obs)

    def utility(self, state: State, obs: Observation) -> Array:
        return state.critic(obs.value)[0]


def _usual_rates(state: State) -> tuple[float, float]:
    if has_network(state):
        return _NETWORK_RATES
    actor, critic = _LINEAR_RATES if isinstance(state.critic.function, LinearFunction) else _TABLE_RATES
    return actor if state.actor.log_std is None else _CONTINUOUS_SHARE * actor, critic
