"""Samuel's checkers player."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents import backed_up_values
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.experience import Decision, Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.structs import struct
from jaxrl.games import inspection, minimax, players
from jaxrl.games.contest import game_for, position_in
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.interface.game import Game, Position
from jaxrl.rules import schedules
from jaxrl.rules.epochs import Epochs
from jaxrl.rules.optimisers import GradientStep, MakeTransformation, OptimiserState, optimiser_field
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at


class State(NamedTuple):
    optimised: OptimiserState
    updates: Array

    @property
    def weights(self) -> Array:
        """θ, [feature]."""
        return self.optimised.parameters


def _values(unit: float, weights: Array, features: Array) -> Array:
    """Short of ±`unit`, so that a search prefers a win to any position that only looks won."""
    return 0.99 * unit * jnp.tanh(jnp.sum(features * weights[None], axis=1))


class _Evaluation(NamedTuple):
    unit: float
    weights: Array

    def __call__(self, game: Game, states: Any) -> Array:
        return _values(self.unit, self.weights, jax.vmap(game.features)(states))


@struct
class Samuel(Agent[State]):
    """A linear evaluation, adjusted towards what its own look-ahead finds (Samuel, 1959).

        minimise ½ (Gₜ − V(sₜ))²,    V(s) = u tanh(θ · f(s)),    Gₜ = (1 − λ) minimax(sₜ) + λ (rₜ ± γ Gₜ₊₁)

    u is the size of the game's largest result. Samuel fixed the weight of material, and used no rewards. Here θ starts
    at 0, and wins and losses anchor it.
    """

    learning_rate: Rate = schedules.rate(Harmonic(50_000, 0.01), "The optimiser's step size. A schedule counts moves.")
    trace_decay: float = fields.real(0.7, "λ. At 0 the target is the value of the look-ahead alone.", 0, 1)
    epsilon: Rate = schedules.rate(0.05, "ε, the chance of a random move. A schedule counts moves.", 1)
    depth: int = fields.whole(
        players.DEFAULT_DEPTH, "Moves of look-ahead, before any captures that are due.", 1, players.DEEPEST, static=True
    )
    environments: int = fields.whole(32, "Games played at once.", 1, static=True)
    rollout: int = fields.whole(32, "Moves in each between updates.", 1, static=True)
    minibatches: int = fields.whole(4, "Gradient steps in each update.", 1, static=True)
    optimiser: MakeTransformation = optimiser_field()
    game: Game = fields.data(None)  # None until `prepare` sets it
    unit: float = fields.data(1.0)  # u, which `prepare` sets

    metrics = (Metric("loss", better="lower", bounds=(0, jnp.inf)),)
    sees_state = True
    learns_both_sides = True

    @property
    def collection(self) -> Rollouts:
        return Rollouts(self.rollout, self.environments)

    @property
    def _epochs(self) -> Epochs:
        return Epochs(1, self.minibatches, self.rollout, self.environments)

    def prepare(self, env: Environment) -> Self:
        game = game_for("samuel", env)
        inspection.require_perfect_information(game, "samuel")
        inspection.require_no_chance(game, "samuel")
        return dataclasses.replace(self, game=game, unit=inspection.largest_result(game))

    def init(self, key: Array, env: Environment) -> State:
        self._epochs.check()
        weights = jnp.zeros(len(self.game.features(self.game.reset(key))))
        return State(OptimiserState.start(weights, self.optimiser), jnp.zeros((), jnp.int32))

    def act(self, key: Array, state: State, obs: Observation) -> Decision:
        position = position_in(obs)
        values = self._action_values(state, position)
        epsilon = value_at(self.epsilon, self.collection.step_number(state.updates))
        features = self.game.features(position.state)
        return backed_up_values.decide(key, self.game, position.state, values, features, epsilon)

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        rate = value_at(self.learning_rate, self.collection.step_number(state.updates))
        gradient_step = GradientStep(rate, self.optimiser)
        predict = functools.partial(_values, self.unit)
        fitted = backed_up_values.fit(
            key, state.optimised, predict, step, self.trace_decay, self._epochs, gradient_step
        )
        return Update(State(fitted.state, saturating_increment(state.updates)), fitted.metrics)

    def policy(self, state: State, obs: Observation) -> Categorical:
        return Categorical(players.evenly_among_best(self._action_values(state, position_in(obs))))

    def _action_values(self, state: State, position: Position) -> Array:
        discount = players.IMPATIENCE * self.game.discount
        evaluation = _Evaluation(self.unit, state.weights)
        return minimax.action_values(self.game, evaluation, jax.random.key(0), position, self.depth, discount)
