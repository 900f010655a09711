"""Imitation: behaviour cloning, and DAgger."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrl.agents.fixed_policy import FixedPolicy, optional_policy_field
from jaxrl.apprenticeship.demonstrations import Demonstrations, count_field, iterations_field
from jaxrl.approximators import (
    MLP,
    Approximator,
    StochasticPolicy,
    approximator_field,
    build_policy,
    default_approximator,
)
from jaxrl.core import fields
from jaxrl.core.distributions import log_probabilities
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation
from jaxrl.core.structs import struct
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Offline
from jaxrl.interface.environment import Environment, with_fixed_mask
from jaxrl.interface.episodes import Actor, play
from jaxrl.rules import sampling
from jaxrl.rules.optimisers import MakeTransformation, OptimiserState, optimiser_field

_MAX_GRADIENT_NORM = 100.0
# Bare observations, and the expert's action for each.
Examples = tuple[Any, Array]


class State(NamedTuple):
    actor: OptimiserState
    subset_key: Array  # the two words of the key that picks this run's demonstrations
    queried: Examples | None  # DAgger's, [iteration, query, ...]
    iteration: Array


@struct
class Cloning(Agent[State]):
    """Learns to predict the expert's actions: maximises Σ log π(a | s), and then takes the likeliest action.

    Given an `expert` to ask, it is DAgger (Ross, Gordon and Bagnell, 2011). After each iteration the learner acts,
    and the expert's choices in the states that it reached join the data.
    """

    data: Demonstrations = fields.data(domain=fields.Converted("demonstrations", Demonstrations.of))
    demonstrations: int | None = count_field()
    learning_rate: float = fields.real(0.01, "The optimiser's step size.", 0)
    iterations: int = iterations_field("Rounds of training.")
    batches: int = fields.whole(50, "Gradient steps in each round.", 1)
    batch_size: int = fields.whole(256, "Steps in each minibatch.", 1, static=True)
    expert: FixedPolicy | None = optional_policy_field("The policy to ask, for DAgger.")
    queries: int = fields.whole(200, "States that the expert is asked about in each round.", 1, static=True)
    approximator: Approximator | None = approximator_field("The form of the policy.", continuous="an MLP")
    world: EnvironmentLike | None = fields.data(None)  # where DAgger acts, which `prepare` sets
    optimiser: MakeTransformation = optimiser_field()

    collection = Offline()

    def __check_init__(self) -> None:
        self.data.check_count(self.demonstrations)

    def prepare(self, env: Environment) -> Self:
        if self.expert is None:
            return self
        if self.expert.has_memory:
            raise InputError("DAgger asks about single observations, so its expert cannot have memory.")
        return dataclasses.replace(self, expert=self.expert.for_environment(env), world=env)

    def init(self, key: Array, env: Environment) -> State:
        actor_key, subset_key = jax.random.split(key)
        approximator = self.approximator or default_approximator(env.observation_space, MLP(rescale=True))
        actor = build_policy(approximator, actor_key, env.observation_space, env.action_space)
        queried = None
        if self.expert is not None:
            queried = jax.tree.map(
                lambda array: jnp.zeros((self.iterations, self.queries, *array.shape[1:]), array.dtype),
                (self.data.obs, self.data.action),
            )
        return State(
            OptimiserState.start(actor, self.optimiser),
            jax.random.bits(subset_key, (2,), jnp.uint32),
            queried,
            iteration=jnp.zeros((), jnp.int32),
        )

    def update(self, key: Array, state: State, step: object) -> State:
        fit_key, play_key, answer_key = jax.random.split(key, 3)
        fitted = state._replace(actor=self._fit(fit_key, state))
        if state.queried is not None:
            answers = self._query_expert(play_key, answer_key, fitted)
            queried = jax.tree.map(
                lambda array, new: array.at[state.iteration].set(new.astype(array.dtype)), state.queried, answers
            )
            fitted = fitted._replace(queried=queried)
        fitted = fitted._replace(iteration=state.iteration + 1)
        return optax.tree.where(state.iteration < self.iterations, fitted, state)

    def _examples(self, state: State) -> tuple[Examples, Array]:
        """All that there is room for, [example], and which of them this run may use so far."""
        examples = self.data.obs, self.data.action
        subset_key = jax.random.wrap_key_data(state.subset_key, impl="threefry2x32")
        is_usable = self.data.draw_episodes(subset_key, self.demonstrations)
        if state.queried is None:
            return examples, is_usable
        examples = jax.tree.map(
            lambda shown, queried: jnp.concatenate([shown, lax.collapse(queried, 0, 2)]), examples, state.queried
        )
        is_answered = jnp.repeat(jnp.arange(self.iterations) < state.iteration, self.queries)
        return examples, jnp.concatenate([is_usable, is_answered])

    def _fit(self, key: Array, state: State) -> OptimiserState:
        examples, is_usable = self._examples(state)
        (usable_rows,) = jnp.nonzero(is_usable, size=len(is_usable))

        def loss(policy: StochasticPolicy, values: Any, actions: Array) -> Array:
            # Demonstrations do not record what `legal` gave, so only a fixed mask applies while fitting.
            observations = with_fixed_mask(policy.actions, values)
            return -log_probabilities(policy.on_batch(observations), actions).mean()

        def descend(number: Array, actor: OptimiserState) -> OptimiserState:
            rows = usable_rows[
                sampling.integers_below(jax.random.fold_in(key, number), self.batch_size, is_usable.sum())
            ]
            gradient = jax.grad(loss)(actor.parameters, *jax.tree.map(lambda array: array[rows], examples))
            return actor.step(gradient, self.learning_rate, self.optimiser, _MAX_GRADIENT_NORM)

        return lax.fori_loop(0, self.batches, descend, state.actor)

    def _query_expert(self, play_key: Array, answer_key: Array, state: State) -> Examples:
        """The observations that the learner reaches, and what the expert would do there."""
        expert = self.expert
        assert expert is not None and self.world is not None, "prepare comes first."
        _, played = play(Actor(self, state, as_environment(self.world)), play_key, self.queries)
        reached = played.transition.obs
        answer_keys = jax.random.split(answer_key, self.queries)
        return reached.value, jax.vmap(lambda key, obs: expert(None, obs).action.sample(key))(answer_keys, reached)

    def policy(self, state: State, obs: Observation) -> Array:
        return state.actor.parameters(obs).mode
