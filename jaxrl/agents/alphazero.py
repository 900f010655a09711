"""Self-play with tree search, guided by a network that learns from the search."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.approximators import MLP, Approximator, Function, network_field, with_network_for
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import all_if_none, conformed
from jaxrl.core.structs import struct
from jaxrl.games import inspection, tree_search
from jaxrl.games.contest import game_for, position_in
from jaxrl.games.tree_search import Edge, Gumbel, Node, Puct, Rule
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import cast_like
from jaxrl.interface.game import Game, Position
from jaxrl.kernels.descents import Objective
from jaxrl.rules import masked, schedules
from jaxrl.rules.optimisers import GradientStep, MakeTransformation, OptimiserState, optimiser_field
from jaxrl.rules.replay import Replay
from jaxrl.rules.returns import backed_up_returns
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at

_PUCT_EXPLORATION = 1.25
_NOISE_SHARE = 0.25
# From a loss of 1 to a win of 1.
_VALUE_RANGE = 2.0
# The Dirichlet noise's α is this over the number of legal moves, as AlphaZero's roughly was in each of its games.
_TOTAL_CONCENTRATION = 10.0


class State(NamedTuple):
    network: OptimiserState  # gives each action's logit, and then the value
    replay: Replay
    updates: Array


class Searched(NamedTuple):
    """What one search found: the improved policy, [action], and the value of its move."""

    policy: Array
    value: Array
    was_followed: Array


@struct
class AlphaZero(Agent[State]):
    """Learns to predict the results of its own tree search, in self-play (Silver and others, 2018).

        minimise (Gₜ − V(sₜ))² − Σₐ πₜ(a) log P(a | sₜ),    Gₜ = (1 − λ) Qₜ + λ (rₜ ± γ Gₜ₊₁)

    πₜ is the search's improved policy, and Qₜ its value of the move made. With λ = 1 and ε = 0, G is the game's
    result, as in the paper. The final policy searches too, with no noise. Rewards are divided by `unit`, the size of
    the game's largest result.
    """

    learning_rate: Rate = schedules.rate(Harmonic(200_000, 2e-3), "The optimiser's step size. A schedule counts moves.")
    trace_decay: float = fields.real(0.7, "λ, for the value's targets.", 0, 1)
    epsilon: Rate = schedules.rate(0.1, "ε, the chance of a random move. A schedule counts moves.", 1)
    simulations: int = fields.whole(64, "Positions that the search adds for each move.", 1, 10_000, static=True)
    search: str = fields.static("gumbel", "How the search chooses actions.", fields.OneOf(("gumbel", "puct")))
    exploration_weight: float | None = fields.real(None, f"c, for `puct`. By default {_PUCT_EXPLORATION}.", 0)
    environments: int = fields.whole(128, "Games played at once.", 1, static=True)
    rollout: int = fields.whole(16, "Moves in each between updates.", 1, static=True)
    minibatches: int = fields.whole(24, "Gradient steps in each update.", 1, static=True)
    batch_size: int = fields.whole(256, "Positions in each minibatch.", 1, static=True)
    capacity: int = fields.whole(65_536, "Positions in the replay buffer.", 1, static=True)
    approximator: Approximator = network_field("The form of P and V.", MLP(width=128, activation="relu"))
    optimiser: MakeTransformation = optimiser_field()
    game: Game = fields.data(None)  # None until `prepare` sets it
    unit: float = fields.data(1.0)  # which `prepare` sets

    metrics = (
        Metric("value_loss", better="lower", bounds=(0, jnp.inf)),
        Metric("cross_entropy", better="lower", bounds=(0, jnp.inf)),
    )
    sees_state = True
    learns_both_sides = True

    def __check_init__(self) -> None:
        if self.exploration_weight is not None and self.search != "puct":
            raise InputError("exploration_weight belongs to PUCT. Set search=puct, or leave it out.")
        if self.capacity < (least := self.collection.steps_per_update):
            raise InputError(f"capacity must be at least environments × rollout, {least:,}, not {self.capacity:,}.")

    @property
    def collection(self) -> Rollouts:
        return Rollouts(self.rollout, self.environments)

    def prepare(self, env: Environment) -> Self:
        game = game_for("alphazero", env)
        inspection.require_perfect_information(game, "alphazero")
        inspection.require_no_chance(game, "alphazero")
        unit = inspection.largest_result(game)
        return dataclasses.replace(with_network_for(env.observation_space, self), game=game, unit=unit)

    def init(self, key: Array, env: Environment) -> State:
        actions = self.game.moves.size
        network = self.approximator.init(key, env.observation_space, actions + 1)
        example = _stored(env.example_transition(), jnp.zeros(()), jnp.zeros(actions))
        replay = Replay.empty(example, self.capacity, self.environments)
        return State(OptimiserState.start(network, self.optimiser), replay, jnp.zeros((), jnp.int32))

    def act(self, key: Array, state: State, obs: Observation) -> Decision:
        noise_key, explore_key, move_key = jax.random.split(key, 3)
        result = self._search(state.network.parameters, position_in(obs), noise_key)
        epsilon = value_at(self.epsilon, self.collection.step_number(state.updates))
        random_move = Categorical(jnp.where(result.root.logits > -jnp.inf, 1.0, 0.0)).sample(move_key)
        action = jnp.where(jax.random.uniform(explore_key) < epsilon, random_move, result.action)
        return Decision(action, extras=Searched(result.policy, result.root.q[result.action], action == result.action))

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        searched: Searched = step.extras
        step = step._replace(reward=step.reward / self.unit)
        returns = backed_up_returns(step, searched.value, jnp.where(searched.was_followed, self.trace_decay, 0.0))
        replay = state.replay.add(_stored(step, returns, searched.policy))
        batch = replay.sample(key, self.minibatches * self.batch_size)
        minibatches = jax.tree.map(lambda rows: rows.reshape(self.minibatches, -1, *rows.shape[1:]), batch)
        rate = value_at(self.learning_rate, self.collection.step_number(state.updates))
        fitted = state.network.descend(Objective(_outputs, loss), minibatches, GradientStep(rate, self.optimiser))
        metrics = {metric.name: fitted.metrics[metric.name] for metric in self.metrics}
        return Update(State(fitted.state, replay, saturating_increment(state.updates)), metrics)

    def policy(self, state: State, obs: Observation) -> Array:
        return self._search(state.network.parameters, position_in(obs), None).action

    def _search(self, network: Function, position: Position, noise_key: Array | None) -> tree_search.Result:
        game = self.game

        def evaluated(position: Position) -> Node:
            outputs = network(conformed(game.observation_space, game.observe(position.state)))
            return Node(position, masked(outputs[:-1], all_if_none(game.legal(position.state))), outputs[-1])

        def expand(position: Position, action: Array) -> tuple[Node, Edge]:
            state = position.state
            successor, reward, terminated = game.step(jax.random.key(0), state, action)
            following = position.after_move(cast_like(state, successor, "step", "reset"))
            node = evaluated(following)
            sign = jnp.where(game.player(successor) == game.player(state), 1, -1)
            weight = jnp.where(jnp.logical_or(terminated, following.is_out_of_time), 0, sign * game.discount)
            return node, Edge(*(jnp.asarray(each, node.value.dtype) for each in (reward / self.unit, weight)))

        root = evaluated(position)
        return tree_search.search(self._rule(root.logits, noise_key), root, expand, self.simulations)

    def _rule(self, logits: Array, key: Array | None) -> Rule:
        """With no key there is no noise."""
        noise = jnp.zeros_like(logits)
        prior = jax.nn.softmax(logits)
        if key is not None:
            gumbel_key, dirichlet_key = jax.random.split(key)
            noise = jax.random.gumbel(gumbel_key, logits.shape, logits.dtype)
        if self.search == "gumbel":
            return Gumbel(noise, self.simulations, _VALUE_RANGE)
        if key is not None:
            is_legal = logits > -jnp.inf
            shares = jax.random.loggamma(dirichlet_key, _TOTAL_CONCENTRATION / is_legal.sum(), logits.shape)
            prior += _NOISE_SHARE * (jax.nn.softmax(masked(shares, is_legal)) - prior)
        return Puct(_PUCT_EXPLORATION if self.exploration_weight is None else self.exploration_weight, prior, noise)


def _stored(step: Transition, returns: Array, policy: Array) -> Transition:
    """As replay holds it: the return in place of the reward, the search's policy as the extras, and no successor."""
    return step._replace(reward=returns, extras=policy, next_obs=None)


def _outputs(network: Function, minibatch: Transition) -> Array:
    return network.on_batch(minibatch.obs.value)


def loss(outputs: Array, sample: Transition) -> tuple[Array, dict[str, Array]]:
    log_probabilities = jax.nn.log_softmax(masked(outputs[:-1], sample.obs.legal))
    cross_entropy = -jnp.sum(sample.extras * jnp.where(sample.obs.legal, log_probabilities, 0))
    value_loss = (outputs[-1] - sample.reward) ** 2
    return value_loss + cross_entropy, {"value_loss": value_loss, "cross_entropy": cross_entropy}
