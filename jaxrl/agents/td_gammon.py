"""TD(λ) on the positions after a move, by self-play."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents import backed_up_values
from jaxrl.approximators import MLP, Approximator, Function, approximator_field
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.experience import Decision, Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Box, conformed
from jaxrl.core.structs import struct
from jaxrl.games import inspection, minimax
from jaxrl.games.contest import game_for, position_in
from jaxrl.games.observation_table import as_words, hashed
from jaxrl.games.players import evenly_among_best
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.interface.game import Game, Position
from jaxrl.rules import schedules
from jaxrl.rules.epochs import Epochs
from jaxrl.rules.optimisers import GradientStep, MakeTransformation, OptimiserState, optimiser_field
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at

_EPSILON_WITHOUT_CHANCE = 0.2
# Where chance decides the position that a move leaves, the move's value is a mean over this many draws.
_DRAWS = 64


class State(NamedTuple):
    value: OptimiserState
    updates: Array


def _inputs(game: Game, state: Any) -> Any:
    afterstate = game.afterstate(state)
    return conformed(game.observation_space, game.observe(state)) if afterstate is None else afterstate


def _values(function: Function, inputs: Any) -> Array:
    return function.on_batch(inputs)[:, 0]


class _Evaluation(NamedTuple):
    function: Function

    def __call__(self, game: Game, states: Any) -> Array:
        return _values(self.function, jax.vmap(_inputs, (None, 0))(game, states))


@struct
class TDGammon(Agent[State]):
    """Learns by self-play what positions are worth, and moves to the best that it can reach (Tesauro, 1995).

        minimise ½ (Gₜ − V(sₜ))²,    Gₜ = rₜ ± γ ((1 − λ) V(sₜ₊₁) + λ Gₜ₊₁)

    V is to the player to move, before any dice are rolled, and t counts whole turns. This is the forward view of
    TD(λ), on many games at once. A return stops at an exploring move.
    """

    learning_rate: Rate = schedules.rate(Harmonic(150_000, 3e-3), "The optimiser's step size. A schedule counts moves.")
    trace_decay: float = fields.real(0.7, "λ, for the returns.", 0, 1)
    epsilon: Rate | None = schedules.rate(
        None, f"ε, the chance of a random move. By default {_EPSILON_WITHOUT_CHANCE}, or 0 if the game has chance.", 1
    )
    environments: int = fields.whole(64, "Games played at once.", 1, static=True)
    rollout: int = fields.whole(32, "Moves in each between updates.", 1, static=True)
    epochs: int = fields.whole(2, "Passes over each rollout.", 1, static=True)
    minibatches: int = fields.whole(16, "Gradient steps in each pass.", 1, static=True)
    approximator: Approximator = approximator_field("The form of V.", MLP(width=80, depth=1, activation="relu"))
    optimiser: MakeTransformation = optimiser_field()
    game: Game = fields.data(None)  # None until `prepare` sets it

    metrics = (Metric("loss", better="lower", bounds=(0, jnp.inf)),)
    sees_state = True
    learns_both_sides = True

    @property
    def collection(self) -> Rollouts:
        return Rollouts(self.rollout, self.environments)

    @property
    def _epochs(self) -> Epochs:
        return Epochs(self.epochs, self.minibatches, self.rollout, self.environments)

    def prepare(self, env: Environment) -> Self:
        game = game_for("td-gammon", env)
        inspection.require_perfect_information(game, "td-gammon")
        usual_epsilon = 0.0 if inspection.has_random_steps(game) else _EPSILON_WITHOUT_CHANCE
        return dataclasses.replace(self, game=game, epsilon=usual_epsilon if self.epsilon is None else self.epsilon)

    def init(self, key: Array, env: Environment) -> State:
        self._epochs.check()
        afterstate = self.game.afterstate(self.game.reset(key))
        space = env.observation_space if afterstate is None else Box.unbounded(afterstate.shape)
        function = self.approximator.init(key, space, 1)
        return State(OptimiserState.start(function, self.optimiser), jnp.zeros((), jnp.int32))

    def act(self, key: Array, state: State, obs: Observation) -> Decision:
        chance_key, move_key = jax.random.split(key)
        position = position_in(obs)
        values = self._action_values(chance_key, state, position)
        assert self.epsilon is not None
        epsilon = value_at(self.epsilon, self.collection.step_number(state.updates))
        inputs = _inputs(self.game, position.state)
        return backed_up_values.decide(move_key, self.game, position.state, values, inputs, epsilon)

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        rate = value_at(self.learning_rate, self.collection.step_number(state.updates))
        gradient_step = GradientStep(rate, self.optimiser)
        fitted = backed_up_values.fit(key, state.value, _values, step, self.trace_decay, self._epochs, gradient_step)
        return Update(State(fitted.state, saturating_increment(state.updates)), fitted.metrics)

    def policy(self, state: State, obs: Observation) -> Categorical:
        # A policy gets no key. One fixed key would give every position the same luck.
        chance_key = jax.random.key(hashed(as_words(obs.value)))
        return Categorical(evenly_among_best(self._action_values(chance_key, state, position_in(obs))))

    def _action_values(self, key: Array, state: State, position: Position) -> Array:
        evaluation = _Evaluation(state.value.parameters)

        def values_with(key: Array) -> Array:
            return minimax.action_values(self.game, evaluation, key, position, 1, self.game.discount)

        if self.game.afterstate(position.state) is not None or not inspection.has_random_steps(self.game):
            return values_with(key)
        return jax.vmap(values_with)(jax.random.split(key, _DRAWS)).mean(axis=0)
