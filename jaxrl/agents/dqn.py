"""Deep Q-learning."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.agents.q_regression import Sample, reported_if, squared_error
from jaxrl.approximators import MLP, Approximator, Function, approximator_field
from jaxrl.core import fields
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.core.training_only import TrainingOnly
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.kernels.descents import Objective
from jaxrl.rules import double_q_learning_target, epsilon_greedy, masked, q_learning_target, schedules, value_of
from jaxrl.rules.optimisers import (
    GradientStep,
    MakeTransformation,
    OptimiserState,
    gradient_clip_field,
    one_minibatch,
    optimiser_field,
)
from jaxrl.rules.replay import Replay
from jaxrl.rules.schedules import Harmonic, Ramp, Rate, saturating_increment, value_at


@struct
class State:
    online: OptimiserState  # Q
    target: TrainingOnly  # Q⁻
    replay: Replay
    updates: Array
    since_copy: Array  # steps since Q was last copied to Q⁻
    actions: Discrete = fields.static()


@struct
class DQN(Agent[State]):
    """Q-learning on minibatches drawn from a replay buffer, towards the values of a slowly changing copy Q⁻.

        minimise ½ (r + γ Q⁻(s′, a*) − Q(s, a))²,    a* = argmaxₐ′ Q(s′, a′)

    Without `double`, Q⁻ chooses a* too. With `lookahead` n, r sums n rewards and s′ is n steps on.
    """

    learning_rate: Rate = schedules.rate(Harmonic(20_000, 1e-3), "The optimiser's step size. A schedule counts steps.")
    epsilon: Rate = schedules.rate(
        Ramp(1.0, 0.05, 50_000), "ε, the chance of a random action. A schedule counts steps.", 1
    )
    target_period: int = fields.whole(500, "Steps between copies to the target.", 1)
    warm_up: int = fields.whole(1000, "Steps before learning starts.")
    gradient_clip: float = gradient_clip_field(10.0)
    capacity: int = fields.whole(50_000, "Transitions in the replay buffer.", 1, static=True)
    batch_size: int = fields.whole(128, "Transitions in each minibatch.", 1, static=True)
    environments: int = fields.whole(
        10, "Copies of the environment. Each takes one step for each update.", 1, static=True
    )
    lookahead: int = fields.whole(
        3, "n, for n-step returns. Above 1, exploration biases Q a little.", 1, 64, static=True
    )
    double: bool = fields.flag(True, "Choose a* by Q and value it by Q⁻, against overestimation.")
    dueling: bool = fields.flag(False, "Learn Q(s, a) as V(s) + A(s, a) − mean A(s, ·).")
    approximator: Approximator = approximator_field("The form of Q.", MLP(activation="relu", rescale=True))
    optimiser: MakeTransformation = optimiser_field()

    metrics = Metric("loss", better="lower", bounds=(0, jnp.inf)), Metric("mean_q")

    @property
    def collection(self) -> Rollouts:
        return Rollouts(steps=1, environments=self.environments)

    def init(self, key: Array, env: Environment) -> State:
        actions = discrete(env.action_space, "DQN")
        function = self.approximator.init(key, env.observation_space, actions.size + self.dueling)
        replay = Replay.empty(env.example_transition(), self.capacity, self.environments)
        zero = jnp.zeros((), jnp.int32)
        return State(
            OptimiserState.start(function, self.optimiser), TrainingOnly(function), replay, zero, zero, actions
        )

    def resume(self, learned: State, fresh: State) -> State:
        # A target network that was dropped becomes a copy of Q.
        if learned.target.data is None:
            learned = dataclasses.replace(learned, target=TrainingOnly(learned.online.parameters))
        return super().resume(learned, fresh)

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        return epsilon_greedy(self.q(state, obs), value_at(self.epsilon, self._step_number(state))).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        replay = state.replay.add(step)
        batch = replay.sample(key, self.batch_size, self.lookahead)
        next_q = self._q_on_batch(state.target.data, batch.next_obs)
        if self.double:
            selecting = self._q_on_batch(state.online.parameters, batch.next_obs)
            targets = double_q_learning_target(batch, selecting=selecting, evaluating=next_q)
        else:
            targets = q_learning_target(batch, next_q)

        step_number = self._step_number(state)
        is_warm = replay.is_warm(step_number, self.warm_up)
        rate = value_at(self.learning_rate, step_number)
        gradient_step = GradientStep(rate, self.optimiser, self.gradient_clip, only_if=is_warm)
        minibatches = one_minibatch(Sample(batch.obs, batch.action, targets))
        online, metrics, _ = state.online.descend(Objective(self._values, squared_error), minibatches, gradient_step)

        since_copy = state.since_copy + self.environments
        target = optax.tree.where(since_copy >= self.target_period, TrainingOnly(online.parameters), state.target)
        since_copy = (since_copy % self.target_period).astype(jnp.int32)
        state = State(online, target, replay, saturating_increment(state.updates), since_copy, state.actions)
        return Update(state, reported_if(is_warm, metrics))

    def policy(self, state: State, obs: Observation) -> Array:
        return jnp.argmax(self.q(state, obs))

    def utility(self, state: State, obs: Observation) -> Array:
        return self.q(state, obs).max()

    def q(self, state: State, obs: Observation) -> Array:
        """[action], with −∞ for illegal actions."""
        return self._action_values(state.online.parameters(obs.value), obs.legal)

    def _q_on_batch(self, function: Function, observations: Observation) -> Array:
        """[batch, action]"""
        return jax.vmap(self._action_values)(function.on_batch(observations.value), observations.legal)

    def _values(self, function: Function, minibatch: Sample) -> Array:
        """Q(s, a), [batch]."""
        return value_of(self._q_on_batch(function, minibatch.obs), minibatch.action)

    def _action_values(self, outputs: Array, legal: Array | None) -> Array:
        if self.dueling:
            advantages = outputs[:-1]
            outputs = outputs[-1] + advantages - advantages.mean()
        return masked(outputs, legal)

    def _step_number(self, state: State) -> Array:
        """From 1, over all the environments. It is a float, since it may pass 2³¹."""
        return 1 + state.updates * float(self.environments)
