"""Deep Q-learning."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.agents.q_regression import Sample, in_own_units, quantile_loss, reported_if, squared_error
from jaxrl.approximators import MLP, Approximator, Function, network_field, with_network_for
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import as_arrays, struct
from jaxrl.core.training_only import TrainingOnly
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.kernels.descents import Objective
from jaxrl.rules import epsilon_greedy, masked, schedules, td_target, value_of
from jaxrl.rules.optimisers import (
    GradientStep,
    MakeTransformation,
    OptimiserState,
    gradient_clip_field,
    one_minibatch,
    optimiser_field,
)
from jaxrl.rules.replay import Replay
from jaxrl.rules.scales import RewardUnit
from jaxrl.rules.schedules import Harmonic, Ramp, Rate, saturating_increment, value_at

_PRIORITY_EXPONENT = 0.6
# With this added to its error, every transition can be drawn again.
_LEAST_ERROR = 1e-4


class Weighted(NamedTuple):
    sample: Sample
    weight: Array


@struct
class State:
    online: OptimiserState  # Q
    target: TrainingOnly  # Q⁻
    replay: Replay
    updates: Array
    since_copy: Array  # steps since Q was last copied to Q⁻
    actions: Discrete = fields.static()
    unit: RewardUnit = RewardUnit(1.0)  # in multiples of which the networks give Q


@struct
class DQN(Agent[State]):
    """Q-learning on minibatches drawn from a replay buffer, towards the values of a slowly changing copy Q⁻.

        minimise ½ (r + γ Q⁻(s′, a*) − Q(s, a))²,    a* = argmaxₐ′ Q(s′, a′)

    Without `double`, Q⁻ chooses a* too. With `lookahead` n, r sums n rewards and s′ is n steps on.

    With `quantiles`, it learns the distribution of the return, whose mean is Q (Dabney and others, 2018). With
    `prioritised`, a transition is drawn with a chance P ∝ |δ|^α, and its loss weighted by (N P)^−β, where N transitions
    are held (Schaul and others, 2016).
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
    approximator: Approximator = network_field("The form of Q.", MLP(activation="relu", rescale=True))
    optimiser: MakeTransformation = optimiser_field()
    quantiles: int | None = fields.static(
        None, "Learn this many quantiles of the return, and not only its mean.", fields.Number(2, 1024, whole=True)
    )
    prioritised: bool = fields.flag(False, "Replay transitions with large errors δ more often.")
    priority_exponent: float | None = fields.real(None, f"α, for `prioritised`. By default {_PRIORITY_EXPONENT}.", 0, 2)
    importance_exponent: Rate | None = schedules.rate(
        None, "β, for `prioritised`. By default 1, below which Q is biased. A schedule counts steps.", 1, rises_from=0.4
    )

    metrics = Metric("loss", better="lower", bounds=(0, jnp.inf)), Metric("mean_q")
    learns_both_sides = True

    def __check_init__(self) -> None:
        for name in "priority_exponent", "importance_exponent":
            if getattr(self, name) is not None and not self.prioritised:
                raise InputError(f"{name} belongs to prioritised replay. Set prioritised=true, or leave it out.")

    @property
    def collection(self) -> Rollouts:
        return Rollouts(steps=1, environments=self.environments)

    def prepare(self, env: Environment) -> Self:
        return with_network_for(env.observation_space, self)

    def init(self, key: Array, env: Environment) -> State:
        actions = discrete(env.action_space, "DQN")
        outputs = (actions.size + self.dueling) * (self.quantiles or 1)
        function = self.approximator.init(key, env.observation_space, outputs)
        replay = Replay.empty(env.example_transition(), self.capacity, self.environments, self.prioritised)
        zero = jnp.zeros((), jnp.int32)
        online = OptimiserState.start(function, self.optimiser)
        return State(online, TrainingOnly(function), replay, zero, zero, actions, RewardUnit.start())

    def resume(self, learned: State, fresh: State) -> State:
        # A target network that was dropped becomes a copy of Q.
        if learned.target.data is None:
            learned = dataclasses.replace(learned, target=TrainingOnly(learned.online.parameters))
        return super().resume(learned, fresh)

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        epsilon = value_at(self.epsilon, self.collection.step_number(state.updates))
        return epsilon_greedy(self.q(state, obs), epsilon).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        replay = state.replay.add(step)
        step_number = self.collection.step_number(state.updates)
        is_warm = replay.is_warm(step_number, self.warm_up)
        state = dataclasses.replace(state, unit=state.unit.add(step.reward, has_learned=is_warm))
        if self.prioritised:
            weighted, replay = self._sample_by_priority(key, state, replay)
            objective = Objective(self._weighted_predictions, self._weighted_loss)
            minibatches = one_minibatch(weighted)
        else:
            objective = Objective(self._predictions, self._loss)
            minibatches = one_minibatch(self._with_targets(state, replay.sample(key, self.batch_size, self.lookahead)))

        rate = value_at(self.learning_rate, step_number)
        gradient_step = GradientStep(rate, self.optimiser, self.gradient_clip, only_if=is_warm)
        online, metrics, _ = state.online.descend(objective, minibatches, gradient_step)

        since_copy = state.since_copy + self.environments
        target = optax.tree.where(since_copy >= self.target_period, TrainingOnly(online.parameters), state.target)
        since_copy = (since_copy % self.target_period).astype(jnp.int32)
        updates = saturating_increment(state.updates)
        state = State(online, target, replay, updates, since_copy, state.actions, state.unit)
        metrics = in_own_units(metrics, state.unit, loss_is_squared=self.quantiles is None)
        return Update(state, reported_if(is_warm, metrics))

    def _with_targets(self, state: State, batch: Transition) -> Sample:
        batch = state.unit.applied_to(batch)
        evaluating = self._estimates_on_batch(state.target.data, batch.next_obs)
        selecting = self._estimates_on_batch(state.online.parameters, batch.next_obs) if self.double else evaluating
        best = jnp.argmax(masked(self._means(selecting), batch.next_obs.legal), axis=1)
        targets = self._for_each_quantile(lambda estimates: td_target(batch, value_of(estimates, best)), evaluating)
        return Sample(batch.obs, batch.action, targets)

    def _sample_by_priority(self, key: Array, state: State, replay: Replay) -> tuple[Weighted, Replay]:
        """And the buffer with the new priorities of those drawn."""
        batch, places, oversampling = replay.sample_by_priority(key, self.batch_size, self.lookahead)
        sample = self._with_targets(state, batch)
        errors = self._means(sample.target - self._predictions(state.online.parameters, sample))
        alpha = _PRIORITY_EXPONENT if self.priority_exponent is None else self.priority_exponent
        step_number = self.collection.step_number(state.updates)
        beta = 1.0 if self.importance_exponent is None else value_at(self.importance_exponent, step_number)
        replay = replay.with_priorities(places, (jnp.abs(errors) + _LEAST_ERROR) ** alpha)
        return Weighted(sample, oversampling**-beta), replay

    def _predictions(self, function: Function, minibatch: Sample) -> Array:
        """Q(s, a), [batch], or its quantiles, [batch, quantile]."""
        estimates = self._estimates_on_batch(function, minibatch.obs)
        return self._for_each_quantile(lambda each: value_of(each, minibatch.action), estimates)

    def _loss(self, prediction: Array, sample: Sample) -> tuple[Array, dict[str, Array]]:
        if self.quantiles is None:
            return squared_error(prediction, sample)
        return quantile_loss(prediction, sample.target), {"mean_q": prediction.mean()}

    def _weighted_predictions(self, function: Function, minibatch: Weighted) -> Array:
        return self._predictions(function, minibatch.sample)

    def _weighted_loss(self, prediction: Array, weighted: Weighted) -> tuple[Array, dict[str, Array]]:
        loss, metrics = self._loss(prediction, weighted.sample)
        return weighted.weight * loss, metrics

    def policy(self, state: State, obs: Observation) -> Array:
        return jnp.argmax(self.q(state, obs))

    def utility(self, state: State, obs: Observation) -> Array:
        return self.q(state, obs).max()

    def q(self, state: State, obs: Observation) -> Array:
        """[action], with −∞ for illegal actions."""
        return masked(self._means(self.estimates(state, obs)), obs.legal)

    def estimates(self, state: State, obs: Observation) -> Array:
        """Q, [action], or with `quantiles` those of the return, [action, quantile]."""
        # A study keeps NumPy arrays.
        return state.unit.size * self._from_outputs(as_arrays(state.online.parameters)(obs.value))

    def _estimates_on_batch(self, function: Function, observations: Observation) -> Array:
        return jax.vmap(self._from_outputs)(function.on_batch(observations.value))

    def _from_outputs(self, outputs: Array) -> Array:
        if self.quantiles is not None:
            outputs = outputs.reshape(-1, self.quantiles)
        if not self.dueling:
            return outputs
        advantages = outputs[:-1]
        return outputs[-1:] + advantages - advantages.mean(axis=0, keepdims=True)

    def _means(self, estimates: Array) -> Array:
        return estimates if self.quantiles is None else estimates.mean(axis=-1)

    def _for_each_quantile(self, function: Callable[[Array], Array], estimates: Array) -> Array:
        return function(estimates) if self.quantiles is None else jax.vmap(function, -1, -1)(estimates)
