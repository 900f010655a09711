"""Parallelised Q-learning."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.agents.q_regression import Sample, in_own_units, squared_error
from jaxrl.approximators import GRU, MLP, Approximator, Conv, Function, network_field, recurrent, with_network_for
from jaxrl.approximators.recurrent import Memory, input_of
from jaxrl.core import fields
from jaxrl.core.experience import Decision, Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.kernels.descents import Objective
from jaxrl.rules import epsilon_greedy, lambda_returns, masked, schedules, value_of
from jaxrl.rules.epochs import Epochs
from jaxrl.rules.optimisers import (
    GradientStep,
    MakeTransformation,
    OptimiserState,
    gradient_clip_field,
    optimiser_field,
)
from jaxrl.rules.scales import RewardUnit
from jaxrl.rules.schedules import Harmonic, Ramp, Rate, saturating_increment, value_at


@struct
class State:
    q: OptimiserState
    updates: Array
    unit: RewardUnit  # in multiples of which the network gives Q
    actions: Discrete = fields.static()


@struct
class PQN(Agent[State]):
    """Q(λ) on fresh rollouts from many environments, with no replay and no target network (Gallici and others, 2025).

        minimise ½ (Gₜ − Q(sₜ, aₜ))²,    Gₜ = rₜ + γ ((1 − λ) maxₐ′ Q(s′ₜ, a′) + λ Gₜ₊₁)

    Layer normalisation keeps that stable. The returns are not cut at exploring actions, which biases Q a little.
    """

    learning_rate: Rate = schedules.rate(Harmonic(50_000, 2e-3), "The optimiser's step size. A schedule counts steps.")
    epsilon: Rate = schedules.rate(
        Ramp(1.0, 0.05, 100_000), "ε, the chance of a random action. A schedule counts steps.", 1
    )
    trace_decay: float = fields.real(0.95, "λ, for the returns.", 0, 1)
    gradient_clip: float = gradient_clip_field(10.0)
    environments: int = fields.whole(16, "Copies of the environment.", 1, static=True)
    rollout: int = fields.whole(32, "Steps that each takes between updates.", 1, static=True)
    epochs: int = fields.whole(2, "Passes over each rollout.", 1, static=True)
    minibatches: int = fields.whole(4, "Gradient steps in each pass.", 1, static=True)
    approximator: Approximator = network_field("The form of Q.", MLP(activation="relu", rescale=True))
    optimiser: MakeTransformation = optimiser_field()

    metrics = Metric("loss", better="lower", bounds=(0, jnp.inf)), Metric("mean_q")

    @property
    def collection(self) -> Rollouts:
        return Rollouts(self.rollout, self.environments)

    @property
    def has_memory(self) -> bool:
        return recurrent.is_recurrent(self.approximator)

    @property
    def learns_both_sides(self) -> bool:
        return not self.has_memory

    @property
    def _epochs(self) -> Epochs:
        length = recurrent.sequence_length(self.approximator, self.rollout)
        return Epochs(self.epochs, self.minibatches, self.rollout, self.environments, length)

    def initial_memory(self, state: State) -> dict[str, Memory] | None:
        return recurrent.first_memories(self.approximator, "q")

    def prepare(self, env: Environment) -> Self:
        return with_network_for(env.observation_space, self)

    def init(self, key: Array, env: Environment) -> State:
        self._epochs.check()
        actions = discrete(env.action_space, "PQN")
        approximator = self.approximator
        if isinstance(approximator, MLP | Conv | GRU) and approximator.layer_norm is None:
            approximator = dataclasses.replace(approximator, layer_norm=True)
        function = approximator.init(key, env.observation_space, actions.size)
        return State(
            OptimiserState.start(function, self.optimiser), jnp.zeros((), jnp.int32), RewardUnit.start(), actions
        )

    def act(self, key: Array, state: State, obs: Observation) -> Array | Decision:
        epsilon = value_at(self.epsilon, self.collection.step_number(state.updates))
        action = epsilon_greedy(self.q(state, obs), epsilon).sample(key)
        return recurrent.remembering(action, {"q": state.q.parameters}, obs)

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        unit = state.unit.add(step.reward, has_learned=state.updates > 0)
        step = unit.applied_to(step)
        flat = jax.tree.map(lambda array: lax.collapse(array, 0, 2), step)
        next_q = masked(state.q.parameters.on_batch(input_of("q", flat.next_obs).value), flat.next_obs.legal)
        targets = lambda_returns(step, next_q.max(axis=1).reshape(step.reward.shape), self.trace_decay)
        minibatches = self._epochs.shuffled(key, Sample(flat.obs, flat.action, targets.ravel()))
        rate = value_at(self.learning_rate, self.collection.step_number(state.updates))
        gradient_step = GradientStep(rate, self.optimiser, self.gradient_clip)
        q, metrics, _ = state.q.descend(Objective(self._values, squared_error), minibatches, gradient_step)
        state = State(q, saturating_increment(state.updates), unit, state.actions)
        return Update(state, in_own_units(metrics, unit))

    def policy(self, state: State, obs: Observation) -> Array | Decision:
        return recurrent.remembering(jnp.argmax(self.q(state, obs)), {"q": state.q.parameters}, obs)

    def utility(self, state: State, obs: Observation) -> Array:
        return self.q(state, obs).max()

    def q(self, state: State, obs: Observation) -> Array:
        """[action], with −∞ for illegal actions."""
        return masked(state.unit.size * state.q.parameters(input_of("q", obs).value), obs.legal)

    def _values(self, function: Function, minibatch: Sample) -> Array:
        """Q(s, a), [batch]."""
        return value_of(function.on_batch(input_of("q", minibatch.obs, self._epochs.length).value), minibatch.action)
