"""Deep Q-learning."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.approximators import MLP, Approximator, on_batch
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment, TrainingOnly, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.rules import exploration, optimiser, schedules, trees
from jaxrl.rules.optimiser import OptimiserState
from jaxrl.rules.replay import Replay
from jaxrl.rules.schedules import Harmonic, Ramp, Rate, saturating_increment, value_at


@struct
class State:
    online: OptimiserState
    target: TrainingOnly  # Q⁻
    replay: Replay
    updates: Array
    since_copy: Array  # steps since the target was last copied
    actions: Discrete = fields.static()


@struct
class DQN:
    """Q-learning on minibatches drawn from a replay buffer, towards the values of a slowly changing copy Q⁻.

        minimise ½ (r + γ Q⁻(s′, a*) − Q(s, a))²,    a* = argmaxₐ′ Q(s′, a′)

    Without `double`, Q⁻ chooses a* too. With `lookahead` n, r sums n rewards and s′ is n steps on.
    """

    learning_rate: Rate = schedules.rate(Harmonic(20_000, 1e-3), "Adam's step size. A schedule counts steps.")
    epsilon: Rate = schedules.rate(
        Ramp(1.0, 0.05, 50_000), "ε, the chance of a random action. A schedule counts steps.", 1
    )
    target_period: int = fields.whole(500, "Steps between copies to the target.", 1)
    warm_up: int = fields.whole(1000, "Steps before learning starts.")
    gradient_clip: float = optimiser.clip_field(10.0)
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
    approximator: Approximator = approximators.approximator("The form of Q.", MLP(activation="relu", rescale=True))

    @property
    def collects(self) -> tuple[int, int]:
        return 1, self.environments

    def init(self, key: Array, env: Environment) -> State:
        if self.capacity < self.environments:
            raise InputError(f"capacity must be at least environments, {self.environments}, not {self.capacity}.")
        actions, zero = discrete(env.action_space, "DQN"), jnp.zeros((), jnp.int32)
        function = self.approximator.init(key, env.observation_space, actions.size + self.dueling)
        replay = Replay.empty(env.observation_space, actions, self.capacity // self.environments, self.environments)
        return State(OptimiserState.start(function), TrainingOnly(function), replay, zero, zero, actions)

    def _values(self, actions: Discrete, outputs: Array, obs: Array) -> Array:
        if self.dueling:
            outputs = outputs[-1] + outputs[:-1] - outputs[:-1].mean()
        return jnp.where(actions.allowed(obs), outputs, -jnp.inf)

    def q(self, state: State, obs: Array) -> Array:
        """[action]"""
        return self._values(state.actions, state.online.parameters(obs), obs)

    def _steps(self, state: State) -> Array:
        return 1 + state.updates * float(self.environments)

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return exploration.mix(self.q(state, obs), value_at(self.epsilon, self._steps(state))).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> State:
        def q(function: Any, observations: Array) -> Array:
            return jax.vmap(lambda *row: self._values(state.actions, *row))(
                on_batch(function, observations), observations
            )

        def of(values: Array, actions: Array) -> Array:
            return jnp.sum(values, axis=1, where=actions[:, None] == jnp.arange(state.actions.size)[None])

        replay, steps = state.replay.added(step), self._steps(state)
        batch = replay.sample(key, self.batch_size, self.lookahead)
        ahead = q(state.target.data, batch.next_obs)
        best = jnp.argmax(q(state.online.parameters, batch.next_obs) if self.double else ahead, axis=1)
        targets = batch.reward + batch.discount * of(ahead, best)
        gradient = jax.grad(lambda function: jnp.mean((of(q(function, batch.obs), batch.action) - targets) ** 2) / 2)
        rate = value_at(self.learning_rate, steps)
        online = state.online.after(gradient(state.online.parameters), rate, self.gradient_clip, steps > self.warm_up)
        since_copy = state.since_copy + self.environments
        target = trees.where(since_copy >= self.target_period, TrainingOnly(online.parameters), state.target)
        return State(
            online,
            target,
            replay,
            saturating_increment(state.updates),
            (since_copy % self.target_period).astype(jnp.int32),
            state.actions,
        )

    def policy(self, state: State, obs: Array) -> Array:
        return jnp.argmax(self.q(state, obs))

    def utility(self, state: State, obs: Array) -> Array:
        return self.q(state, obs).max()
